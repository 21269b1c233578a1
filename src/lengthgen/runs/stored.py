"""Opens a stored run under one of its methods: its code, its task and its weights."""

import platform
import tempfile
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lengthgen.checks.method import check_trained, users_parts
from lengthgen.devices import seeded
from lengthgen.errors import InputError, describe, suggest
from lengthgen.evaluation import DecoderPredictor, Evaluator
from lengthgen.methods.limits import check_tests
from lengthgen.methods.method import Method, named_files
from lengthgen.plugins.copies import copy_code, find_code
from lengthgen.store.folders import StudyFolder
from lengthgen.store.run_folder import RunFolder
from lengthgen.tasks import DataSource, Size
from lengthgen.training.checkpoints import read_tensors
from lengthgen.version import __version__


def installed_versions() -> dict[str, str]:
    """The versions that a run's config records."""
    libraries = {name: version(name) for name in ("torch", "numpy")}
    return {"lengthgen": __version__, "python": platform.python_version(), **libraries}


class StoredRun:
    """A run's folder, opened under one of the methods that share it. Without a `name`, that is the first."""

    def __init__(self, folder: RunFolder, name: str | None, trust_code: bool) -> None:
        self.folder = folder
        self.config = folder.config()
        self.name = next(iter(self.config.methods)) if name is None else name
        if self.name not in self.config.methods:
            raise InputError(f'{folder.path} has no method "{name}". {suggest(self.name, self.config.methods)}')
        self.record = self.config.methods[self.name]
        self.origin = Path(self.config.origin)
        if not trust_code:
            self._refuse_users_code()
        self.method = Method.from_spec(self.record.spec, self.origin, self._find_code())
        self._is_checked = False
        for file, plugin in self.method.plugins().items():  # a copy may still read an original by its full path
            home = (self.origin / Path(file).expanduser()).resolve().parent
            plugin.pin({home / used: wanted for used, wanted in self._imports(file).items()})

    @cached_property
    def task(self) -> DataSource:
        study = StudyFolder.around(self.folder)
        if study is not None:
            return self.method.open_task(self.origin, study.corpora)
        self._scratch = tempfile.TemporaryDirectory(prefix="lengthgen-")  # a run on its own tokenizes again
        return self.method.open_task(self.origin, Path(self._scratch.name))

    def evaluator(self, device: str, **changes: Any) -> Evaluator:
        """Build the method's evaluator with other `[eval]` keys. Lengths past the limits are refused."""
        if changes.get("examples", self.method.eval.examples) != self.method.eval.examples:
            changes["draw_more"] = False  # these scores enter no study's verdict, so the count is taken as given
        evaluator = self.method.evaluator(self.task, **changes)
        for task in evaluator.tasks():
            check_tests(self.method, task, Size(evaluator.lengths[-1]), evaluator.config.examples, device)
        return evaluator

    def predictor(self, device: str) -> DecoderPredictor:
        """Load the final weights into the model as the method tests it."""
        run = self.folder
        if not run.weights.exists():
            status = run.status()
            why = f" ({status.detail})" if status.detail else ""
            raise InputError(f"{run.path} has no final weights: its state is {status.state}{why}. Run its study again.")
        with seeded(0):
            decoder = self.method.build_for_tests(self.task.vocabulary)
        weights, _ = read_tensors(run.weights)
        try:
            decoder.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(f"{run.weights} does not fit the run's config. {describe(error)}") from None
        return DecoderPredictor(decoder.to(device).eval(), self.method.ids.build())

    def check_plugins(self, device: str) -> None:
        """Refuse to score trained weights on which the user's classes fail a check."""
        if users_parts(self.method) and not self._is_checked:
            check_trained(self.method, self.task, self.predictor(device).decoder)
            self._is_checked = True

    def record_imports(self) -> None:
        """Add to the run's config, and to its copy of the code, the files that the plug-ins have used by now."""
        config = self.folder.config()
        plugins = self.method.training_plugins()
        used = {name: plugin.files() | config.imports.get(name, {}) for name, plugin in plugins.items()}
        imports = {name: files for name, files in used.items() if files}
        if imports != config.imports:
            self.folder.write_config(replace(config, imports=imports))
            for name, files in imports.items():
                copy_code(self.folder, name, plugins[name], files)

    def _imports(self, name: str) -> dict[str, str]:
        return self.record.spec.imports.get(name, {}) | self.config.imports.get(name, {})

    def _refuse_users_code(self) -> None:
        # A run from a stranger may leave a file out of `code`, so look at every value that could be imported.
        names = sorted(named_files(vars(self.record.spec)))
        if names:
            raise InputError(
                f"{self.folder.path} uses code from {', '.join(names)}, and loading it runs that code. "
                "If you trust it, pass --trust-code (trust_code=True in Python)."
            )

    def _find_code(self) -> dict[str, Path]:
        """Find the user's files as they were in training: the originals if unchanged, or else the run's copies."""
        code = self.record.spec.code | self.record.spec.test_code
        return {name: find_code(self.folder, self.origin, name, code[name], self._imports(name)) for name in code}
