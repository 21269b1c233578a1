"""Checks on real examples that a model's teacher-forced outputs are those that decoding would give.

`contract.py` tests an encoding by itself, under every pattern. This tests it inside one study's own model, where a
fault would turn into a score. The docstring of each check is shown by `lengthgen check`.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from lengthgen.attention import Weighting
from lengthgen.checks import Faults, Violation, reason_for
from lengthgen.devices import rewinding
from lengthgen.errors import HiddenKeyError, OutOfRangeError, shorten
from lengthgen.model import Decoder
from lengthgen.model.block import Packing
from lengthgen.model.custom import CustomDecoder
from lengthgen.tasks import Batch, DataSource, join_tokens

NOT_FINITE = {"finite outputs": "its outputs are not finite"}
"""No check can compare such outputs. Large weights cause them in a sound model too, so a caller may let them pass."""

_CUTS = 4
_ROWS = 16
_WORK = 3 * 10**10
"""Weights × tokens for the check of every token, which covers fewer tokens in a larger model."""
_SINGLE_STEPS = 8
_EXACT = 1e-5
"""The allowed difference between two runs of the same computation, as a share of the outputs' usual size."""
_ROUNDING = 1e-2
"""The allowed difference if the computation is reordered."""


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

    def compare(self, found: Tensor, wanted: Tensor, tolerance: float, cause: str, first_row: int = 0) -> None:
        """Blame `cause` for the first output that differs. Both tensors are (rows, n, width), from `first_row` on."""
        size = self.outputs.square().mean().sqrt()
        errors = (found - wanted).abs().amax(-1).nan_to_num(torch.inf) / size.clamp(min=1e-12)
        wrong = (errors > tolerance).nonzero()
        if len(wrong):
            row, column = wrong[0].tolist()
            example = shorten(join_tokens(self.task, self.batch.tokens[first_row + row, : column + 1].cpu()))
            raise Violation(f"{cause} changed the output after {example!r} by {errors[row, column]:.2g} times its size")


def _outputs(decoder: Decoder, batch: Batch, tokens: Tensor | None = None) -> Tensor:
    """What the head reads at every token, as (batch, n, width). Padding gets zeros."""
    embedded = decoder.embed(batch.tokens if tokens is None else tokens, batch.ids)
    features = decoder.features(embedded, batch.ids, batch.real)
    return Packing(len(batch), batch.tokens.shape[1], batch.real).unpack(features)


def _check_state(trial: _Trial) -> None:
    """The same input gives the same output again."""
    trial.compare(_outputs(trial.decoder, trial.batch), trial.outputs, _EXACT, "running the same input again")


def _check_causality(trial: _Trial) -> None:
    """Later tokens change nothing, in training as in testing."""
    tokens = trial.batch.tokens
    vocabulary = trial.task.vocabulary
    count = tokens.shape[1]
    shifts = torch.randint(1, vocabulary, tokens.shape, generator=torch.Generator().manual_seed(0)).to(tokens.device)
    cuts = np.random.default_rng(0).permutation(np.arange(1, count))[:_CUTS].tolist()

    def run(changed_from: int) -> Tensor:
        later = torch.arange(count, device=tokens.device) >= changed_from
        with rewinding(tokens.device):  # so that dropout draws the same masks each time
            return _outputs(trial.decoder, trial.batch, (tokens + shifts * later) % vocabulary)

    for training in (False, True):
        trial.decoder.train(training)
        wanted = run(count)
        repeatable = wanted.equal(run(count))
        if training and not repeatable:  # a hook draws from a generator that cannot be rewound
            continue
        cause = "in training, changing only later tokens" if training else "changing only later tokens"
        for cut in sorted({*cuts, count - 1} - {0}):
            trial.compare(run(cut)[:, :cut], wanted[:, :cut], trial.causal_tolerance, cause)
    trial.decoder.eval()


def _check_cache(trial: _Trial) -> None:
    """Decoding token by token equals a full pass."""
    decoder = trial.decoder
    example = trial.batch.rows(slice(1))
    count = example.tokens.shape[1]
    prompt = max(min(int(example.scored[0].int().argmax()) + 1, count - 1), 1)
    # To save time, only the response's first and last tokens go one by one.
    first_steps = range(prompt, min(prompt + _SINGLE_STEPS, count))
    last_steps = range(max(count - _SINGLE_STEPS, prompt), count)
    caches = decoder.new_caches(count)
    steps = []
    for start, stop in pairwise(sorted({0, *first_steps, *last_steps, count})):
        ids = example.ids[:, start:stop]
        steps.append(decoder.features(decoder.embed(example.tokens[:, start:stop], ids), ids, caches=caches))
    cause = "decoding token by token, in place of one full pass,"
    trial.compare(torch.cat(steps)[None], _outputs(decoder, example), _ROUNDING, cause)


def _check_padding(trial: _Trial) -> None:
    """An example alone gives what it gives in a padded batch."""
    for row in range(len(trial.batch)):
        alone = _outputs(trial.decoder, trial.batch.rows(slice(row, row + 1)))
        in_batch = trial.outputs[row : row + 1, : alone.shape[1]]
        trial.compare(alone, in_batch, _ROUNDING, "taking an example out of its padded batch", row)


def _check_reloading(trial: _Trial) -> None:
    """A new model with the same weights gives the same output."""
    if trial.reloaded is not None:
        cause = "loading its weights into a new model, which loses any random value that is no parameter or buffer,"
        trial.compare(_outputs(trial.reloaded.eval(), trial.batch), trial.outputs, _EXACT, cause)


def _check_attention(trial: _Trial) -> None:
    """It calls `attend`, unless the method leaves attention as it is."""
    decoder = trial.decoder
    if not isinstance(decoder, CustomDecoder):
        return
    batch = trial.batch
    layers = len(decoder.chains)
    attended: set[int] = set()
    observers = [lambda *_, layer=turn % layers: attended.add(layer) for turn in range(decoder.config.passes)]
    decoder.features(decoder.embed(batch.tokens, batch.ids), batch.ids, batch.real, observers=observers)
    in_effect = [_attention_choices(decoder, layer) for layer in attended]
    for layer in range(layers):
        choices = _attention_choices(decoder, layer)
        if choices and choices not in in_effect:
            where = f" for layer {layer}" if attended else ""
            raise Violation(
                f"it never calls attend{where}, so that encoding, pattern or weighting would have no effect"
            )


def _attention_choices(decoder: CustomDecoder, layer: int) -> list[object]:
    """Everything by which a layer's attention differs from plain causal attention."""
    parts = decoder.chains[layer].parts()
    choices: list[object] = [(type(part), part.config) for part in parts if part.acts_in_attention()]
    if not decoder.patterns[layer].full:
        choices.append(decoder.patterns[layer])
    return choices


def _check_every_token(trial: _Trial) -> None:
    """No single token changes an earlier output, as one may at the end of a chunk."""
    decoder = trial.decoder
    if not isinstance(decoder, CustomDecoder):
        return
    weights = sum(weight.numel() for weight in decoder.parameters())
    most_tokens = max(math.isqrt(_WORK // weights), 2 * _SINGLE_STEPS)  # n cuts of n tokens each
    longest = 0 if trial.batch.real is None else int(trial.batch.real.sum(1).argmax())
    example = trial.batch.rows(slice(longest, longest + 1)).start(most_tokens)
    wanted = _outputs(decoder, example)
    columns = torch.arange(example.tokens.shape[1], device=example.tokens.device)
    for cuts in columns[1:].split(_ROWS):
        later = columns >= cuts[:, None]
        copies = example.map(itemgetter([0] * len(cuts)))
        found = _outputs(decoder, copies, (example.tokens + later) % trial.task.vocabulary)
        for outputs in wanted.where(later[..., None], found):
            trial.compare(outputs[None], wanted, trial.causal_tolerance, "changing only later tokens", longest)


def _check_gradients(trial: _Trial) -> None:
    """The gradients are finite."""
    decoder = trial.decoder
    if not any(isinstance(part, Weighting) for part in decoder.positions.modules()):
        return
    named = {name: weight for name, weight in decoder.named_parameters() if weight.requires_grad}
    with torch.enable_grad():
        found = torch.autograd.grad(_outputs(decoder, trial.batch).sum(), list(named.values()), materialize_grads=True)
    broken = [name for name, gradient in zip(named, found, strict=True) if not gradient.isfinite().all()]
    if broken:  # NaN spreads backwards, so the last weight is the nearest to its source
        raise Violation(
            f"the gradient of {broken[-1]} is not finite. Hidden scores are -inf, so mask them before a product"
        )


@torch.no_grad()
def disturb(decoder: Decoder) -> None:
    """Move the user's weights as training might. A weight that starts at zero would hide whatever it scales."""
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
    blank: Decoder | None = None,
    checks: Iterable[str] = tuple(MODEL_CHECKS),
) -> Faults:
    """Run the checks up to the first fault, which may be `NOT_FINITE`.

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
                return NOT_FINITE
            for check in checks:
                MODEL_CHECKS[check](trial)
        except OutOfRangeError:  # the method has no IDs for inputs as long as these
            continue
        except HiddenKeyError as error:
            return {"hidden keys": str(error)}
        except Exception as error:
            if check in ("state", "reloading", "causality") and not isinstance(error, Violation):
                raise
            return {check: reason_for(error)}
    return {}
