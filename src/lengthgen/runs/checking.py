"""Checks a method's own classes in its own model: before training, and again on the trained weights."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from lengthgen.checks.model import NOT_FINITE, check_decoder, disturb
from lengthgen.checks.results import Fault, fault_message
from lengthgen.devices import seeded
from lengthgen.errors import InputError, OutOfRangeError
from lengthgen.model import Decoder
from lengthgen.runs.method import Method
from lengthgen.runs.spec import TrainingSpec
from lengthgen.store.files import digest
from lengthgen.tasks import Batch, DataSource
from lengthgen.version import __version__

_MOST_TOKENS = 384
_SMALLER = {"layers": 2, "loops": 2, "feed_forward": 256}
"""The most that is built of a model for the check, unless its layers may differ."""


def users_parts(method: Method) -> str:
    """The kinds of the user's own classes in the method's model, joined into one name."""
    choices = [*method.training.bodies(), *method.training.attention.choices(), *method.attention.choices()]
    return " with ".join(dict.fromkeys(choice.kind for choice in choices if choice.plugin is not None))


def check_key(method: Method, task: DataSource) -> str:
    """A digest of all that `check_untrained` depends on."""
    identity = {key: value for key, value in method.training.identity().items() if key != "train"}
    evaluator = method.evaluator(task)
    return digest([__version__, identity, method.settings(evaluator), method.imports, evaluator.lengths])


def check_untrained(method: Method, task: DataSource) -> str:
    """Check the model as it is trained and as it is tested. Return the message of the first fault, or ""."""
    training, model = method.training, method.training.model
    sizes = {key: min(getattr(model, key), most) for key, most in _SMALLER.items()}
    sizes["layers"] = model.layers if training.body else max(sizes["layers"], len(method.attention.per_layer))
    smaller, variants = replace(training, model=model.model_copy(update=sizes)), [method.attention]
    trains_plugins = training.body or any(choice.plugin for choice in training.attention.choices())
    if trains_plugins and training.attention != method.attention:
        variants.insert(0, training.attention)
    if training.body is not None:
        faults = _seeding_faults(smaller, task)
        if faults:
            return fault_message(users_parts(method), faults[0])
    with seeded(0):
        for attention in variants:
            name = f'{users_parts(method)}, under the pattern "{attention.pattern.kind}",'
            for disturbed in (True, False):  # the second time only if the first made a hook overflow
                decoder, blank = (smaller.build(task.vocabulary, attention) for _ in range(2))
                if disturbed:
                    disturb(decoder)
                faults = check_decoder(decoder, task, _samples(method, task), blank)
                if not faults:
                    break
                if faults != [NOT_FINITE]:
                    return fault_message(name, faults[0])
    return ""


def _seeding_faults(training: TrainingSpec, task: DataSource) -> list[Fault]:
    built = []
    for _ in range(2):
        with seeded(0):
            built.append(training.build(task.vocabulary).state_dict())
    reason = "starts at other values for the same seed. Draw it with torch's own generator."
    return [Fault("seeding", f"{name} {reason}") for name, value in built[0].items() if not value.equal(built[1][name])]


def check_trained(method: Method, task: DataSource, decoder: Decoder) -> None:
    """Check a trained model, in which a fault may have grown that the first weights hid."""
    device = decoder.head.weight.device
    with seeded(0, device):
        batches = [batch.to(device) for batch in _samples(method, task)]
        faults = check_decoder(decoder, task, batches)
    if faults and faults != [NOT_FINITE]:
        raise InputError(fault_message(f"with its trained weights, {users_parts(method)}", faults[0]))


def _samples(method: Method, task: DataSource) -> list[Batch]:
    """A few training examples and a few of the longest test that is short enough, cut to `_MOST_TOKENS`."""
    evaluator, scheme, rng = method.evaluator(task), method.training.ids.build(), np.random.default_rng(0)
    batches = [task.training_batch(rng, 3).batch(scheme, rng, training=False)]
    lengths = [length for length in evaluator.lengths if length <= _MOST_TOKENS] or evaluator.lengths[:1]
    with suppress(OutOfRangeError):
        batches.append(evaluator.diagnosis_inputs(lengths[-1], 2).batch(scheme, rng, training=False))
    return [batch.start(_MOST_TOKENS) for batch in batches]
