"""Lists a probe's measurements, each with all that it depends on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

from lengthgen.errors import InputError
from lengthgen.pretrained.methods import ExtensionMethod
from lengthgen.pretrained.model_info import UnsupportedError, table_rows
from lengthgen.pretrained.predictor import HFPredictor
from lengthgen.probe.passages import Passage
from lengthgen.probe.plan import ProbePlan
from lengthgen.probe.retrieval import RetrievalPrompt, retrieval_prompts
from lengthgen.store.probe_records import Placement, Values

_DIAGNOSED_PASSAGES = 2
# Rough costs, for the estimate of time alone.
_PATTERN_PENALTY = 1.4
_BACKWARD_PASSES = 5
_FLOPS_A_WATCHED_SCORE = 1500


@dataclass
class PlannedMeasurement:
    """One measurement to take."""

    place: Placement
    settings: list[Any]
    """All that the result depends on. Equal settings have one result, whichever method asks for it."""
    flops: float
    run: Callable[[], Values]


class ProbeSchedule:
    """Lists the measurements of a probe's screening, and those of its finalists."""

    def __init__(self, plan: ProbePlan) -> None:
        self.plan, self.scorer = plan, plan.scorer
        self._rows = table_rows(plan.model)
        measures = () if plan.options.quick else plan.options.measure
        self._retrieval_lengths = self._fit_prompts() if "retrieval" in measures else {}
        self._diagnosed_lengths = self._fit_diagnostics() if "diagnostics" in measures else []

    def screening(self) -> list[PlannedMeasurement]:
        plan = self.plan
        return [
            self.loss("screening", name, plan.lengths[-1], passage)
            for name in plan.candidates
            for passage in plan.screened
        ]

    def in_full(self, names: list[str]) -> list[PlannedMeasurement]:
        return [*self._key_tokens(), *self._losses(names), *self._retrievals(names), *self._diagnoses(names)]

    def _key_tokens(self) -> Iterator[PlannedMeasurement]:
        plan, judge, stock = self.plan, self.plan.judge, self.plan.methods["stock"]
        short, long = max(plan.reference // 8, 1), min(judge.trained, plan.lengths[-1])
        for passage in plan.passages * ("loss" in plan.options.measure):
            settings = ["key_tokens", plan.judge_identity, judge.trained, short, passage.digest, self.scorer.targets]
            run = partial(judge.key_tokens, self.scorer, passage, short)
            yield PlannedMeasurement(Placement("key_tokens", "stock", long), settings, self.flops(stock, long, 0), run)

    def _losses(self, names: list[str]) -> Iterator[PlannedMeasurement]:
        plan = self.plan
        lengths = sorted({*plan.lengths, plan.reference})
        widest = max(length for length in lengths if length <= max(self._rows or length, lengths[0]))
        for name in dict.fromkeys([*names, "truncate"] if "loss" in plan.options.measure else []):
            for length in lengths:
                for passage in plan.passages:
                    yield self.loss("loss", name, length, passage, length == widest and name != "truncate")

    def loss(
        self, measure: Literal["screening", "loss"], name: str, length: int, passage: Passage, by_position: bool = False
    ) -> PlannedMeasurement:
        method, seen = self._on_passage(name, length)
        run = partial(self.scorer.loss, self._predictor(method), passage, seen, by_position)
        settings = ["loss", *identity(method), seen, passage.digest, self.scorer.targets, by_position]
        flops = self.flops(method, seen, self.scorer.targets + min(seen, 1000) * by_position)
        return PlannedMeasurement(Placement(measure, name, length), settings, flops, run)

    def _retrievals(self, names: list[str]) -> Iterator[PlannedMeasurement]:
        for name in names:
            for task, lengths in self._retrieval_lengths.items():
                for length in lengths:
                    for trial in range(self.plan.options.trials):
                        for prompt in retrieval_prompts(trial)[task]:
                            depths = [needle.depth for needle in prompt.asked]
                            place = Placement("retrieval", name, length, task, trial, depths)
                            yield self._retrieval(place, prompt, trial)
                            yield self._retrieval(replace(place, measure="control"), prompt.without_needles(), trial)

    def _retrieval(self, place: Placement, prompt: RetrievalPrompt, trial: int) -> PlannedMeasurement:
        length, passages = place.length, self.plan.passages
        method, passage = self.in_effect(place.method, length), passages[trial % len(passages)]
        run = partial(self.scorer.retrieval, self._predictor(method), passage, length, prompt)
        settings = ["retrieval", *identity(method), length, passage.digest, prompt.wording()]
        settings += [] if self.scorer.frame is None else self.scorer.frame
        return PlannedMeasurement(place, settings, self.flops(method, length, 0), run)

    def _diagnoses(self, names: list[str]) -> Iterator[PlannedMeasurement]:
        passages, config = self.plan.passages[:_DIAGNOSED_PASSAGES], self.plan.model.config.get_text_config()
        for name in names:
            for length in self._diagnosed_lengths:
                method, seen = self._on_passage(name, length)
                run = partial(self.scorer.diagnosis, self._predictor(method), passages, seen)
                settings = ["diagnosis", *identity(method), seen, [passage.digest for passage in passages]]
                scores = self._pairs(method, seen) * config.num_hidden_layers * config.num_attention_heads
                flops = self.flops(method, seen, 0) * _BACKWARD_PASSES * len(passages)
                place = Placement("diagnosis", name, length)
                yield PlannedMeasurement(place, settings, flops + scores * _FLOPS_A_WATCHED_SCORE, run)

    def _fit_prompts(self) -> dict[str, list[int]]:
        """Choose each retrieval task's lengths: a control inside the trained one, and all past it that fit."""
        plan, fitting = self.plan, {}
        inside = [length for length in plan.lengths if length <= plan.trained]
        for task, (prompt, *_) in retrieval_prompts(0).items():
            lengths = [inside[-1] if inside else plan.trained, *plan.lengths[len(inside) :]]
            fitting[task] = [length for length in lengths if self._fits(prompt, length)]
            if not self._fits(RetrievalPrompt((), prompt.asked), plan.methods["truncate"].config.size):
                fitting[task] = []
            if short := sorted(set(lengths) - set(fitting[task])):
                plan.notes.append(f"no {task} test at {', '.join(map(str, short))} tokens: its needles do not fit")
        if not any(fitting.values()) and plan.options.measure == ["retrieval"] and not plan.documents:
            raise InputError(f"{plan.notes[-1]}. Test longer lengths.")
        return fitting

    def _fits(self, prompt: RetrievalPrompt, length: int) -> bool:
        try:  # with room to spare, since other trials' numbers may take more tokens
            self.scorer.write(prompt, self.plan.passages[0], length * 7 // 8 - 1 + len(self.scorer.bos))
        except InputError:
            return False
        return True

    def _fit_diagnostics(self) -> list[int]:
        """Choose the lengths to diagnose. Beside other measures that is only one, since each costs many passes."""
        plan = self.plan
        try:
            _ = plan.check.scores
        except UnsupportedError as error:
            if plan.options.measure == ["diagnostics"]:
                raise InputError(f"{plan.options.model} cannot be diagnosed: {error}") from error
            plan.notes.append(f"no diagnostics: {error}")
            return []
        if plan.options.measure == ["diagnostics"]:
            return plan.lengths
        return [length for length in plan.lengths if length > plan.trained][:1] or plan.lengths[-1:]

    def in_effect(self, name: str, length: int) -> ExtensionMethod:
        """A method as it acts on an input of this length, which may be as the stock model does."""
        method = self.plan.methods[name].for_input(length)
        return self.plan.methods["stock"] if method.leaves_alone(length) else method

    def _on_passage(self, name: str, length: int) -> tuple[ExtensionMethod, int]:
        """The method and the length that give the same loss most cheaply. Truncation is the stock model, shorter."""
        method = self.in_effect(name, length)
        if (kept := method.kept()) is not None and kept[1] == len(self.scorer.bos):
            return self.plan.methods["stock"], kept[0]
        return method, length

    def _predictor(self, method: ExtensionMethod) -> HFPredictor:
        return HFPredictor(self.plan.check, method)

    def _pairs(self, method: ExtensionMethod, length: int) -> float:
        return length * (length / 2 if method.sees_all else min(length / 2, method.trained))

    def flops(self, method: ExtensionMethod, length: int, scored: int) -> float:
        length = min(length, (method.kept() or (length,))[0])
        if length > (self._rows or length):
            return 0
        config = self.plan.model.config.get_text_config()
        attention = 4 * getattr(config, "num_hidden_layers", 1) * config.hidden_size * self._pairs(method, length)
        attention *= 1 if method.pattern() is None else _PATTERN_PENALTY
        return 2 * self._weights * length + attention + 2 * config.vocab_size * config.hidden_size * scored

    @cached_property
    def _weights(self) -> int:
        """The number of weights that every token passes through."""
        model = self.plan.model
        tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        return sum(weight.numel() for weight in set(model.parameters()) - tables)


def identity(method: ExtensionMethod) -> list[Any]:
    """All of a method that a measurement depends on."""
    return [method.stored_as, method.config.model_dump(), method.scaling(), method.trained]
