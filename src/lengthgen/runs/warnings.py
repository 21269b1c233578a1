"""Warns of settings and data under which a method's scores would not mean what they seem to."""

from collections.abc import Iterator
from functools import lru_cache

from lengthgen.attention import Encoding, Pattern, Shape, Weighting
from lengthgen.config.options import leaves
from lengthgen.devices import seeded
from lengthgen.model import ModelConfig
from lengthgen.model.layers import acts_on_input
from lengthgen.runs.choices import unread_keys
from lengthgen.runs.method import Method
from lengthgen.tasks import DataSource, Task

_HOOKS = ("embed", "transform", "bias", "pair_bias", "rescore", "rescore_rows")


def method_warnings(method: Method, task: DataSource) -> list[str]:
    """All such warnings. Call this once the method's sizes have passed their limits."""
    coupled = method.training.ids.kind == "coupled"
    data = _data_warnings(task, method.evaluator(task).lengths[-1] if isinstance(task, Task) else 0, coupled)
    return [*data, *_encoding_warnings(method), *_choice_warnings(method), *_training_warnings(method)]


@lru_cache(maxsize=1)  # methods mostly share their task
def _data_warnings(task: DataSource, longest: int, coupled: bool) -> list[str]:
    return task.data_warnings(longest, coupled)


def _encoding_warnings(method: Method) -> Iterator[str]:
    model, trained = method.training.model, {choice.kind: choice for choice in method.training.attention.encodings}
    assert model.head_dim is not None
    shape = Shape(model.heads, model.head_dim, model.width, method.training.levels, layers=model.layers)
    for choice in (choice for choice in method.attention.choices() if issubclass(choice.cls, Encoding)):
        changed = (
            choice in method.attention.encodings
            and choice.kind in trained
            and choice.config != trained[choice.kind].config
        )
        if choice.plugin is None and not changed:
            continue
        with seeded(0):
            built = choice.build(shape)
        if isinstance(built, Weighting):
            yield from [f"{choice.kind} does not override weigh, so it is a softmax"] * (not built.acts_in_attention())
        elif choice.plugin is not None and not any(part.uses(hook) for part in built.parts() for hook in _HOOKS):
            yield f"{choice.kind} overrides none of the hooks {', '.join(_HOOKS)}, so it gives no positions"
        if changed:
            with seeded(0):
                before = trained[choice.kind].build(shape).state_dict()
            if names := [name for name, value in built.state_dict().items() if not value.equal(before[name])]:
                yield (
                    f"eval.encoding changes how {choice.kind}'s {', '.join(names)} starts. The trained values take "
                    "that place, so the change has no effect there"
                )


def _choice_warnings(method: Method) -> Iterator[str]:
    attention = method.attention
    for choice in attention.choices():
        hooks = ("allows", "earliest", "regions", "visible")
        if choice.plugin and issubclass(choice.cls, Pattern) and not any(map(choice.build().uses, hooks)):
            yield f"{choice.kind} overrides neither allows nor earliest, so it hides no key"
    own = {"encodings": attention.encodings, "pattern": [attention.pattern], "weighting": [attention.weighting]}
    for key, choices in own.items():
        if all(getattr(entry, key) is not None for entry in attention.entries()):
            for choice in choices:  # type: ignore[attr-defined]
                if choice.kind not in ("none", "causal", "softmax") and not (
                    key == "encodings" and acts_on_input(choice)
                ):
                    yield f'every entry of per_layer replaces "{choice.kind}", which so has no effect'


def _training_warnings(method: Method) -> Iterator[str]:
    model, train, tokens = method.training.model, method.training.train, method.training.sizes.train_tokens
    options = [leaf for choice in method.attention.choices() for leaf in leaves(choice.dump())]
    sized = [key[-1] for key, value in options if (key[-1], value) in _defaults_for(tokens)]
    if sized and method.training.task.dump().get("spaces"):
        yield f"task.spaces may make {tokens:,} tokens, which {sized[0]} follows. Most inputs are shorter: set it"
    if (body := method.training.body) is not None and (keys := unread_keys(model, body)):
        yield f"{body.kind} does not take {', '.join(keys)} from [model], where that so has no effect"
    for key in ("init_std", "init_gain"):
        if body and getattr(model, key) not in (ModelConfig.model_fields[key].default, body.dump().get(key)):
            yield f"model.{key} reaches only the output head, since {body.kind} makes its own first weights"
    if train.examples is not None:
        used = max(train.examples // train.batch_size, 1) * train.batch_size
        if abs(used - train.examples) > 0.01 * train.examples:
            yield f"train.examples is rounded to whole batches: {used:,}, not {train.examples:,}"


def _defaults_for(tokens: int) -> list[tuple[str, int]]:
    """The options of encodings and patterns that follow the tokens of the longest training input, with their values."""
    return [("train_length", tokens), ("size", tokens), ("block", tokens // 2)]
