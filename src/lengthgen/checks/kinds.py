"""Checks one class of any family by itself, for `lengthgen check`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lengthgen.attention import Encoding
from lengthgen.checks import Faults, reason_for
from lengthgen.checks.contract import CHECKED_PATTERNS, CHECKS, SHAPE, contract_faults, suited_patterns
from lengthgen.checks.ids import ID_CHECKS, id_faults, id_warnings
from lengthgen.checks.model import MODEL_CHECKS, check_decoder, disturb
from lengthgen.checks.optimizer import OPTIMIZER_CHECKS, optimizer_faults
from lengthgen.config.registry import Registry, import_named, public_name, user_file
from lengthgen.config.spec import StudySizes
from lengthgen.devices import seeded
from lengthgen.encodings import ENCODINGS, build_encoding, encoding
from lengthgen.errors import InputError, suggest, under
from lengthgen.ids import IDS
from lengthgen.methods.method import Method
from lengthgen.model.custom import BLOCKS, MODELS
from lengthgen.patterns import PATTERNS
from lengthgen.tasks import TASKS, Task
from lengthgen.training.optimizers import OPTIMIZERS
from lengthgen.weightings import WEIGHTINGS

_FAMILIES: list[Registry[Any]] = [WEIGHTINGS, ENCODINGS, PATTERNS, IDS, TASKS, BLOCKS, MODELS, OPTIMIZERS]
"""Weightings come before encodings, since every weighting is an encoding too."""
_SIZES = StudySizes(train_tokens=12, train_id=12, test_id=64)
"""What a pattern's open options follow. The checked inputs are longer."""


@dataclass
class KindReport:
    """The checks that one class was given, and its faults."""

    requirements: dict[str, str]
    """What each check requires, by the check's name."""
    faults: Faults
    note: str
    warnings: list[str] = field(default_factory=list)


def check_kind(table: dict[str, Any], pattern: Any, device: str) -> KindReport:
    """Check the kind that a table names, under one pattern or, for None, under all."""
    family = _family_of(table["kind"])
    if pattern is not None and family in (PATTERNS, IDS, TASKS, OPTIMIZERS):
        raise InputError("is for an encoding, a weighting, a block or a model", "--pattern")
    with seeded(0):
        if family is PATTERNS:
            # A rotation and a bias, since a pattern's distances reach the two in different ways.
            built = encoding(["rope", "t5"], heads=SHAPE.heads, head_dim=SHAPE.head_dim)
            return _check_contract(built, {table["kind"]: PATTERNS.choose(table).fill(_SIZES).dump()}, device)
        if family is IDS:
            return _check_ids(table)
        if family is TASKS:
            return _check_task(table)
        if family is OPTIMIZERS:
            return KindReport(OPTIMIZER_CHECKS, optimizer_faults(family.choose(table)), "On a few small weights.")
        if family is BLOCKS:
            return _check_model({"block": table}, pattern, device)
        if family is MODELS:
            return _check_model(table, pattern, device)
        tables = _pattern_tables(pattern)
        return _check_contract(build_encoding(family.choose(table), SHAPE), tables, device)


def _family_of(kind: str) -> Registry[Any]:
    """The registry that has a built-in kind, or whose base class a user's class has."""
    if user_file(kind):
        cls = getattr(import_named(kind).module, kind.rpartition(":")[2], None)
        bases = {family.user_base: family for family in _FAMILIES if family.user_base}
        for base, family in bases.items():
            if isinstance(cls, type) and issubclass(cls, base):
                return family
        if cls is not None:
            names = ", ".join(map(public_name, bases))
            raise InputError(f"{kind} must be a subclass of one of {names}")
    if user_file(kind) or kind.lower().endswith(".py"):
        ENCODINGS.choose(kind)  # its error says what is wrong with the name
    for family in _FAMILIES:
        if kind in family.kinds:
            return family
    known = [name for family in _FAMILIES for name in family.kinds]
    raise InputError(f'unknown kind "{kind}". {suggest(kind, known)}')


def _pattern_tables(pattern: Any) -> dict[str, dict[str, Any]]:
    """The table of each pattern to check under, by the name that is shown."""
    if pattern is None:
        return CHECKED_PATTERNS
    with under("--pattern"):
        choice = PATTERNS.choose(pattern).fill(_SIZES)
    return {choice.kind: choice.dump()}


def _requirements(checks: Mapping[str, object]) -> dict[str, str]:
    return {name: str(check.__doc__) for name, check in checks.items()}


def _check_contract(built: Encoding, tables: dict[str, dict[str, Any]], device: str) -> KindReport:
    patterns = suited_patterns(built, tables)
    if not patterns:
        raise InputError("does not suit this encoding", "--pattern")
    faults = contract_faults(built, patterns, device)
    return KindReport(_requirements(CHECKS), faults, f"Patterns: {', '.join(patterns)}.")


def _check_ids(table: dict[str, Any]) -> KindReport:
    task = TASKS.choose({"kind": "addition", "reverse": "all"}).build()
    bounds = task.footprint(None)
    examples = task.training_batch(np.random.default_rng(0), 64)
    choice = IDS.choose(table)
    scheme = choice.cls(choice.build().settle(bounds, bounds))
    faults = id_faults(scheme, examples, bounds)
    warnings = id_warnings(scheme, examples[:1])
    return KindReport(_requirements(ID_CHECKS), faults, "On sums of up to 10 digits.", warnings)


def _check_task(table: dict[str, Any]) -> KindReport:
    choice = TASKS.choose(table)
    if not issubclass(choice.cls, Task) or "path" in choice.dump():
        raise InputError("a file of data is checked by the study that reads it. Use `lengthgen run --dry-run`.")
    task: Any = choice.build()
    longest = 2 * task.config.train_length
    try:
        reason = ". ".join(task.data_warnings(longest, coupled=bool(task.footprint(None).places)))
    except Exception as error:
        reason = reason_for(error)
    faults = {"examples": reason} if reason else {}
    required = "They are well formed, come from `rng` alone, grow with the length, and keep their answers."
    return KindReport({"examples": required}, faults, f"Up to length {longest}.")


def _check_model(model: dict[str, Any], pattern: Any, device: str) -> KindReport:
    """Check a user's block or model. `model` is the [model] table that names it."""
    (pattern_table,) = _pattern_tables(pattern or "causal").values()
    sizes = {"heads": SHAPE.heads, "width": SHAPE.width}
    table = {"task": {"kind": "addition", "train_length": 45}, "model": sizes | model, "pattern": pattern_table}
    method = Method.read(table, Path())
    task = method.task.build()
    method = method.settle(task.footprint(None), task.footprint(None))
    rng = np.random.default_rng(0)
    batch = task.training_batch(rng, 8).batch(method.ids.build(), rng, training=False)
    faults = {}
    for name in MODEL_CHECKS:  # one at a time, since `check_decoder` stops at the first fault
        try:
            decoder = method.build(task.vocabulary).to(device)
            blank = method.build(task.vocabulary).to(device)
            disturb(decoder)
            found = check_decoder(decoder, task, [batch.to(decoder.head.weight.device)], blank, [name])
            # A fault such as "hidden keys" has no row of its own, so it is shown under the check that met it.
            for reason in found.values():
                faults[name] = reason
        except Exception as error:
            faults[name] = reason_for(error)
    return KindReport(_requirements(MODEL_CHECKS), faults, "In a small model, on sums of up to 45 digits.")
