"""Scores, diagnoses and certifies a run's final weights, and stores each result as it comes."""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from lengthgen.certify.certificate import certify
from lengthgen.diagnostics.diagnosis import attention_maps, diagnose
from lengthgen.evaluation import DecoderPredictor, Evaluator
from lengthgen.runs.stored import StoredMethod, restore_predictor
from lengthgen.store.files import file_digest, write_json
from lengthgen.store.folders import require_own_weights
from lengthgen.store.records import dump_record
from lengthgen.store.run_folder import RunFolder
from lengthgen.store.run_records import Certificate, Counterexample, LengthScores, RunDiagnosis, RunScores
from lengthgen.store.study_records import MethodRecord
from lengthgen.tasks import Size, Task
from lengthgen.training.checkpoints import read_tensors, serialize

Announce = Callable[[str], None]
_DIAGNOSED_TOKENS = 1 << 16
_SAVE_SECONDS = 2


def needs_diagnosis(cell: LengthScores, examples: int, skip_first: bool = False) -> bool:
    """Whether a length lacks a diagnosis with these options, and can have one."""
    stored = cell.diagnosis
    return not cell.out_of_range and (
        stored is None or (stored.examples_asked, stored.skip_first) != (examples, skip_first)
    )


def diagnosed_sizes(sizes: Sequence[Size], train_length: int) -> list[Size]:
    return [size for size in sizes if size.second is None and size.length >= train_length]


class RunMeasurer:
    """Measures one run under one method, and stores each result as it comes unless `stores` is turned off."""

    def __init__(self, stored: StoredMethod, evaluator: Evaluator, device: str, announce: Announce) -> None:
        self.stored, self.evaluator, self.announce = stored, evaluator, announce
        self.model: DecoderPredictor = restore_predictor(stored, device)
        self.device, self.stores = device, True

    @cached_property
    def scores(self) -> RunScores:
        """The stored scores. They are read on first use, by when the caller holds the run's lock."""
        run, settings = self.stored.run, self.stored.method.settings(self.evaluator)
        return RunScores(settings) if run.has_other_weights() else run.scores(settings)

    def score(self, sizes: Sequence[Size]) -> None:
        missing, saved = [size for size in sizes if size not in self.scores.cells], time.monotonic()
        try:
            for size in missing:
                self.announce(f"{self.stored.method.name} at {size}")
                self.stored.check_plugins(self.device)
                self.scores.cells[size] = self.evaluator.score(self.model, size)
                if time.monotonic() - saved > _SAVE_SECONDS:  # each save writes all cells, and a grid has thousands
                    self._save()
                    saved = time.monotonic()
        finally:
            if missing and missing[0] in self.scores.cells:
                self._save()

    def diagnose(self, sizes: Sequence[Size], examples: int, skip_first: bool = False) -> None:
        self.score(sizes)
        task, train_tokens = self.stored.task, self.stored.method.training.sizes.train_tokens
        for size in sizes:
            if not needs_diagnosis(cell := self.scores.cells[size], examples, skip_first):
                continue
            self.announce(f"diagnosing {self.stored.method.name} at {size}")
            affordable = max(_DIAGNOSED_TOKENS // task.footprint(size).tokens, 4)
            diagnosis_inputs = self.evaluator.diagnosis_inputs(size.length, min(examples, affordable))
            diagnosis = diagnose(self.model, diagnosis_inputs, skip_first)
            if diagnosis.receptive_field:
                cell.add("receptive_field", diagnosis.receptive_field, diagnosis.examples)
            if len(diagnosis.mean_score):
                cell.add("resolution", diagnosis.resolution, diagnosis.examples)
            maps = attention_maps(self.model, task, diagnosis_inputs[:1]) if isinstance(task, Task) else None
            cell.diagnosis = RunDiagnosis(**diagnosis.dump(train_tokens), examples_asked=examples, maps=maps)
            self._save()

    @property
    def certificate_file(self) -> Path:
        return self.stored.run.certificate_file(self.stored.method.name, self.stored.config.methods)

    def certify(self) -> Certificate:
        """Certify the run. The certificate also gets a file of its own, to hand on with the weights."""
        stored = self.stored
        self.announce(f"certifying {stored.method.name}")
        self.scores.certificate = certify_run(stored, self.model)
        self._save(certified_now=True)
        return self.scores.certificate

    def _save(self, certified_now: bool = False) -> None:
        if (earlier := self.scores.certificate) is not None:
            self.scores.certificate = _unless_refuted(earlier, self.scores)
            if self.stores and (certified_now or self.scores.certificate is not earlier):
                write_json(self.certificate_file, dump_record(self.scores.certificate))
        if self.stores:
            self.stored.run.write_scores(self.scores)


def _unless_refuted(certificate: Certificate, scores: RunScores) -> Certificate:
    """Withdraw a certificate that a test contradicts, as one can if a plug-in's declarations are false."""
    mistake = next((mistake for cell in scores.cells.values() for mistake in cell.mistakes), None)
    if mistake is None or not certificate.certified or certificate.of_found_rule:  # a pair may break that rule
        return certificate
    example = Counterexample(mistake.prompt, mistake.agreed + mistake.expected, mistake.agreed + mistake.written)
    return replace(certificate, certified=False, claim="", assumptions=[], counterexample=example)


def certify_run(stored: StoredMethod, model: DecoderPredictor) -> Certificate:
    """Try to certify a model of this run with the weights that it has now, and name them in the certificate."""
    weights, file = serialize(model.decoder.state_dict()), stored.run.weights
    as_stored = file.exists() and weights == serialize(read_tensors(file)[0])
    named = file_digest(file) if as_stored else hashlib.sha256(weights).hexdigest()
    certificate = certify(model.decoder, model.scheme, stored.task)
    return replace(certificate, method=stored.method.name, task=stored.record.setup.task, weights_sha256=named)


def is_complete(run: RunFolder, record: MethodRecord) -> bool:
    """Whether a run has all that a method asks of it."""
    if not run.weights.exists():
        return False
    scores, config = run.scores(record.settings), record.eval
    sizes = [Size(*size) for size in record.sizes]
    if any(size not in scores.cells for size in sizes) or (config["certify"] and scores.certificate is None):
        return False
    diagnosed = diagnosed_sizes(sizes, record.train_length) if config["diagnostics"] else []
    return not any(needs_diagnosis(scores.cells[size], config["diagnostic_examples"]) for size in diagnosed)


def measure_run(stored: StoredMethod, device: str, announce: Announce) -> None:
    """Measure all that a method asks of its run and that is not stored yet."""
    require_own_weights(stored.run)
    config, evaluator = stored.method.eval, stored.method.evaluator(stored.task)
    measurer = RunMeasurer(stored, evaluator, device, announce)
    measurer.score(evaluator.sizes())
    if config.diagnostics:
        sizes = diagnosed_sizes(evaluator.sizes(), stored.task.config.train_length)
        measurer.diagnose(sizes, config.diagnostic_examples)
    if config.certify and measurer.scores.certificate is None:
        measurer.certify()
