"""Writes a run's config, and reads it back as a method with its weights."""

import platform
import tempfile
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lengthgen.devices import seeded
from lengthgen.errors import InputError, describe, suggest
from lengthgen.evaluation import DecoderPredictor, EvalConfig, Evaluator
from lengthgen.registry import as_table, digest_of, user_file
from lengthgen.runs.limits import check_tests
from lengthgen.runs.method import Method
from lengthgen.runs.spec import TrainingSpec
from lengthgen.spec import as_list
from lengthgen.store.files import write_bytes
from lengthgen.store.folders import StudyFolder
from lengthgen.store.run_folder import RunFolder
from lengthgen.store.study_records import MethodRecord, RunConfig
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
    sources: dict[str, Path],
) -> None:
    """Write a run's config, and a copy of the user's code. A run that has begun keeps its threads and versions."""
    for source in sources.values():
        write_bytes(run.code / f"{digest_of(source)[:16]}.py", source.read_bytes())
    if not run.holds_results():
        versions = {"lengthgen": __version__, "python": platform.python_version()}
        versions |= {name: version(name) for name in ("torch", "numpy")}
        run.write_config(RunConfig(*seeds, threads, versions, str(origin), methods))
    elif (updated := replace(stored := run.config(), origin=str(origin), methods=methods)) != stored:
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
        self.method = Method.read(name, training, EvalConfig.read(self.record.eval), self.origin, files)

    @cached_property
    def task(self) -> DataSource:
        if (study := StudyFolder.around(self.run)) is not None:
            return self.method.training.open_task(self.origin, study.corpora)
        self._scratch = tempfile.TemporaryDirectory(prefix="lengthgen-")  # a run on its own tokenizes again
        return self.method.training.open_task(self.origin, Path(self._scratch.name))

    def evaluator(self, device: str, **changes: Any) -> Evaluator:
        """Build the method's evaluator with other `[eval]` keys. Lengths past the limits are refused."""
        evaluator = self.method.evaluator(self.task, **changes)
        longest = self.task.footprint(Size(evaluator.lengths[-1]))
        check_tests(self.method.training, longest, evaluator.config.examples, device)
        return evaluator

    def _find_code(self, trusted: bool) -> dict[str, Path]:
        """Find the user's files as they were in training: the originals if unchanged, or else the run's copies."""
        training, changes = self.record.setup, self.record.eval["encoding"] or []
        # From the kinds themselves, which are what would be imported.
        choices = [training.task, *training.encoding, *as_list(changes)]
        names = sorted({file for choice in choices if (file := user_file(str(as_table(choice).get("kind"))))})
        if names and not trusted:
            raise InputError(
                f"{self.run.path} uses code from {', '.join(names)}, and loading it runs that code. "
                "If you trust it, pass --trust-code (trust_code=True in Python)."
            )
        files = {}
        for name in names:
            wanted = self.record.settings["code"].get(name, "")
            places = (self.origin / Path(name).expanduser(), self.run.code / f"{wanted[:16]}.py")
            found = [place for place in places if place.is_file() and digest_of(place) == wanted]
            if not found:
                raise InputError(f"{name} has changed since training, and the run's copy in {self.run.code} is gone")
            files[name] = found[0]
        return files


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
