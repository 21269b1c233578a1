"""Writes a run's config, and reads it back as a method with its weights."""

import platform
import tempfile
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lengthgen.config.registry import as_table, user_file
from lengthgen.config.spec import as_list
from lengthgen.devices import seeded
from lengthgen.errors import InputError, describe, suggest
from lengthgen.evaluation import DecoderPredictor, EvalConfig, Evaluator
from lengthgen.runs.checking import check_trained, users_parts
from lengthgen.runs.code import copy_code, find_code
from lengthgen.runs.limits import check_tests
from lengthgen.runs.method import Method
from lengthgen.runs.spec import TrainingSpec
from lengthgen.store.folders import StudyFolder
from lengthgen.store.run_folder import RunFolder
from lengthgen.store.study_records import MethodRecord, RunConfig, StartRecord
from lengthgen.tasks import DataSource, Size
from lengthgen.training.checkpoints import read_tensors
from lengthgen.version import __version__


def write_run(
    run: RunFolder,
    methods: dict[str, MethodRecord],
    *,
    seeds: tuple[int, int],
    origin: Path,
    threads: int,
    fingerprint: str,
    start: StartRecord | None = None,
) -> None:
    """Write a run's config. A run that has begun keeps its threads, its versions and its first method."""
    if not run.holds_results():
        versions = {"lengthgen": __version__, "python": platform.python_version()}
        versions |= {name: version(name) for name in ("torch", "numpy")}
        run.write_config(
            RunConfig(*seeds, threads, versions, str(origin), methods, fingerprint=fingerprint, start=start)
        )
        return
    stored = run.config()
    in_order = {
        name: methods[name] for name in [*stored.methods, *methods] if name in methods
    }  # the first is the default
    if (updated := replace(stored, origin=str(origin), methods=in_order, start=stored.start or start)) != stored:
        run.write_config(updated)


class StoredMethod:
    """Reads one of a run's methods from its config, and opens its task."""

    def __init__(self, run: RunFolder, name: str | None, trust_code: bool) -> None:
        self.run, self.config = run, run.config()
        methods = self.config.methods
        name = next(iter(methods)) if name is None else name
        if name not in methods:
            raise InputError(f'{run.path} has no method "{name}". {suggest(name, methods)}')
        self.record, self.origin = methods[name], Path(self.config.origin)
        files = self._find_code(trust_code)
        training = TrainingSpec.restore(self.record.setup, self.origin, files)
        method = Method.read(name, training, EvalConfig.read(self.record.eval), self.origin, files)
        self.method, self._checked = replace(method, imports=self.record.imports), False
        for file, plugin in method.plugins().items():  # a copy may still read an original by its full path
            folder = (self.origin / Path(file).expanduser()).resolve().parent
            plugin.pin({folder / used: wanted for used, wanted in self._imports(file).items()})

    @cached_property
    def task(self) -> DataSource:
        if (study := StudyFolder.around(self.run)) is not None:
            return self.method.training.open_task(self.origin, study.corpora)
        self._scratch = tempfile.TemporaryDirectory(prefix="lengthgen-")  # a run on its own tokenizes again
        return self.method.training.open_task(self.origin, Path(self._scratch.name))

    def evaluator(self, device: str, **changes: Any) -> Evaluator:
        """Build the method's evaluator with other `[eval]` keys. Lengths past the limits are refused."""
        evaluator = self.method.evaluator(self.task, **changes)
        for task in evaluator.tasks():
            check_tests(self.method.training, task, Size(evaluator.lengths[-1]), evaluator.config.examples, device)
        return evaluator

    def check_plugins(self, device: str) -> None:
        """Refuse to score trained weights on which the user's classes fail a check."""
        if users_parts(self.method) and not self._checked:
            check_trained(self.method, self.task, restore_predictor(self, device).decoder)
            self._checked = True

    def record_imports(self) -> None:
        """Add to the run's config, and to its copy of the code, the files that the plug-ins have used by now."""
        config, plugins = self.run.config(), self.method.training.plugins()
        used = {name: plugin.files() | config.imports.get(name, {}) for name, plugin in plugins.items()}
        if (imports := {name: files for name, files in used.items() if files}) != config.imports:
            self.run.write_config(replace(config, imports=imports))
            for name, files in imports.items():
                list(copy_code(self.run, name, plugins[name], files))

    def _imports(self, name: str) -> dict[str, str]:
        return self.record.imports.get(name, {}) | self.config.imports.get(name, {})

    def _find_code(self, trusted: bool) -> dict[str, Path]:
        """Find the user's files as they were in training: the originals if unchanged, or else the run's copies."""
        # From the kinds themselves, which are what would be imported.
        changes = [change for key in ("encoding", "pattern") for change in as_list(self.record.eval[key] or [])]
        choices = [*self.record.setup.choices(), *changes]
        names = sorted({file for choice in choices if (file := user_file(str(as_table(choice).get("kind"))))})
        if names and not trusted:
            raise InputError(
                f"{self.run.path} uses code from {', '.join(names)}, and loading it runs that code. "
                "If you trust it, pass --trust-code (trust_code=True in Python)."
            )
        code = self.record.settings["code"]
        return {name: find_code(self.run, self.origin, name, code.get(name, ""), self._imports(name)) for name in names}


def restore_predictor(stored: StoredMethod, device: str) -> DecoderPredictor:
    """Load the run's final weights, under the method's evaluation settings."""
    run = stored.run
    if not run.weights.exists():
        status = run.status()
        why = f" ({status.detail})" if status.detail else ""
        raise InputError(f"{run.path} has no final weights: its state is {status.state}{why}. Run its study again.")
    with seeded(0):
        decoder = stored.method.build(stored.task)
    try:
        decoder.load_state_dict(read_tensors(run.weights)[0])
    except RuntimeError as error:
        raise InputError(f"{run.weights} does not fit the run's config. {describe(error)}") from None
    return DecoderPredictor(decoder.to(device).eval(), stored.method.training.ids.build())
