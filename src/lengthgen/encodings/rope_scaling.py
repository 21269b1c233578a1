"""Ways to stretch RoPE past its training length. Each agrees with transformers 5 where that has it."""

import math
from typing import Annotated, Any, Self

import torch
from pydantic import Field
from torch import Tensor

from lengthgen.attention.precision import constant, to_float64
from lengthgen.config.registry import Registry
from lengthgen.config.spec import Count, Positive, Spec, StudySizes
from lengthgen.errors import InputError

Factor = Annotated[float, Field(ge=1)]


class RopeScaling:
    """Changes RoPE's frequencies, and may multiply the turned channels."""

    class Config(Spec):
        factor: Factor | None = None
        """How many times longer the input may be. By default length / train_length, at least 1."""
        train_length: Annotated[Count, Field(ge=2)] | None = None
        """Tokens the model was trained on. A study fills it in."""
        length: Count | None = None
        """The length to scale for, where that matters. By default each input's own length."""

        def fill(self, sizes: StudySizes) -> Self:
            return self.defaults(train_length=max(sizes.train_tokens, 2))

    reads_train_length = True

    def __init__(self, config: Any, channels: int, base: float) -> None:
        self.config = config
        self.channels = channels
        self.base = base
        if config.train_length is None and (self.reads_train_length or config.factor is None):
            raise InputError("this key is required: the tokens the model was trained on", "train_length")

    def apply(self, rates: Tensor, length: Tensor | None) -> tuple[Tensor, Tensor | float]:
        """Return new frequencies and a gain, which broadcast to (b, 1, pairs). `length` is (b,)."""
        raise NotImplementedError

    def _length(self, rates: Tensor, length: Tensor | None) -> Tensor:
        if self.config.length is not None:
            return constant(self.config.length, rates)
        if length is None:
            raise InputError(
                "this RoPE scaling depends on the input's length, which a cache must know from the start: "
                "use Cache(length=...), or give the scaling a length"
            )
        return to_float64(length)[:, None, None]

    def _factor(self, rates: Tensor, length: Tensor | None) -> Tensor:
        if self.config.factor is not None:
            return constant(self.config.factor, rates)
        return (self._length(rates, length) / self.config.train_length).clamp(min=1)

    def _rebase(self, rates: Tensor, stretch: Tensor) -> Tensor:
        """Raise the base so that the slowest pair is slowed by `stretch` and the fastest not at all."""
        return rates / stretch ** torch.linspace(0, 1, len(rates), dtype=rates.dtype, device=rates.device)


class LinearScaling(RopeScaling):
    """Position interpolation: every frequency is divided by the factor."""

    reads_train_length = False

    def apply(self, rates: Tensor, length: Tensor | None) -> tuple[Tensor, Tensor | float]:
        return rates / self._factor(rates, length), 1.0


class NtkScaling(RopeScaling):
    """Static NTK-aware scaling: the base is multiplied by factor^(d/(d - 2))."""

    reads_train_length = False

    def apply(self, rates: Tensor, length: Tensor | None) -> tuple[Tensor, Tensor | float]:
        return self._rebase(rates, self._factor(rates, length)), 1.0


class DynamicScaling(RopeScaling):
    """NTK-aware scaling by the length, which leaves inputs up to the training length unchanged."""

    class Config(RopeScaling.Config):
        factor: Factor = 1.0
        """How fast the scaling grows past the training length."""

    def apply(self, rates: Tensor, length: Tensor | None) -> tuple[Tensor, Tensor | float]:
        excess = (self._length(rates, length) / self.config.train_length - 1).clamp(min=0)
        return self._rebase(rates, 1 + self.config.factor * excess), 1.0


class YarnScaling(RopeScaling):
    """YaRN: slow pairs are interpolated, fast ones kept, and the scores sharpened."""

    class Config(RopeScaling.Config):
        beta_fast: Positive = 32.0
        """Pairs that turn more often than this in the training length are kept."""
        beta_slow: Positive = 1.0
        """Pairs that turn less often than this are interpolated in full."""

    def apply(self, rates: Tensor, length: Tensor | None) -> tuple[Tensor, Tensor | float]:
        factor = self._factor(rates, length)
        low = max(math.floor(self._pair_turning(self.config.beta_fast)), 0)
        high = min(math.ceil(self._pair_turning(self.config.beta_slow)), self.channels - 1)
        pair = torch.arange(len(rates), dtype=rates.dtype, device=rates.device)
        share = ((pair - low) / (high - low or 1e-3)).clamp(0, 1)
        return rates * (1 - share + share / factor), 1 + 0.1 * factor.log()

    def _pair_turning(self, turns: float) -> float:
        """The fractional number of the pair that makes this many turns in the training length."""
        return self.channels / 2 * math.log(self.config.train_length / (math.tau * turns), self.base)


class Llama3Scaling(RopeScaling):
    """Llama 3's scaling: a blend by how often each pair turns in the training length."""

    class Config(RopeScaling.Config):
        low: Positive = 1.0
        """Pairs with fewer turns are interpolated in full."""
        high: Positive = 4.0
        """Pairs with more turns are kept."""

    def __init__(self, config: Config, channels: int, base: float) -> None:
        super().__init__(config, channels, base)
        if config.high <= config.low:
            raise InputError(f"must be above low, which is {config.low}", "high")

    def apply(self, rates: Tensor, length: Tensor | None) -> tuple[Tensor, Tensor | float]:
        turns = self.config.train_length * rates / math.tau
        kept = ((turns - self.config.low) / (self.config.high - self.config.low)).clamp(0, 1)
        return rates * (kept + (1 - kept) / self._factor(rates, length)), 1.0


class LongRopeScaling(RopeScaling):
    """LongRoPE: a divisor for each pair, from one list within the training length and another past it."""

    class Config(RopeScaling.Config):
        long: list[Positive]
        """A divisor for each pair, past the training length."""
        short: list[Positive] | None = None
        """A divisor for each pair, within the training length. By default all 1."""

    def __init__(self, config: Config, channels: int, base: float) -> None:
        super().__init__(config.defaults(short=[1.0] * (channels // 2)), channels, base)
        for name in ("long", "short"):
            count = len(getattr(self.config, name))
            if count != channels // 2:
                raise InputError(f"needs one number for each of {channels // 2} pairs, not {count}", name)

    def apply(self, rates: Tensor, length: Tensor | None) -> tuple[Tensor, Tensor | float]:
        past = self._length(rates, length) > self.config.train_length
        divisors = constant(self.config.long, rates).where(past, constant(self.config.short, rates))
        gain = (1 + self._factor(rates, length).log() / math.log(self.config.train_length)).sqrt()
        return rates / divisors, gain


SCALINGS: Registry[RopeScaling] = Registry(
    {
        "linear": LinearScaling,
        "ntk": NtkScaling,
        "dynamic": DynamicScaling,
        "yarn": YarnScaling,
        "llama3": Llama3Scaling,
        "longrope": LongRopeScaling,
    }
)
