"""Checks one class of any family by itself, for `lengthgen check`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lengthgen.attention import Encoding, Pattern
from lengthgen.checks.contract import CHECKED_PATTERNS, CHECKS, SHAPE, run_contract
from lengthgen.checks.ids import ID_CHECKS, id_faults, id_warnings
from lengthgen.checks.model import MODEL_CHECKS, FailedCheckError, check_decoder, disturb
from lengthgen.config.registry import Registry, import_named, user_file
from lengthgen.config.spec import StudySizes
from lengthgen.devices import seeded
from lengthgen.encodings import ENCODINGS, build_encoding, encoding
from lengthgen.errors import InputError, describe, suggest, under
from lengthgen.ids import IDS
from lengthgen.model.custom import BLOCKS, MODELS
from lengthgen.patterns import PATTERNS
from lengthgen.runs.spec import TrainingSpec
from lengthgen.tasks import TASKS, Task
from lengthgen.weightings import WEIGHTINGS

_SIZES = StudySizes(train_tokens=12, train_id=12, test_id=64)
"""What a pattern's open options follow. The checked inputs are longer."""


@dataclass
class Findings:
    """What each check requires, and the fault of each that has failed."""

    checks: dict[str, str]
    faults: dict[str, str]
    note: str
    warnings: list[str] = field(default_factory=list)


def check_kind(table: dict[str, Any], pattern: Any, device: str) -> Findings:
    """Check the kind that a table names, under one pattern or, for None, under all."""
    kind = table["kind"]
    cls = getattr(import_named(kind).module, kind.rpartition(":")[2], None) if user_file(kind) else None
    for registry, check in _FAMILIES:
        assert registry.user_base is not None
        if kind in registry.kinds or (isinstance(cls, type) and issubclass(cls, registry.user_base)):
            if pattern is not None and registry in (PATTERNS, IDS, TASKS):
                raise InputError("is for an encoding, a weighting, a block or a model", "--pattern")
            with seeded(0):
                return check(table, pattern, device)
    if cls is not None:
        bases = ", ".join(registry.user_base.__name__ for registry, _ in _FAMILIES if registry.user_base)
        raise InputError(f"{kind} must be a subclass of one of lengthgen's {bases}")
    if user_file(kind) or kind.lower().endswith(".py"):
        ENCODINGS.choose(kind)  # it says what is wrong with the name
    raise InputError(f'unknown kind "{kind}". {suggest(kind, (name for each, _ in _FAMILIES for name in each.kinds))}')


def _patterns(pattern: Any) -> dict[str, dict[str, Any]]:
    if pattern is None:
        return CHECKED_PATTERNS
    with under("--pattern"):
        choice = PATTERNS.choose(pattern).fill(_SIZES)
    return {choice.kind: choice.dump()}


def _requirements(checks: dict[str, Callable[..., Any]]) -> dict[str, str]:
    return {name: str(check.__doc__) for name, check in checks.items()}


def _contract(built: Encoding, patterns: dict[str, Pattern], device: str) -> Findings:
    if not (results := run_contract(built, device, patterns)):
        raise InputError("does not suit this encoding", "--pattern")
    faults = {}
    for name in CHECKS:
        if failed := [result for result in results if result.check == name and result.fault]:
            faults[name] = f"{failed[0].fault}; under {', '.join(result.pattern for result in failed)}"
    used = ", ".join(dict.fromkeys(result.pattern for result in results))
    return Findings(_requirements(CHECKS), faults, f"Patterns: {used}.")


def _hooks_of(registry: Registry[Any]) -> Callable[..., Findings]:
    def check(table: dict[str, Any], pattern: Any, device: str) -> Findings:
        patterns = {name: PATTERNS.choose(each).build() for name, each in _patterns(pattern).items()}
        return _contract(build_encoding(registry.choose(table), SHAPE), patterns, device)

    return check


def _pattern(table: dict[str, Any], _: None, device: str) -> Findings:
    built = encoding(["rope", "t5"], heads=SHAPE.heads, head_dim=SHAPE.head_dim)
    return _contract(built, {table["kind"]: PATTERNS.choose(table).fill(_SIZES).build()}, device)


def _ids(table: dict[str, Any], _: None, device: str) -> Findings:
    task, choice = TASKS.choose({"kind": "addition", "reverse": "all"}).build(), IDS.choose(table)
    bounds, examples = task.footprint(None), task.training_batch(np.random.default_rng(0), 64)
    scheme = choice.cls(choice.build().settle(bounds, bounds))
    faults = id_faults(scheme, examples, bounds)
    return Findings(_requirements(ID_CHECKS), faults, "On sums of up to 10 digits.", id_warnings(scheme, examples[:1]))


def _task(table: dict[str, Any], _: None, device: str) -> Findings:
    if not issubclass((choice := TASKS.choose(table)).cls, Task) or "path" in choice.dump():
        raise InputError("a file of data is checked by the study that reads it. Use `lengthgen run --dry-run`.")
    task: Any = choice.build()
    length, faults, warnings = task.config.train_length, {}, []
    try:
        warnings = task.data_warnings(2 * length, coupled=bool(task.footprint(None).places))
    except Exception as error:  # a user's task may raise anything
        faults["examples"] = f"it raised {describe(error)}"
    checks = {"examples": "They are well formed, come from `rng` alone, grow with the length, and keep their answers."}
    return Findings(
        checks, faults | ({"examples": ". ".join(warnings)} if warnings else {}), f"Up to length {2 * length}."
    )


def _body_at(place: Callable[[dict[str, Any]], dict[str, Any]]) -> Callable[..., Findings]:
    def check(table: dict[str, Any], pattern: Any, device: str) -> Findings:
        model = {"heads": SHAPE.heads, "width": SHAPE.width} | place(table)
        method = {
            "task": {"kind": "addition", "train_length": 45},
            "model": model,
            "pattern": next(iter(_patterns(pattern or "causal").values())),
        }
        faults = dict(_model_faults(TrainingSpec.read(method, Path()), device))
        return Findings(_requirements(MODEL_CHECKS), faults, "In a small model, on sums of up to 45 digits.")

    return check


def _model_faults(training: TrainingSpec, device: str) -> Iterator[tuple[str, str]]:
    task, rng = training.task.build(), np.random.default_rng(0)
    training = training.settle(task.footprint(None), task.footprint(None))
    batch = task.training_batch(rng, 8).batch(training.ids.build(), rng, training=False)
    for name in MODEL_CHECKS:
        try:
            decoder, blank = (training.build(task.vocabulary).to(device) for _ in range(2))
            disturb(decoder)
            if not check_decoder(decoder, task, [batch.to(decoder.head.weight.device)], "it", blank, [name]):
                yield name, "its outputs are not finite"
        except FailedCheckError as error:
            yield name, str(error).partition(": ")[2]
        except Exception as error:  # a user's module may raise anything
            yield name, f"it raised {describe(error)}"


_FAMILIES: list[tuple[Registry[Any], Callable[..., Findings]]] = [
    (WEIGHTINGS, _hooks_of(WEIGHTINGS)),
    (ENCODINGS, _hooks_of(ENCODINGS)),
    (PATTERNS, _pattern),
    (IDS, _ids),
    (TASKS, _task),
    (BLOCKS, _body_at(lambda table: {"block": table})),
    (MODELS, _body_at(lambda table: table)),
]
