"""Checks on real examples that a model's teacher-forced outputs are those that decoding would give.

`contract.py` tests an encoding by itself, under every pattern. This tests it inside one study's own model, where a
fault would turn into a score.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from lengthgen.attention import Weighting
from lengthgen.devices import rewinding
from lengthgen.errors import HiddenKeyError, InputError, OutOfRangeError, describe, shorten
from lengthgen.model import Decoder
from lengthgen.model.custom import CustomDecoder
from lengthgen.model.packing import Packing
from lengthgen.tasks import Batch, DataSource, join_tokens

_CUTS, _ROWS = 4, 16
_WORK = 3 * 10**10
"""Weights × tokens for the check of every token, which covers fewer of them in a larger model."""
_SINGLE_STEPS = 8
_EXACT, _ROUNDING = 1e-5, 1e-2
"""Allowed differences, as a share of the outputs' usual size: for the same computation, and for a reordered one."""


class FailedCheckError(InputError):
    """An error for a model that fails one of the checks. It names the check, and an example."""


@dataclass
class _Trial:
    """One model and one batch, with the outputs of a plain full pass."""

    decoder: Decoder
    task: DataSource
    batch: Batch
    outputs: Tensor
    reloaded: Decoder | None

    @property
    def causal_tolerance(self) -> float:
        """A user's model may mix tokens by a Fourier transform, whose rounding depends on all of them."""
        return 20 * _EXACT if isinstance(self.decoder, CustomDecoder) else _EXACT

    def compare(self, found: Tensor, wanted: Tensor, tolerance: float, fault: str, row: int = 0) -> None:
        """Raise `fault` at the first output that differs. Both are (rows, n, width), from the batch's `row` on."""
        size = self.outputs.square().mean().sqrt()
        errors = (found - wanted).abs().amax(-1).nan_to_num(torch.inf) / size.clamp(min=1e-12)
        if len(wrong := (errors > tolerance).nonzero()):
            first, place = wrong[0].tolist()
            example = join_tokens(self.task, self.batch.tokens[row + first, : place + 1].cpu())
            raise _Fault(f"{fault} the output after {shorten(example)!r} by {errors[first, place]:.2g} times its size")


class _Fault(Exception):
    pass


def _outputs(decoder: Decoder, batch: Batch, tokens: Tensor | None = None) -> Tensor:
    """What the head reads at every token, as (batch, n, width). Padding gets zeros."""
    features = decoder.features(
        decoder.embed(batch.tokens if tokens is None else tokens, batch.ids), batch.ids, batch.real
    )
    return Packing(len(batch), batch.tokens.shape[1], batch.real).unpack(features)


def _check_state(trial: _Trial) -> None:
    """The same input gives the same output again."""
    trial.compare(_outputs(trial.decoder, trial.batch), trial.outputs, _EXACT, "running the same input again changed")


def _check_causality(trial: _Trial) -> None:
    """Later tokens change nothing, in training as in testing."""
    decoder, tokens, vocabulary = trial.decoder, trial.batch.tokens, trial.task.vocabulary
    count = tokens.shape[1]
    shifts = torch.randint(1, vocabulary, tokens.shape, generator=torch.Generator().manual_seed(0)).to(tokens.device)
    cuts = np.random.default_rng(0).permutation(np.arange(1, count))[:_CUTS].tolist()

    def run(changed_from: int) -> Tensor:
        later = torch.arange(count, device=tokens.device) >= changed_from
        with rewinding(tokens.device):
            return _outputs(decoder, trial.batch, (tokens + shifts * later) % vocabulary)

    for training in (False, True):
        decoder.train(training)
        # In training a hook may draw from a generator that cannot be put back, and then nothing can be compared.
        if (wanted := run(count)).equal(run(count)) or not training:
            for cut in sorted({*cuts, count - 1} - {0}):
                fault = f"{'in training, ' * training}changing only later tokens changed"
                trial.compare(run(cut)[:, :cut], wanted[:, :cut], trial.causal_tolerance, fault)
    decoder.eval()


def _check_cache(trial: _Trial) -> None:
    """Decoding token by token equals a full pass."""
    decoder, row = trial.decoder, trial.batch.rows(slice(1))
    count = row.tokens.shape[1]
    prompt = max(min(int(row.scored[0].int().argmax()) + 1, count - 1), 1)
    singles = [*range(prompt, min(prompt + _SINGLE_STEPS, count)), *range(max(count - _SINGLE_STEPS, prompt), count)]
    caches, steps = decoder.new_caches(count), []
    for start, stop in pairwise(sorted({0, *singles, count})):
        ids = row.ids[:, start:stop]
        steps.append(decoder.features(decoder.embed(row.tokens[:, start:stop], ids), ids, caches=caches))
    fault = "decoding token by token, in place of one full pass, changed"
    trial.compare(torch.cat(steps)[None], _outputs(decoder, row), _ROUNDING, fault)


def _check_padding(trial: _Trial) -> None:
    """An example alone gives what it gives in a padded batch."""
    for row in range(len(trial.batch)):
        alone = _outputs(trial.decoder, trial.batch.rows(slice(row, row + 1)))
        fault = "taking an example out of its padded batch changed"
        trial.compare(alone, trial.outputs[row : row + 1, : alone.shape[1]], _ROUNDING, fault, row)


def _check_reloading(trial: _Trial) -> None:
    """A new model with the same weights gives the same output."""
    if trial.reloaded is not None:
        fault = (
            "loading its weights into a new model, which loses any random value that is no parameter or buffer, changed"
        )
        trial.compare(_outputs(trial.reloaded.eval(), trial.batch), trial.outputs, _EXACT, fault)


def _check_attention(trial: _Trial) -> None:
    """It calls `attend`, unless the method leaves attention as it is."""
    decoder, batch, used = trial.decoder, trial.batch, set()
    if not isinstance(decoder, CustomDecoder):
        return
    layers = len(decoder.chains)
    observers = [lambda *_, layer=turn % layers: used.add(layer) for turn in range(decoder.config.passes)]
    decoder.features(decoder.embed(batch.tokens, batch.ids), batch.ids, batch.real, observers=observers)

    def choices(layer: int) -> list[object]:
        parts = [(type(part), part.config) for part in decoder.chains[layer].parts() if part.acts_in_attention()]
        return [*parts, *[decoder.patterns[layer]] * (not decoder.patterns[layer].full)]

    for layer in range(layers):
        if choices(layer) and choices(layer) not in map(choices, used):
            where = f" for layer {layer}" * bool(used)
            raise _Fault(f"it never calls attend{where}, so that encoding, pattern or weighting would have no effect")


def _check_every_token(trial: _Trial) -> None:
    """No single token changes an earlier output, as one may at the end of a chunk."""
    decoder, size = trial.decoder, sum(weight.numel() for weight in trial.decoder.parameters())
    if not isinstance(decoder, CustomDecoder):
        return
    row = 0 if trial.batch.real is None else int(trial.batch.real.sum(1).argmax())
    one = trial.batch.rows(slice(row, row + 1)).start(max(math.isqrt(_WORK // size), 2 * _SINGLE_STEPS))
    places, wanted = torch.arange(one.tokens.shape[1], device=one.tokens.device), _outputs(decoder, one)
    for cuts in places[1:].split(_ROWS):
        later = places >= cuts[:, None]
        found = _outputs(decoder, one.map(lambda x: x[[0] * len(later)]), (one.tokens + later) % trial.task.vocabulary)  # noqa: B023
        for each in wanted.where(later[..., None], found):
            trial.compare(each[None], wanted, trial.causal_tolerance, "changing only later tokens changed", row)


def _check_gradients(trial: _Trial) -> None:
    """The gradients are finite."""
    decoder = trial.decoder
    if not any(isinstance(part, Weighting) for part in decoder.positions.modules()):
        return
    named = {name: weight for name, weight in decoder.named_parameters() if weight.requires_grad}
    with torch.enable_grad():
        found = torch.autograd.grad(_outputs(decoder, trial.batch).sum(), list(named.values()), materialize_grads=True)
    for name, gradient in reversed(list(zip(named, found, strict=True))):
        if not gradient.isfinite().all():
            raise _Fault(f"the gradient of {name} is not finite. Hidden scores are -inf, so mask them before a product")


@torch.no_grad()
def disturb(decoder: Decoder) -> None:
    """Move the user's weights as training might. One that starts at zero would hide whatever it scales."""
    blocks = decoder.blocks.parameters() if isinstance(decoder, CustomDecoder) else ()
    for weight in (*decoder.positions.parameters(), *blocks):
        if weight.is_floating_point():
            weight.add_(torch.randn_like(weight) * (0.1 * weight).where(weight != 0, 0.3))


MODEL_CHECKS: dict[str, Callable[[_Trial], None]] = {
    "state": _check_state,
    "reloading": _check_reloading,
    "causality": _check_causality,
    "cache": _check_cache,
    "padding": _check_padding,
    "every token": _check_every_token,
    "gradients": _check_gradients,
    "attention": _check_attention,
}


@torch.no_grad()
def check_decoder(
    decoder: Decoder,
    task: DataSource,
    batches: list[Batch],
    name: str,
    blank: Decoder | None = None,
    checks: Iterable[str] = tuple(MODEL_CHECKS),
) -> bool:
    """Raise a `FailedCheckError` about `name` at the first fault. Return False if the outputs are not finite.

    `blank` is the same model, built from other random numbers. It is given the weights, as a stored run would be.
    An exception in a plain full pass is the model's own failure and no verdict, so it is passed on as it is.
    """
    for batch in batches:
        check = "state"
        try:
            trial = _Trial(decoder.eval(), task, batch, _outputs(decoder, batch), blank)
            if blank is not None:
                blank.load_state_dict(decoder.state_dict())
            if not trial.outputs.isfinite().all():
                return False
            for check in checks:
                MODEL_CHECKS[check](trial)
        except OutOfRangeError:
            continue
        except HiddenKeyError as error:
            raise FailedCheckError(f'{name} fails the check "hidden keys": {error}') from None
        except _Fault as fault:
            raise FailedCheckError(f'{name} fails the check "{check}": {fault}') from None
        except Exception as error:
            if check in ("state", "reloading", "causality"):
                raise
            raise FailedCheckError(f'{name} fails the check "{check}": it raised {describe(error)}') from error
    return True
