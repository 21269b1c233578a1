"""Finds what is damaged or foreign in a study's folder, and rebuilds what can be derived."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from lengthgen.errors import DamagedError, InputError
from lengthgen.launch import in_use
from lengthgen.store.files import contains_json, file_digest, set_aside, write_json
from lengthgen.store.folders import StudyFolder
from lengthgen.store.migrate import migrate_folder
from lengthgen.store.records import dump_briefly
from lengthgen.store.run_folder import RunFolder
from lengthgen.store.study_records import MethodRecord, RunConfig, RunEntry, StudyManifest
from lengthgen.training.checkpoints import read_tensors


def sharing_runs(methods: Mapping[str, MethodRecord], stem: str) -> dict[str, MethodRecord]:
    """The methods that share one training, as its runs' configs hold them."""
    return {name: replace(record, runs=[]) for name, record in methods.items() if record.stem == stem}


class Inspection:
    """Looks through a study's folder without writing to it, and collects the repairs that `repair` then makes."""

    def __init__(self, folder: StudyFolder, origin: Path) -> None:
        self.folder = folder
        self.origin = origin
        self.damaged: set[Path] = set()
        self._notices: list[str] = []
        self._repairs: list[Callable[[], object]] = []

    def manifest(self, name: str) -> StudyManifest:
        """The folder's manifest. If it has none, one is made under this name, from the configs of any runs."""
        folder = self.folder
        with suppress(FileNotFoundError, DamagedError):
            return folder.manifest()
        methods = _methods_of_runs(folder)
        if methods:
            self._found(folder.manifest_file, "has been rebuilt from the runs")
        elif folder.manifest_file.exists():
            raise InputError(
                f"{folder.manifest_file} is damaged, or is not lengthgen's. Delete it, or choose another --out."
            )
        else:
            folder.refuse_if_foreign()
        return StudyManifest(name, methods)

    def inspect(self, methods: Mapping[str, MethodRecord]) -> None:
        """Look at every run of these methods. A run that is not theirs is refused."""
        first_records = {entry: record for record in reversed(list(methods.values())) for entry in record.runs}
        for entry, record in first_records.items():
            run = self.folder.run(entry.run)
            config = run.sound_config()
            sharing = sharing_runs(methods, record.stem)
            if not run.holds_results():
                if config is None or config.spec.difference(record.spec):
                    self._repairs.append(run.clear_leftovers)  # whatever was measured here was of another training
            elif config is None:
                self._rebuild_config(run, entry, sharing)
            else:
                self.folder.require_same_run(record, entry)
            if run.weights.exists() and not in_use(run) and self._inspect_weights(run, record, config):
                self._inspect_training(run, record)
                self._inspect_scores(run)
                self._inspect_certificates(run, sharing, config)

    def repair(self) -> list[str]:
        """Bring the folder and its trials up to today's format and make the repairs. Describe each damaged file."""
        for study in (self.folder, self.folder.trials()):
            with suppress(FileNotFoundError, DamagedError):
                for run in study.runs().values():
                    if not in_use(run):
                        migrate_folder(run.path)
                migrate_folder(study.path)
        for repair in self._repairs:
            repair()
        return self._notices

    def _found(self, file: Path, remedy: str, repair: Callable[[], object] | None = None) -> None:
        """Note a damaged file. It is set aside for a `repair`, and without one the plan writes it anew in any case."""
        self._notices.append(f"{file} was {'damaged' if file.exists() else 'missing'}, and {remedy}")
        self.damaged.add(file)
        if repair is not None:
            self._repairs += [partial(set_aside, file), repair]

    def _rebuild_config(self, run: RunFolder, entry: RunEntry, methods: dict[str, MethodRecord]) -> None:
        config = RunConfig(*entry.seeds, 1, {}, str(self.origin), methods, device="unknown")
        outcome = run.sound_outcome()
        if outcome is not None:
            config = replace(config, threads=outcome.threads, versions=outcome.versions, device=outcome.device)
        self._found(run.config_file, "has been rebuilt from the study", partial(run.write_config, config))

    def _inspect_weights(self, run: RunFolder, record: MethodRecord, config: RunConfig | None) -> bool:
        """Whether the weights are sound. Damaged weights are to be put aside, and another run's are refused."""
        outcome = run.sound_outcome()
        if outcome is not None and outcome.weights_sha256 == file_digest(run.weights):
            return True
        try:
            read_tensors(run.weights)
        except DamagedError:
            self._found(run.weights, "is now weights.damaged; the run has to be trained again")
            self._repairs.append(partial(set_aside, run.weights))
            return False
        run.require_own_weights()
        has_finished = run.trained_digest() or any(entry.step == record.steps for entry in run.read_log_file())
        if config is not None and not has_finished:
            raise InputError(f"{run.weights} was not made by this run, which has not finished. Move it out of the run.")
        return True

    def _inspect_training(self, run: RunFolder, record: MethodRecord) -> None:
        """Compare training.json with the log and the status, each of which can restore the other."""
        outcome = run.sound_outcome()
        if outcome is None:
            rebuild = partial(run.record_outcome, run.stored_status().seconds)
            if run.outcome_file.exists():
                self._found(run.outcome_file, "has been rebuilt", rebuild)
            else:  # nothing was damaged if the run was stopped just after it had written its weights
                self._repairs.append(rebuild)
            log = run.read_log_file()
            if not log or log[-1].step != record.steps:
                self._found(run.log_file, "the training curve is lost from there on", partial(run.write_log, log))
        elif not run.log_file.exists() or run.log_file.read_bytes() != run.log_bytes(outcome.log):
            self._found(run.log_file, "has been rebuilt", partial(run.write_log, outcome.log))
        if run.sound_status() is None:
            self._found(run.status_file, "has been rebuilt")

    def _inspect_scores(self, run: RunFolder) -> None:
        for file in run.score_files():
            if run.sound_scores(file) is None:
                remedy = "what the study asks for is measured again"
                self._notices.append(f"{file} was damaged or was of other weights, and {remedy}")
                self._repairs.append(partial(set_aside, file))

    def _inspect_certificates(self, run: RunFolder, methods: dict[str, MethodRecord], config: RunConfig | None) -> None:
        for name, record in methods.items():
            certificate = run.scores(record.spec.score_settings()).certificate
            if certificate is None or certificate.method != name:
                continue
            file = run.certificate_file(name, config.methods if config else methods)
            wanted = dump_briefly(certificate)
            if not contains_json(file, wanted):
                self._found(file, "has been written again", partial(write_json, file, wanted))


def _methods_of_runs(folder: StudyFolder) -> dict[str, MethodRecord]:
    """Collect the methods and their runs from the runs' own configs. Of each method, the newest record counts."""
    methods: dict[str, MethodRecord] = {}
    for run in sorted(folder.stored_runs().values(), key=lambda run: run.config_file.stat().st_mtime_ns):
        config = run.sound_config()
        if config is None:
            continue
        entry = RunEntry.named(config.first_method.stem, config.init_seed, config.data_seed)
        if entry.run != run.path.name:  # a copy that the user has made
            continue
        # Methods that share a training need not share their seeds, and only the scores tell whose this run is.
        scored = {
            name: record
            for name, record in config.methods.items()
            if run.scores_file(record.spec.score_settings()).exists()
        }
        for name, record in (scored or config.methods).items():
            earlier = methods[name].runs if name in methods else []
            methods[name] = replace(record, runs=sorted([*earlier, entry], key=lambda entry: entry.seeds))
    return methods
