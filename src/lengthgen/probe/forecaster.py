"""Forecasts a pretrained model's loss and recall under its extensions."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from lengthgen.attention import Tokens
from lengthgen.attention.pattern import CAUSAL
from lengthgen.attention.stand_ins import NoStandInError
from lengthgen.config.registry import built_in_kind
from lengthgen.pretrained.methods import EXTENSIONS, ExtensionMethod
from lengthgen.pretrained.model_info import UnsupportedError
from lengthgen.pretrained.predictor import HFPredictor
from lengthgen.pretrained.self_check import SelfCheck
from lengthgen.probe.quizzes.quiz import LEAST_SHORT_SCORE, PromptWriter
from lengthgen.probe.report.choice import KEPT
from lengthgen.probe.stand_ins import MOST_TOKENS, StandIn, StandInWriter
from lengthgen.standins.forecaster import Allowance, Effort, Forecaster, StandInScores
from lengthgen.standins.heads import AttentionProfile
from lengthgen.standins.layout import Cause, tokens_under

USUAL_PASSAGES = 4
_SHORTEST_TRAINING = 32
MethodFor = Callable[[int], ExtensionMethod]
"""Builds a method with its settings for a length."""


class StandInReader:
    """Runs one model on its stand-ins. What several methods have in common is run once."""

    def __init__(self, check: SelfCheck, writer: PromptWriter, trained: int, texts: Sequence[np.ndarray]) -> None:
        """Each of the `texts` has as many tokens as the trained length, or else `MOST_TOKENS`."""
        require_room(trained, writer)
        self.stock = EXTENSIONS.choose("stock").build(trained, trained)
        try:
            check.require_stand_ins(HFPredictor(check, self.stock).read_stand_in)
        except UnsupportedError as error:
            raise NoStandInError(f"{type(check.model).__name__} has no forecast: {error}") from error
        self.check = check
        self.trained = trained
        self.texts = texts
        self.writer = StandInWriter(writer, trained)
        self.stock_profiles: dict[int, AttentionProfile] = {}
        """Where the stock model's heads look at its trained length, by the number of stand-ins."""
        self._readings: dict[Hashable, StandInScores] = {}

    def read(
        self,
        method: ExtensionMethod,
        length: int,
        count: int,
        cause: Cause = "both",
        profile: AttentionProfile | None = None,
    ) -> StandInScores:
        """Read the first `count` stand-ins for a length, with the method in force."""
        method = self.stock if method.leaves_alone(length) else method.static_form()
        readings = [self._read_one(method, length, number, cause, profile) for number in range(count)]
        found = [each for reading in readings for each in reading.found]
        return StandInScores(np.concatenate([reading.losses for reading in readings]), found)

    def _read_one(
        self, method: ExtensionMethod, length: int, number: int, cause: Cause, profile: AttentionProfile | None
    ) -> StandInScores:
        text = self.texts[number % len(self.texts)]
        cut = method.truncation()
        if cut is None:
            stand_in = self.writer.write(text, number, length, method.pattern() or CAUSAL)
        else:
            stand_in = self.writer.write_truncated(text, number, length, *cut)
            method = self.stock
        predictor = HFPredictor(self.check, method)
        places = tokens_under(predictor.patterns[:1], [stand_in.layout], self.trained, cause, reads_distances=True)
        if profile is not None:  # watched scores are rounded in another way, so such a reading serves nothing else
            return _score(predictor, stand_in, places, profile)
        # Named by what the model is shown, since under many methods two causes show the same.
        assert places.stands_for is not None
        shown = stand_in.tokens, places.index.numpy(), places.ids.numpy(), places.stands_for.numpy()
        key = built_in_kind(method), method.config.model_dump_json(), *(each.tobytes() for each in shown)
        if key not in self._readings:
            self._readings[key] = _score(predictor, stand_in, places, None)
        return self._readings[key]


@torch.no_grad()
def _score(
    predictor: HFPredictor, stand_in: StandIn, places: Tokens, profile: AttentionProfile | None
) -> StandInScores:
    scored = torch.from_numpy(np.concatenate([stand_in.targets, *stand_in.answers]))
    observers = None
    if profile is not None:
        first, *_, last = places.index[0, stand_in.targets].tolist()
        observers = profile.observers(range(first, last + 1))
    tokens = torch.from_numpy(stand_in.tokens)
    logits = predictor.read_stand_in(tokens, places, scored - 1, observers).cpu()
    targets = len(stand_in.targets)
    loss = float(cross_entropy(logits[:targets], tokens[scored[:targets]]))
    right = (logits.argmax(-1) == tokens[scored])[targets:].split([len(answer) for answer in stand_in.answers])
    return StandInScores(np.array([loss]), [bool(digits.all()) for digits in right[: len(stand_in.answers)]])


def require_room(trained: int, writer: PromptWriter) -> None:
    room = min(trained, MOST_TOKENS)
    head = len(writer.frame.head)
    if room >= _SHORTEST_TRAINING + 2 * head:
        return
    if writer.frame.is_chat and room >= _SHORTEST_TRAINING:
        raise NoStandInError(
            f"the chat template's first {head:,} tokens leave no room in a stand-in of {room:,}. Pass --no-template."
        )
    raise NoStandInError(f"a trained length of {trained:,} tokens leaves no room for a stand-in")


class PretrainedForecaster(Forecaster):
    """Forecasts one extension. A change in loss is taken against the stock model at its trained length."""

    allowance = Allowance(nats=0.05, less=0.3, more=0.5, recall=0.1)
    most_loss_change = math.log1p(0.1)

    def __init__(self, reader: StandInReader, method_for: MethodFor, passages: int = USUAL_PASSAGES) -> None:
        self.reader = reader
        self.method_for = method_for
        self.trained = reader.trained
        self.shortest = reader.writer.room
        quarter = max(passages // 4, 1)
        # A finer search than the sample can bear would only follow its noise.
        self.effort = Effort(passages, few=min(2 * quarter, passages), steps=quarter, watched=quarter)

    def read(
        self, length: int, count: int, cause: Cause = "both", profile: AttentionProfile | None = None
    ) -> StandInScores:
        return self.reader.read(self.method_for(length).for_input(length), length, count, cause, profile)

    def read_baseline(self, count: int) -> StandInScores:
        return self.reader.read(self.reader.stock, self.trained, count)

    def read_method_alone(self, length: int, count: int) -> StandInScores:
        if self.method_for(length).leaves_alone(length):
            return self.read_baseline(count)
        return self.read(length, count, "neither")

    def new_profile(self) -> AttentionProfile:
        writer = self.reader.writer
        return AttentionProfile(len(self.reader.check.scores), writer.recent - writer.targets)

    def baseline_profile(self, count: int) -> AttentionProfile:
        reader = self.reader
        if count not in reader.stock_profiles:
            profile = self.new_profile()
            reader.read(reader.stock, self.trained, count, profile=profile)
            reader.stock_profiles[count] = profile
        return reader.stock_profiles[count]

    def stock_recall(self, length: int, count: int) -> float:
        found = self.reader.read(self.reader.stock, length, count).found
        return float(np.mean(found)) if found else 0.0

    def least_recall(self, count: int) -> float:
        """A share of the stock model's at its trained length. Recall that is poor even there decides nothing."""
        if self.stock_recall(self.trained, self.effort.examples) < LEAST_SHORT_SCORE:
            return 0.0
        return KEPT * self.stock_recall(self.trained, count)
