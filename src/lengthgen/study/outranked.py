"""Finds the keys of a study that have no effect, since another place outranks them."""

from collections.abc import Iterator

from lengthgen.config.options import Key, has, leaves
from lengthgen.config.sweeps import Grid
from lengthgen.study.file import MethodDraft, StudyFile


def kept_values(study: StudyFile) -> list[str]:
    """Write a notice for each override or setting that a method, an entry of the suite, a sweep or tuning outranks."""
    return list(dict.fromkeys(notice for draft in study.methods.values() for notice in _notices(study, draft)))


def _notices(study: StudyFile, draft: MethodDraft) -> Iterator[str]:
    method = f"methods.{draft.written_as}"
    tuned = Grid(draft.tune.space).axes if draft.tune else {}
    for key, by_entry in _overrides(study, draft):
        dotted, setter = ".".join(key), draft.setter_of(key)
        if dotted in tuned or (by_entry and dotted in draft.swept):
            continue
        if dotted in draft.swept or setter[:1] == ("methods",):
            yield f"{method} keeps its own {dotted}"
        elif setter and not by_entry:
            yield f"{'.'.join(setter)} keeps its own {dotted}"
    for verb, keys in (("sweeps", draft.swept), ("tunes", tuned)):
        for dotted in keys:
            key = tuple(dotted.split("."))
            if draft.setter_of(key) or (verb == "tunes" and has(study.overrides, key)):
                yield f"{method} {verb} {dotted}, so the value that is set for it is not used"


def _overrides(study: StudyFile, draft: MethodDraft) -> Iterator[tuple[Key, bool]]:
    """Yield each overridden key that this method inherits, and whether it does so from its entry of the suite."""
    for key, value in leaves(study.overrides):
        if by_entry := key[:2] == ("suite", draft.entry.name):
            key = key[2:]
        if key and key[0] not in ("seeds", "methods", "suite"):
            yield ("task", "kind") if key == ("task",) and isinstance(value, str) else key, by_entry
