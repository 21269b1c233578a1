"""Loads a stored run as a model to use from Python."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lengthgen.devices import find_devices, refusing_without_memory, require_memory
from lengthgen.diagnostics.diagnosis import Diagnosis, diagnose
from lengthgen.errors import InputError
from lengthgen.evaluation import DecoderPredictor, EvalConfig, Evaluator, evaluator_for
from lengthgen.evaluation.predictor import Attempt, Progress, Solver
from lengthgen.methods.limits import check_decoding
from lengthgen.runs.generating import GenerateOptions, continuation
from lengthgen.runs.measuring import certify_run
from lengthgen.runs.stored import StoredRun
from lengthgen.store.records import dump_briefly
from lengthgen.store.run_folder import RunFolder
from lengthgen.tasks import Size, Task
from lengthgen.tasks.text import Text


class TrainedModel(nn.Module):
    """A trained model with its task. Call it on tokens for logits."""

    def __init__(self, stored: StoredRun, device: str) -> None:
        super().__init__()
        self._stored = stored
        self._predictor = stored.predictor(device)
        self._decoder = self._predictor.decoder
        self.eval()

    @property
    def config(self) -> dict[str, Any]:
        """The resolved study keys and the seeds."""
        run = self._stored.config
        return {"init_seed": run.init_seed, "data_seed": run.data_seed, **self._stored.record.spec.study_keys()}

    def forward(self, tokens: Tensor, ids: Tensor | None = None) -> Tensor:
        """Compute logits (batch, n, vocabulary) for tokens (batch, n). Consecutive IDs may be left out."""
        if ids is None:
            if not self._predictor.scheme.consecutive:
                raise InputError("this model's IDs are not consecutive: pass those that `encode` returns")
            ids = torch.arange(tokens.shape[1], device=tokens.device)[None]
        return self._decoder(tokens, ids if ids.ndim == 3 else ids[..., None])

    def encode(self, text: str) -> tuple[Tensor, Tensor]:
        """The tokens (1, n) and IDs of some text, or of a problem followed by its right response."""
        batch = self._predictor.batch(self._stored.task.pose(text), np.random.default_rng(0))
        return batch.tokens, batch.ids

    def solve(self, problem: str) -> str:
        """The model's answer by greedy decoding, as a person would write it. Warns if it is wrong or a guess."""
        with self._testing():
            found = attempt(self._stored, self._predictor, str(problem))
        if found.remark:
            warnings.warn(found.remark, stacklevel=2)
        return found.answer

    def generate(self, prompt: str = "", tokens: int = 200, temperature: float = 1.0, seed: int = 0) -> str:
        """The text with which a language model continues a prompt. A temperature of 0 takes the likeliest tokens."""
        options = GenerateOptions.read({"tokens": tokens, "temperature": temperature, "seed": seed})
        with self._testing():
            return generate(self._stored, self._predictor, str(prompt), options)

    def evaluate(self, length: int, examples: int | None = None) -> dict[str, float]:
        """Measure each metric at one length. Nothing is stored."""
        evaluator = self._evaluator(length, examples)
        self._stored.check_plugins(str(self._decoder.head.weight.device))
        with self._testing():
            cell = evaluator.score(self._predictor, Size(evaluator.lengths[0]))
        if cell.out_of_range:
            raise InputError(cell.out_of_range)
        return cell.metrics

    def diagnose(self, length: int, examples: int = 64, skip_first: bool = False) -> Diagnosis:
        """Measure the receptive field and the attention statistics at one length. Nothing is stored."""
        evaluator = self._evaluator(length, examples)
        size = Size(evaluator.lengths[0])
        count = evaluator.config.examples
        tokens = count * self._stored.task.footprint(size).tokens
        require_memory(32 * tokens, f"{count:,} examples of this length", "cpu", "examples")
        with self._testing():
            return diagnose(self._predictor, evaluator.diagnosis_inputs(size.length, count), skip_first)

    def certify(self) -> dict[str, Any]:
        """Certify the model as it is now for all lengths, or find a counterexample. Nothing is stored."""
        with self._testing():
            return dump_briefly(certify_run(self._stored, self._predictor))

    @contextmanager
    def _testing(self) -> Iterator[None]:
        """Turn dropout and autocast off inside the block, whichever modes the user has left on."""
        training = self.training
        self.eval()
        try:
            with torch.autocast(self._decoder.head.weight.device.type, enabled=False), torch.inference_mode(False):
                yield
        finally:
            self.train(training)

    def _evaluator(self, length: int, examples: int | None) -> Evaluator:
        examples = self._stored.method.eval.examples if examples is None else examples
        asked = EvalConfig.read({"lengths": [length], "examples": examples})
        device = str(self._decoder.head.weight.device)
        return self._stored.evaluator(device, lengths=asked.lengths, examples=asked.examples)


def attempt(stored: StoredRun, predictor: DecoderPredictor, problem: str, progress: Progress | None = None) -> Attempt:
    """Solve a problem, and compare the model's answer with the right one, if that is known."""
    if not isinstance(stored.task, Task):
        raise InputError(f"{stored.folder.path} is a language model, which has no problems to solve. Use `generate`.")
    with _solving(stored, predictor, f"a problem of {len(problem):,} characters", progress) as solver:
        return evaluator_for(stored.task).attempt(solver, stored.task, problem)


def generate(stored: StoredRun, predictor: DecoderPredictor, prompt: str, options: GenerateOptions) -> str:
    """Continue a text with a language model."""
    if not isinstance(stored.task, Text):
        raise InputError(f"{stored.folder.path} is not a language model, so it continues no text. Use `solve`.")
    with _solving(stored, predictor, f"a text of {len(prompt):,} characters") as solver:
        return continuation(solver, stored.task, prompt, options)


@contextmanager
def _solving(
    stored: StoredRun, predictor: DecoderPredictor, what: str, progress: Progress | None = None
) -> Iterator[Solver]:
    decoder = predictor.decoder
    unbounded = decoder.config.loops * sum(not pattern.uses("earliest") for pattern in decoder.patterns)
    require_room = partial(check_decoding, stored.method, unbounded=unbounded, device=str(decoder.head.weight.device))
    # `require_room` has only a lower bound, so an input that passes it may still not fit.
    with refusing_without_memory(f"out of memory on {what}. Give a shorter one."):
        yield Solver(predictor, require_room, progress)


def load(run: str | Path, *, method: str | None = None, device: str = "cpu", trust_code: bool = False) -> TrainedModel:
    """Load a run's final weights.

    Args:
        run: A folder under a study's `runs/`.
        method: Where several methods share the run, the one whose evaluation settings apply. By default the first.
        device: "cpu", "cuda", "cuda:N", "mps" or "auto".
        trust_code: Allow importing the user's classes that the run names.
    """
    folder = RunFolder.open(run)
    model = TrainedModel(StoredRun(folder, method, trust_code), find_devices(device)[0])
    if folder.has_other_weights():
        warnings.warn(
            f"{folder.weights} is not the file that this run's training made, so the run's scores do not belong to it.",
            stacklevel=2,
        )
    return model
