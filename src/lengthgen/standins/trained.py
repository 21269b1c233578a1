"""Forecasts a model that was trained on text, from held-out windows of its training length."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lengthgen.attention import Encoding, Tokens
from lengthgen.attention.stand_ins import NoStandInError, require_stand_ins
from lengthgen.evaluation import DecoderPredictor, EvalConfig
from lengthgen.evaluation.evaluator import rows_per_batch
from lengthgen.evaluation.perplexity import PerplexityEvaluator
from lengthgen.evaluation.predictor import score_in_chunks
from lengthgen.ids.scheme import TokenLayout
from lengthgen.model import Decoder
from lengthgen.standins.forecaster import Allowance, Effort, Forecaster, StandInScores
from lengthgen.standins.heads import AttentionProfile
from lengthgen.standins.layout import Cause, Kept, Sampling, lay_out, reach_of, tokens_under
from lengthgen.streams import Stream
from lengthgen.tasks import DataSource
from lengthgen.tasks.text import Text

_SHORTEST_TRAINING = 16
_FEWEST_STRETCHES = 8
_MOST_STRETCHES = 32
_USUAL_STRETCH = 8
_MOST_TOKENS = 2**15
"""At one length. A long training length gets fewer windows, each with more targets."""
_FEWEST_WINDOWS = 8
_MOST_WINDOWS = 96
_SEARCH_STEPS = 6


def usual_lengths(trained: int) -> list[int]:
    return [factor * trained for factor in (2, 4, 8, 16)]


def require_forecastable(task: DataSource, decoder: Decoder) -> None:
    """Refuse a task, a model or an encoding on which a stand-in would not act as a long input does."""
    if not isinstance(task, Text):
        raise NoStandInError(
            "only a model of text has a forecast. Every token of a problem counts, so none can stand for others. "
            "`lengthgen eval` measures a length, and `lengthgen certify` proves all."
        )
    if type(decoder) is not Decoder:
        raise NoStandInError("a Block or a Model of your own may mix tokens outside attention, so it has no forecast")
    if task.config.train_length < _SHORTEST_TRAINING:
        raise NoStandInError(f"a stand-in needs a training length of at least {_SHORTEST_TRAINING} tokens")
    parts: Iterable[Encoding] = (part for chain in decoder.chains for part in chain.parts())
    for part in parts:
        require_stand_ins(part)


class TrainedForecaster(Forecaster):
    """The last half of a window stays together, and the half before it is spread over the long input."""

    allowance = Allowance(nats=0.02, less=0.3, more=0.65)

    def __init__(
        self, model: DecoderPredictor, task: DataSource, config: EvalConfig, examples: int | None = None
    ) -> None:
        """`config` gives the split of the text, the seed and the tolerance. `examples` counts the windows."""
        require_forecastable(task, model.decoder)
        assert isinstance(task, Text)
        self.model = model
        self.seed = config.seed
        self.trained = self.shortest = task.config.train_length
        self.most_loss_change = math.log1p(config.tolerance)
        self.targets = self.trained // 4

        wanted = examples or min(max(_MOST_TOKENS // self.trained, _FEWEST_WINDOWS), _MOST_WINDOWS)
        short = config.model_copy(
            update={"lengths": [self.trained], "targets": None, "context": None, "examples": wanted}
        )
        evaluator = PerplexityEvaluator(task, short)
        # Shuffled, so that the first few windows come from all over the text.
        windows = evaluator.diagnosis_inputs(self.trained, len(evaluator.ends)).tokens
        self.windows = torch.from_numpy(Stream.STAND_INS.generator(self.seed).permutation(windows))
        self.effort = Effort(len(windows), len(windows), _SEARCH_STEPS, watched=len(windows))

        spread = self.trained // 2
        stretches = min(max(spread // _USUAL_STRETCH, _FEWEST_STRETCHES), _MOST_STRETCHES)
        size = spread // stretches
        self.recent = self.trained - 1 - stretches * size
        self.sampling = Sampling(stretches, size, self.recent)
        self._baseline: StandInScores | None = None

    def new_profile(self) -> AttentionProfile:
        return AttentionProfile(self.model.layers, self.recent - self.targets)

    def read_baseline(self, count: int) -> StandInScores:
        if self._baseline is None:
            self._baseline = self.read(self.trained, len(self.windows))
        return StandInScores(self._baseline.losses[:count])

    @torch.inference_mode()
    def read(
        self, length: int, count: int, cause: Cause = "both", profile: AttentionProfile | None = None
    ) -> StandInScores:
        decoder = self.model.decoder
        device = decoder.head.weight.device
        kept = [Kept(0, 1), Kept(length - self.recent, self.recent)]
        sampling = self.sampling._replace(reach=reach_of(decoder.patterns, length - self.targets, length))
        scored = torch.arange(self.trained, device=device) >= self.trained - self.targets
        observers = None if profile is None else profile.observers(range(length - self.targets, length))
        losses = []
        for batch, windows in enumerate(self.windows[:count].to(device).split(rows_per_batch(self.trained))):
            rng = Stream.STAND_INS.generator(self.seed, batch)
            layouts = [lay_out(length, kept, sampling, rng) for _ in windows]
            places = tokens_under(decoder.patterns, layouts, self.trained, cause)
            places = replace(places, ids=self._ids(places, windows.cpu(), batch))
            ids = places.ids.to(device)
            x = decoder.embed(windows[:, :-1], ids)
            wanted = scored.expand(len(windows), -1)
            features = decoder.features(x, ids, None, wanted, observers=observers, stand_in=places)
            truth = windows[:, -self.targets :].flatten()
            found, _ = score_in_chunks(decoder.head, features, truth, decoder.head.out_features)
            losses.append(found.view(len(windows), -1).double().mean(1))
        return StandInScores(torch.cat(losses).numpy())

    def _ids(self, places: Tokens, windows: Tensor, batch: int) -> Tensor:
        """The IDs that the method's scheme gives to these positions, in a long input that repeats the first window."""
        length = int(places.id.max()) + 1
        everywhere = np.ones((1, length), bool)
        tokens = np.resize(windows[0, :-1].numpy(), (1, length))
        rng = Stream.TEST_IDS.generator(self.seed, batch)
        ids = self.model.scheme.number(TokenLayout(everywhere, None, None, tokens, everywhere), rng, training=False)
        return torch.from_numpy(ids[0][places.id.numpy()])
