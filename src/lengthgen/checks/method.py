"""Checks the user's classes in a method's own model: before training, and again on the trained weights."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from lengthgen.checks import Faults
from lengthgen.checks.ids import id_faults, id_warnings
from lengthgen.checks.model import NOT_FINITE, check_decoder, disturb
from lengthgen.checks.optimizer import optimizer_faults
from lengthgen.devices import seeded
from lengthgen.errors import InputError, OutOfRangeError, under
from lengthgen.methods.method import Method
from lengthgen.model import Decoder
from lengthgen.model.layers import AttentionChoices
from lengthgen.tasks import Batch, DataSource

_MOST_TOKENS = 384
_NUMBERED_TOKENS = 20_000
_SMALLER = {"layers": 2, "loops": 2, "feed_forward": 256}
"""The most that is built of a model for the check, unless its layers may differ."""


def users_parts(method: Method) -> str:
    """The kinds of the user's own classes in the method's model, joined into one name."""
    choices = [*method.model_choices(), *method.test_attention.choices()]
    return " with ".join(dict.fromkeys(choice.kind for choice in choices if choice.plugin is not None))


def check_ids(method: Method, task: DataSource) -> list[str]:
    """Refuse an ID scheme of the user's that fails a check, or else return warnings on it."""
    if method.ids.plugin is None:
        return []
    scheme = method.ids.build()
    bounds = task.footprint(None)
    count = min(max(_NUMBERED_TOKENS // bounds.tokens, 1), 64)
    examples = task.training_batch(np.random.default_rng(0), count)
    with under("ids"):
        faults = id_faults(scheme, examples, bounds)
        if faults:
            raise InputError(_message(method.ids.kind, faults))
        return id_warnings(scheme, examples[examples.real.sum(1).argmax(keepdims=True)])


def check_optimizer(method: Method) -> None:
    """Refuse an optimizer of the user's that fails a check."""
    faults = {} if method.optimizer.plugin is None else optimizer_faults(method.optimizer)
    if faults:
        raise InputError(_message(method.optimizer.kind, faults), "train.optimizer")


def check_untrained(method: Method, task: DataSource) -> str:
    """Check the model as it is trained and as it is tested. Return the message of the first fault, or ""."""
    sizes = {key: min(getattr(method.model, key), most) for key, most in _SMALLER.items()}
    sizes["layers"] = method.model.layers if method.body else max(sizes["layers"], len(method.attention.per_layer))
    small = replace(method, model=method.model.model_copy(update=sizes))
    unseeded = [] if method.body is None else _unseeded_weights(small, task)
    if unseeded:
        reason = f"{unseeded[0]} starts at other values for the same seed. Draw it with torch's own generator."
        return _message(users_parts(method), {"seeding": reason})
    variants = [method.test_attention]
    if method.attention != method.test_attention and any(choice.plugin for choice in method.model_choices()):
        variants.insert(0, method.attention)
    with seeded(0):
        for attention in variants:
            faults = _model_faults(small, attention, task)
            if faults:
                return _message(f'{users_parts(method)}, under the pattern "{attention.pattern.kind}",', faults)
    return ""


def _message(subject: str, faults: Faults) -> str:
    """Tell the user of the first fault of `subject`, which names their class."""
    check = next(iter(faults))
    return f'{subject} fails the check "{check}": {faults[check]}'


def _unseeded_weights(method: Method, task: DataSource) -> list[str]:
    with seeded(0):
        first = method.build(task.vocabulary).state_dict()
    with seeded(0):
        second = method.build(task.vocabulary).state_dict()
    return [name for name in second if not second[name].equal(first[name])]


def _model_faults(method: Method, attention: AttentionChoices, task: DataSource) -> Faults:
    """Check with disturbed weights, since zeros hide faults. If a hook then overflows, check with the first weights."""
    for disturbed in (True, False):
        decoder = method.build(task.vocabulary, attention)
        blank = method.build(task.vocabulary, attention)
        if disturbed:
            disturb(decoder)
        faults = check_decoder(decoder, task, _samples(method, task), blank)
        if faults != NOT_FINITE:
            return faults
    return {}


def check_trained(method: Method, task: DataSource, decoder: Decoder) -> None:
    """Check a trained model, in which a fault may have grown that the first weights hid."""
    device = decoder.head.weight.device
    with seeded(0, device):
        batches = [batch.to(device) for batch in _samples(method, task)]
        faults = check_decoder(decoder, task, batches)
    if faults and faults != NOT_FINITE:
        raise InputError(_message(f"with its trained weights, {users_parts(method)}", faults))


def _samples(method: Method, task: DataSource) -> list[Batch]:
    """A few training examples and a few of the longest test that is short enough, cut to `_MOST_TOKENS`."""
    evaluator = method.evaluator(task)
    scheme = method.ids.build()
    rng = np.random.default_rng(0)
    batches = [task.training_batch(rng, 3).batch(scheme, rng, training=False)]
    length = max((length for length in evaluator.lengths if length <= _MOST_TOKENS), default=evaluator.lengths[0])
    with suppress(OutOfRangeError):
        batches.append(evaluator.diagnosis_inputs(length, 2).batch(scheme, rng, training=False))
    return [batch.start(_MOST_TOKENS) for batch in batches]
