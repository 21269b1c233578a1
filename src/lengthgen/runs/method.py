"""A method: how its models are trained, and how they are evaluated."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from lengthgen.attention import Encoding
from lengthgen.certify.conditions import check_conditions
from lengthgen.checks.ids import id_faults, id_warnings
from lengthgen.checks.results import fault_message
from lengthgen.config.options import merge
from lengthgen.config.registry import Choice, as_table
from lengthgen.config.spec import as_list
from lengthgen.diagnostics.receptive_field import theoretical_field
from lengthgen.errors import InputError, under
from lengthgen.evaluation import EvalConfig, Evaluator, evaluator_for
from lengthgen.model import Decoder
from lengthgen.model.layers import AttentionChoices
from lengthgen.patterns import PATTERNS, IdWindowPattern, StencilPattern
from lengthgen.plugins import Plugin
from lengthgen.runs.choices import Files, check_attention, read_encodings
from lengthgen.runs.spec import TrainingSpec, plugins_of
from lengthgen.store.study_records import Imports, MethodRecord
from lengthgen.tasks import DataSource, Mixture, RuleTask, Sequences
from lengthgen.training.config import TrainConfig

_CHECKED_TOKENS = 20_000


@dataclass(frozen=True)
class Method:
    """A training specification, with the tests, the encodings and the pattern of its evaluation."""

    name: str
    training: TrainingSpec
    eval: EvalConfig
    attention: AttentionChoices
    """Those of training, with the changes of `eval.encoding` and `eval.pattern`."""
    imports: Imports = field(default_factory=dict)

    @classmethod
    def read(
        cls, name: str, training: TrainingSpec, config: EvalConfig, origin: Path, files: Files | None = None
    ) -> Self:
        attention, sizes = training.attention, training.sizes
        if config.encoding is not None:
            with under("eval.encoding"):
                changed = read_encodings(_change_encodings(attention.encodings, config.encoding), origin, files)
                _require_a_layer([entry.encodings for entry in attention.entries()])
                in_entries = {choice.kind for entry in attention.per_layer for choice in entry.encodings or []}
                for choice in (choice for choice in changed[len(attention.encodings) :] if choice.kind in in_entries):
                    raise InputError(f'this would add "{choice.kind}" to the other layers. Make it the method\'s own.')
                attention = replace(attention, encodings=[choice.fill(sizes) for choice in changed])
        if config.pattern is not None:
            with under("eval.pattern"):
                pattern = PATTERNS.choose(merge(attention.pattern.dump(), config.pattern), origin, files)
                _require_a_layer([entry.pattern for entry in attention.entries()])
                attention = replace(attention, pattern=pattern.fill(sizes))
        return cls(name, training, config, attention)

    def evaluator(self, task: DataSource, **changes: Any) -> Evaluator:
        with under("eval"):
            return evaluator_for(task)(task, self.eval.model_copy(update=changes))

    def build(self, task: DataSource) -> Decoder:
        return self.training.build(task.vocabulary, self.attention)

    def plugins(self) -> dict[str, Plugin]:
        return self.training.plugins() | plugins_of(self.attention.choices())

    def settings(self, evaluator: Evaluator) -> dict[str, Any]:
        """What a run's scores depend on. They are stored under it, so stale ones are never reused."""
        trained = self.training.plugins()  # if what those use changes, the study is refused
        imports = {name: files for name, files in self.imports.items() if name not in trained}
        return ({"imports": imports} if imports else {}) | {
            "exam": evaluator.identity(),
            "encoding": [_stated(choice) for choice in self.attention.encodings],
            "pattern": _stated(self.attention.pattern),
            "code": {name: plugin.digest for name, plugin in self.plugins().items()},
        }

    def record(self, task: DataSource) -> MethodRecord:
        """Check that the method can be built, and return all that a report needs to know of it."""
        training, evaluator = self.training, self.evaluator(task)
        check_attention(training.attention, training.ids, training.levels)
        with training.outlining():
            trained = training.build(task.vocabulary)
            with under("eval"):
                check_attention(self.attention, training.ids, training.levels)
                evaluated = self.build(task)
        if _shapes(trained) != _shapes(evaluated):
            raise InputError("this needs weights that training did not make; put it under `encoding`", "eval.encoding")
        if self.eval.certify:
            with under("eval.certify"):
                check_conditions(evaluated, training.ids.build(), task)
        elif isinstance(task, RuleTask):
            raise InputError("a rule is learned from single contexts, so its model must be certified", "eval.certify")
        parts = [part for part in evaluated.positions.modules() if isinstance(part, Encoding)]
        warnings = list(dict.fromkeys(text for part in parts for text in part.warnings(training.sizes)))
        if training.train.hard_share:
            task.mixed_batch(np.random.default_rng(0), 1, 1.0)  # a task that has none refuses
        sample = task.training_batch(np.random.default_rng(0), min(training.train.batch_size, 4))
        longest = sample[sample.real.sum(1).argmax(keepdims=True)]
        warnings += training.ids.build().warnings(longest.layout()) + _check_ids(training, task, longest)
        notes = [f"the corpus is the library of {training.data['version']}"] if "version" in training.data else []
        notes, warnings = (
            notes + evaluator.notes() + _curriculum_notes(training.train, task),
            warnings + evaluator.warnings(),
        )
        notes += self._reach_notes(evaluated, task.footprint(evaluator.sizes()[-1]).tokens)
        return MethodRecord(
            setup=training.record(),
            eval=evaluator.config.model_dump(mode="json"),
            settings=self.settings(evaluator),
            sizes=list(evaluator.sizes()),
            metric=evaluator.metric,
            unit=task.unit,
            second_unit=task.second_unit,
            parameters=sum(weight.numel() for weight in trained.parameters()),
            warnings=warnings,
            notes=notes,
            judged=[training.task.parts[name].dump() for name in task.judged] if isinstance(task, Mixture) else [],
        )

    def _reach_notes(self, decoder: Decoder, tokens: int) -> list[str]:
        """Say if the patterns keep some of the longest test from reaching an output."""
        patterns, mixed = decoder.bounding_patterns(), decoder.config.convolution_reach
        reach = theoretical_field(patterns, tokens, mixed)
        by_id = [each for each in patterns or [] if isinstance(each, IdWindowPattern | StencilPattern)]
        if by_id and by_id == patterns and self.training.ids.cls.rising and self.training.levels == 1:
            reach = min(reach, sum(each.behind + 2 * mixed for each in by_id) + 1)
        sinks = " and the sinks" * any(each.sinks for each in decoder.patterns)
        return [
            f"at the longest test, only the last {reach:,} tokens{sinks} "
            "can reach an output: a steady score shows that the model does not break, not that it uses more context"
        ] * (reach < tokens)


def _require_a_layer(own_choices: list[Any]) -> None:
    if None not in own_choices:
        raise InputError("this changes the method's own choice, and every entry of per_layer replaces that")


def _check_ids(training: TrainingSpec, task: DataSource, example: Sequences) -> list[str]:
    """Refuse an ID scheme of the user's that fails a check, or else return warnings on it."""
    if training.ids.plugin is None:
        return []
    scheme, bounds = training.ids.build(), task.footprint(None)
    examples = task.training_batch(np.random.default_rng(0), min(max(_CHECKED_TOKENS // bounds.tokens, 1), 64))
    with under("ids"):
        faults = id_faults(scheme, examples, bounds)
        if faults:
            raise InputError(fault_message(training.ids.kind, faults[0]))
        return id_warnings(scheme, example)


def _curriculum_notes(train: TrainConfig, task: DataSource) -> list[str]:
    """Check that a curriculum can start and reaches the training length, and describe it."""
    if (curriculum := train.curriculum) is None:
        return []
    whole = task.config.train_length
    with under("train.curriculum"):
        if curriculum.start >= whole:
            raise InputError(f"must start below task.train_length, {whole:,}")
        try:
            task.up_to(curriculum.start).training_batch(np.random.default_rng(0), 1)
        except InputError as error:
            raise InputError(f"cannot start at {curriculum.start:,}: {error}") from error.__cause__
        if curriculum.longest_at(train.steps - 1, train.steps, whole) < whole:
            raise InputError("no step would reach the training length; lower it", "until")
    return [f"the longest example rose from {curriculum.start:,} to {whole:,} over {curriculum.until:.0%} of the steps"]


def _stated(choice: Choice[Any]) -> dict[str, Any]:
    """Dump a choice without the options at their defaults, so that a later release's new options change no key."""
    return {"kind": choice.kind, **choice.config.model_dump(mode="json", exclude_defaults=True)}


def _shapes(decoder: Decoder) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in decoder.state_dict().items()}


def _change_encodings(trained: list[Choice[Encoding]], changes: Any) -> list[dict[str, Any]]:
    """Apply `eval.encoding` to the trained encodings: a trained kind takes new options, and any other is added."""
    tables = {choice.kind: choice.dump() for choice in trained}
    for change in map(as_table, as_list(changes)):
        kind = change.get("kind", trained[0].kind if len(trained) == 1 else None)
        if not isinstance(kind, str):
            raise InputError(f"needs a kind, to tell which of {', '.join(tables)} it changes")
        if kind == "none" and kind not in tables:
            raise InputError("evaluation can change a trained encoding's options or add one, but not remove one")
        tables[kind] = merge(tables.get(kind, {}), change)
    return list(tables.values())
