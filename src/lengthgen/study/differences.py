"""Says how a method in a study file differs from one that a folder has trained."""

from collections.abc import Set
from contextlib import suppress
from pathlib import Path
from typing import Any

from lengthgen.config.options import leaves
from lengthgen.errors import InputError, shorten
from lengthgen.runs.code import changed_import
from lengthgen.runs.spec import TrainingSpec
from lengthgen.store.study_records import Imports, MethodRecord
from lengthgen.study.sizing import UnsizedMethod, sized_for
from lengthgen.tasks.text import changed_input


def training_difference(
    method: UnsizedMethod, record: MethodRecord, origin: Path, ignored: Set[str] = frozenset()
) -> str | None:
    """What the stored method was trained with that this one is not, if anything. `ignored` names `[train]` keys."""
    trained, plugins = record.setup, method.training.plugins()
    for name in sorted({*trained.code, *plugins}):
        if name not in plugins or name not in trained.code:
            return f"no {name}" if name in plugins else name
        if trained.code[name] != plugins[name].digest:
            return f"an earlier version of {name}"
    if difference := imports_difference(method.training, record.imports):
        return difference
    # Read again, so that options added by a later release take their defaults on both sides.
    sources = {name: plugin.source for name, plugin in plugins.items()}
    before = dict(leaves(TrainingSpec.restore(trained, origin, sources).identity()))
    settled, bounds = method.training, sized_for(record)
    if len(bounds.places) == len(method.train.places):  # with other levels of IDs, the task differs anyway
        with suppress(InputError):
            settled = settled.settle(method.train, bounds)
    now = dict(leaves(settled.identity()))
    for key in [*before, *now]:
        if before.get(key) != now.get(key) and not (key[0] == "train" and key[-1] in ignored):
            if key == ("task", "corpus") and trained.data and method.training.data:
                records = trained.data, method.training.data
                return f"a {changed_input(*records)} that has changed since{_newly_read(*records)}"
            was, wanted = (shorten(repr(values.get(key)), 200) for values in (before, now))
            return f"{'.'.join(key)} = {was}, not {wanted}"
    return None


def imports_difference(training: TrainingSpec, known: Imports) -> str | None:
    """Name a file that a plug-in of this training uses, and that is not as it was when `known` was recorded."""
    for name, plugin in training.plugins().items():
        if difference := changed_import(plugin, known.get(name, {})):
            return f"{difference}, which {name} uses"
    return None


def _newly_read(before: dict[str, Any], now: dict[str, Any]) -> str:
    """Name a file that the corpus's older record lists as skipped, and the newer one does not."""
    then, still = ({entry.rpartition(" (")[0] for entry in record.get("skipped", [])} for record in (before, now))
    return f" ({min(then - still)} was skipped then, and is not now)" if then - still else ""
