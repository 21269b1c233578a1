"""Finds the keys of a study that have no effect, since another place outranks them."""

from collections.abc import Iterator

from lengthgen.config.options import Key, has, leaves
from lengthgen.config.sweeps import Grid
from lengthgen.study.file import MethodDraft, StudyFile


def outranked_keys(study: StudyFile) -> list[str]:
    """Write a notice for each override or setting that a method, an entry of the suite, a sweep or tuning outranks."""
    return list(dict.fromkeys(notice for draft in study.methods.values() for notice in _notices(study, draft)))


def _notices(study: StudyFile, draft: MethodDraft) -> Iterator[str]:
    method = f"methods.{draft.written_as}"
    tuned = Grid(draft.tune.space).axes if draft.tune else {}
    for key, is_on_entry in _overrides(study, draft):
        dotted = ".".join(key)
        if dotted in tuned or (is_on_entry and dotted in draft.swept):
            continue  # the loops below tell of these
        if dotted in draft.swept or has(draft.own, key):
            yield f"{method} keeps its own {dotted}"
        elif has(draft.entry_table, key) and not is_on_entry:
            yield f"suite.{draft.entry} keeps its own {dotted}"
    for dotted in draft.swept:
        if draft.setter_of(tuple(dotted.split("."))):
            yield f"{method} sweeps {dotted}, so the value that is set for it is not used"
    for dotted in tuned:
        key = tuple(dotted.split("."))
        if draft.setter_of(key) or has(study.overrides, key):
            yield f"{method} tunes {dotted}, so the value that is set for it is not used"


def _overrides(study: StudyFile, draft: MethodDraft) -> Iterator[tuple[Key, bool]]:
    """Yield each overridden key that this method inherits, and whether it does so from its entry of the suite."""
    for key, value in leaves(study.overrides):
        is_on_entry = key[:2] == ("suite", draft.entry)
        if is_on_entry:
            key = key[2:]
        if key == ("task",) and isinstance(value, str):
            key = ("task", "kind")
        if key and key[0] not in ("seeds", "methods", "suite"):
            yield key, is_on_entry
