"""Reads each method of a study, opens its task, and works out how large its inputs are."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from operator import or_
from pathlib import Path
from typing import Any

from lengthgen.config.options import has
from lengthgen.data.documents import file_notices
from lengthgen.devices import Hardware
from lengthgen.errors import InputError, under
from lengthgen.evaluation import EvalConfig, Evaluator, evaluator_for
from lengthgen.ids import InputBounds
from lengthgen.runs.limits import check_batches, check_model, check_tests
from lengthgen.runs.spec import TrainingSpec
from lengthgen.store.files import digest
from lengthgen.store.study_records import MethodRecord
from lengthgen.study.file import MethodDraft, StudyFile
from lengthgen.tasks import DataSource, Pairs, RuleTask, Size, Text
from lengthgen.training.loop import tracking_evaluator
from lengthgen.training.selection import selection_evaluator


@dataclass
class UnsizedMethod:
    """A method whose defaults are not yet sized."""

    draft: MethodDraft
    training: TrainingSpec
    eval: EvalConfig
    task: DataSource
    train: InputBounds
    test: InputBounds


class MethodReader:
    """Reads a study's methods. Each size is checked against the hardware before anything of that size is made."""

    def __init__(self, study: StudyFile, corpora: Path, hardware: Hardware) -> None:
        self.study, self.corpora, self.hardware = study, corpora, hardware
        self.notices: list[str] = []
        self.repairs: list[str] = []
        self._opened: dict[str, tuple[DataSource, dict[str, Any]]] = {}

    def read_all(self, chosen: list[str], stored: dict[str, MethodRecord]) -> dict[str, UnsizedMethod]:
        """Read every method, since all have a say in the sizes that they share. A fault stops only a chosen one."""
        found = {}
        for name, draft in self.study.methods.items():
            try:
                with self.study.blame(draft):
                    found[name] = self._read(draft, stored)
            except InputError as error:
                if name in chosen:
                    raise
                self.notices.append(f"{name} was not asked for, and could not run: {error}")
        return found

    def _read(self, draft: MethodDraft, stored: dict[str, MethodRecord]) -> UnsizedMethod:
        training, device = TrainingSpec.read(draft.table, self.study.origin), self.hardware.device
        with under("eval"):
            config = EvalConfig.read(draft.table.get("eval", {}))
        # Pairs that choose any method's settings stay out of every method's tests, which so remain the same.
        if draft.validation is not None or (issubclass(training.task.cls, Pairs) and self._validates(draft, stored)):
            training = training.with_validation()
        check_model(training, device)
        task, data = self._open(training)
        if isinstance(task, Pairs) and (length := task.trained_length) < task.config.train_length:
            self._tell([f"no pair has a length of {task.config.train_length:,}, so task.train_length is {length:,}"])
            training = training.with_task(train_length=length)
            task, data = self._open(training)
        with under("task.train_length"):
            least = task.least_tokens(Size(task.config.train_length))
        check_batches(training, least, self.hardware)
        with under("task"):
            train = task.footprint(None)
        check_batches(training, train.tokens, self.hardware)
        with under("eval"):
            tests = evaluator_for(task)(task, config)
        with under("train"):
            tracking, selection = tracking_evaluator(task, training.train), selection_evaluator(task, training.train)
        tuning = _tuning_evaluator(draft, task, config, tests)
        for each, section in (
            (tests, "eval."),
            (tracking, "train.track_"),
            (selection, "train.select."),
            (tuning, "tune."),
        ):
            if each is not None:
                for variant, size in product(each.tasks(), [each.sizes()[0], *each.corners()]):
                    check_tests(training, variant, size, each.config.examples, device, section)
        # A method and its trials are sized alike, so that the winner is the model that was tried.
        sized = [pair for each in (tests, selection, tuning) if each for pair in product(each.tasks(), each.corners())]
        test = reduce(or_, (variant.footprint(size) for variant, size in sized))
        scored = tests if draft.validation is None or tuning is None else tuning
        return UnsizedMethod(draft, replace(training, data=data), scored.config, task, train, test)

    def _validates(self, method: MethodDraft, stored: dict[str, MethodRecord]) -> bool:
        """Whether any method on the same entry of the suite looks at validation examples, or has kept some aside."""
        entry = method.entry.name
        kept = any(each.suite == entry and each.setup.task.get("validation") for each in stored.values())
        if entry and kept and not has(method.table, ("task", "validation")):
            return True
        drafts = [draft for draft in self.study.methods.values() if draft.entry.name == entry]
        trains = [draft.table["train"] for draft in drafts if isinstance(draft.table.get("train"), dict)]
        return any(draft.tune for draft in drafts) or any(train.get("select") for train in trains)

    def _open(self, training: TrainingSpec) -> tuple[DataSource, dict[str, Any]]:
        """Open a task, or return the same one that an earlier method has opened, with what it found in its files."""
        if (key := digest(training.task.dump())) not in self._opened:
            with under("task"):
                task = training.task.build()
                self._opened[key] = task, (data := task.prepare(self.study.origin, self.corpora))
            self._tell(file_notices(data.get("skipped", []), data.get("recoded", [])))
            self.repairs += task.repairs if isinstance(task, Text | Pairs | RuleTask) else []
        return self._opened[key]

    def _tell(self, notices: list[str]) -> None:
        self.notices += [notice for notice in notices if notice not in self.notices]


def _tuning_evaluator(draft: MethodDraft, task: DataSource, config: EvalConfig, tests: Evaluator) -> Evaluator | None:
    """The evaluator of a tuned method's trials. For the method itself it only tells their sizes."""
    if draft.tune is None:
        return None
    changes = {
        "lengths": draft.tune.lengths or tests.validation_lengths() or tests.lengths,
        "examples": draft.tune.examples or config.examples,
    }
    with under("tune"):
        return evaluator_for(task)(task, config.model_copy(update=changes | (draft.validation or {})))


def share_windows(methods: dict[str, UnsizedMethod], stored: dict[str, MethodRecord]) -> None:
    """Give the methods on one corpus and one entry of the suite the same windows, whatever lengths each asks for."""
    groups = defaultdict(list)
    for method in methods.values():
        if isinstance(method.task, Text):
            groups[method.training.data["digest"], method.draft.entry.name].append(method)
    on_text = [each for each in stored.values() if each.metric == "perplexity"]
    for key, group in groups.items():
        kept = [each.eval["context"] for each in on_text if (each.setup.data["digest"], each.suite) == key]
        context = max(kept + [method.eval.context or 0 for method in group])
        for method in group:
            method.eval = method.eval.model_copy(update={"context": context})


def sized_for(record: MethodRecord) -> InputBounds:
    """The inputs that a stored method's tables and ranges of IDs were sized for."""
    bounds = InputBounds(**record.sized_for)
    return replace(bounds, places=tuple(bounds.places))


def tracking_warnings(method: UnsizedMethod, trained: MethodRecord | None) -> list[str]:
    """Say where `train.track_lengths` may give no curve, since it neither trains a run again nor sizes a table."""
    lengths, warnings = method.training.train.track_lengths, []
    if lengths and trained is not None and trained.setup.train["track_lengths"] != lengths:
        warnings.append("train.track_lengths gives curves only for the steps that are still to be trained")
    if lengths and max(lengths) > max(method.eval.lengths or []):
        warnings.append(
            f"tables and IDs are sized for eval.lengths, so tracking at {max(lengths):,} may be out of range"
        )
    return warnings
