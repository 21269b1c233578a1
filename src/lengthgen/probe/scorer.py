"""Takes a probe's measurements on one input."""

from dataclasses import dataclass

import numpy as np

from lengthgen.data.tokenizers import HFTokenizer
from lengthgen.diagnostics.diagnosis import diagnose
from lengthgen.evaluation.perplexity import bin_positions
from lengthgen.pretrained.predictor import HFPredictor
from lengthgen.probe.chat import Frame
from lengthgen.probe.passages import Passage
from lengthgen.probe.retrieval import RetrievalPrompt, write_prompt
from lengthgen.store.probe_records import LossValues, RetrievalValues
from lengthgen.store.run_records import DiagnosisRecord
from lengthgen.tasks import Sequences

_SAMPLED_AN_OCTAVE = 128


@dataclass
class PassageScorer:
    """Builds a model's input from a passage, and scores the model on it.

    A length counts every token that the model sees, BOS included. One more follows, as the last target.
    """

    tokenizer: HFTokenizer
    bos: list[int]
    """The BOS token, if the tokenizer starts every input with it."""
    targets: int
    frame: Frame | None = None
    """The chat template that questions are asked through, if there is one."""

    def span(self, length: int) -> int:
        return length + 1 - len(self.bos)

    def write(self, prompt: RetrievalPrompt, passage: Passage, length: int) -> tuple[np.ndarray, list[slice]]:
        return write_prompt(prompt, passage.tokens, self.tokenizer, length + 1, self.frame or Frame(self.bos, []))

    def _text(self, passage: Passage, length: int) -> np.ndarray:
        return np.concatenate([np.array(self.bos, np.int64), passage.tokens[-self.span(length) :]])

    def _row(self, predictor: HFPredictor, tokens: np.ndarray) -> np.ndarray:
        size, first = predictor.method.kept() or (len(tokens), 0)
        return tokens if len(tokens) <= size + 1 else np.concatenate([tokens[:first], tokens[first - size - 1 :]])

    def loss(self, predictor: HFPredictor, passage: Passage, length: int, by_position: bool) -> LossValues:
        """Measure the loss on a passage's last tokens.

        The loss by position is sampled, since the output layer can cost more than the rest of the model.
        """
        tokens = self._row(predictor, self._text(passage, length))
        seen = np.arange(1, len(tokens))
        sampled = by_position & (seen % np.maximum(2 ** np.log2(seen).astype(int) // _SAMPLED_AN_OCTAVE, 1) == 0)
        losses = _predict(predictor, tokens, sampled | (seen > len(seen) - self.targets))[0]
        return LossValues(
            float(losses[-self.targets :].mean()),
            int(passage.widths[-self.targets :].sum()),
            bin_positions(losses * sampled, sampled),
            losses[-self.targets :].round(4).tolist(),
        )

    def retrieval(
        self, predictor: HFPredictor, passage: Passage, length: int, prompt: RetrievalPrompt
    ) -> RetrievalValues:
        text, answers = self.write(prompt, passage, length)
        tokens = self._row(predictor, text)
        scored = np.zeros(len(tokens) - 1, bool)
        for answer in answers:
            scored[answer] = True
        losses, guesses = _predict(predictor, tokens, scored)
        return RetrievalValues(
            [bool((guesses[answer] == tokens[answer]).all()) for answer in answers],
            [-float(losses[answer].sum()) for answer in answers],
        )

    def diagnosis(self, predictor: HFPredictor, passages: list[Passage], length: int) -> DiagnosisRecord:
        tokens = np.stack([self._row(predictor, self._text(passage, length)) for passage in passages])
        everywhere = np.ones_like(tokens, bool)
        found = diagnose(predictor, Sequences(tokens, everywhere, everywhere), observed=1)
        return DiagnosisRecord(**found.dump(predictor.method.trained))


def _predict(predictor: HFPredictor, tokens: np.ndarray, scored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sequences = Sequences(tokens[None], np.ones((1, len(tokens)), bool), np.pad(scored, (1, 0))[None])
    losses, guesses = predictor.predict(sequences, np.random.default_rng(0))
    return losses[0], guesses[0]
