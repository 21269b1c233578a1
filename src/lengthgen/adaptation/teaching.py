"""The loss of a lesson: predict text as the source does within its trained length, and recall what stood far back."""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from lengthgen.adaptation.lessons import Lesson
from lengthgen.pretrained.predictor import HFPredictor
from lengthgen.standins.layout import Layout, as_tokens

_CANDIDATES = 4096
"""The student's logits are taken for the lesson's own tokens and the source's likeliest, since all would cost much."""
_RECALL_WEIGHT = 0.005
"""Of each recalled token. The imitated ones weigh 1 together."""


class Teacher:
    """Scores a student against its source."""

    def __init__(self, source: HFPredictor, student: HFPredictor) -> None:
        self.source = source
        self.student = student
        self.trained = student.method.trained

    def loss(self, lesson: Lesson) -> Tensor:
        tokens = torch.from_numpy(lesson.tokens).to(self.source.device)
        with torch.no_grad():
            wanted = self.source.project(self._features(self.source, lesson, lesson.imitated))
            likelihoods = wanted.softmax(-1).sum(0).index_fill(0, tokens, torch.inf)
            candidates = likelihoods.topk(min(_CANDIDATES, len(likelihoods))).indices.sort().values
        logits = self.source.project(self._features(self.student, lesson, lesson.scored), candidates)
        imitating, recalling = logits.tensor_split([len(lesson.imitated)])
        target = wanted[:, candidates].log_softmax(-1)
        divergence = kl_div(imitating.log_softmax(-1), target, reduction="batchmean", log_target=True)
        answers = torch.searchsorted(candidates, tokens[lesson.recalled])
        return divergence + _RECALL_WEIGHT * cross_entropy(recalling, answers, reduction="sum")

    def curvature_loss(self, lesson: Lesson, rng: Generator) -> Tensor:
        """A loss on tokens that the student draws itself. Its gradient's covariance is the Fisher information.

        It leaves out the answers, so that steps are large where they change recall and little else.
        """
        logits = self.source.project(self._features(self.student, lesson, lesson.imitated))
        draws = torch.from_numpy(rng.random((len(logits), 1))).to(logits)
        drawn = torch.searchsorted(logits.detach().softmax(-1).cumsum(-1), draws)[:, 0].clamp(max=logits.shape[1] - 1)
        return cross_entropy(logits, drawn, reduction="sum") / len(logits) ** 0.5

    def _features(self, predictor: HFPredictor, lesson: Lesson, scored: np.ndarray) -> Tensor:
        """What predicts the `scored` tokens. The source gets them in an input of up to the lesson's `source_length`."""
        layout = lesson.layout.squeezed(lesson.source_length) if predictor is self.source else lesson.layout
        end = scored[-1]
        places = as_tokens([Layout(*(values[:end] for values in layout))], self.trained)
        return predictor.stand_in_features(torch.from_numpy(lesson.tokens[:end]), places)[scored - 1]
