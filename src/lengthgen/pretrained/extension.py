"""Applies an extension method to a loaded model and undoes it, or writes the method into the model's config."""

import copy
import warnings
from contextlib import ExitStack, suppress
from functools import partial
from typing import Annotated, Any
from unittest.mock import patch

import torch
from pydantic import Field

from lengthgen.config.registry import as_table
from lengthgen.config.spec import MAX_LENGTH, Length, Spec
from lengthgen.errors import InputError, require_extra
from lengthgen.pretrained import version_4
from lengthgen.pretrained.methods import EXTENSIONS, ExtensionMethod, WindowExtension
from lengthgen.pretrained.model_info import (
    UnsupportedError,
    cache_among,
    causal_model,
    claimed_length,
    global_rope,
    own_window,
)
from lengthgen.pretrained.override import AttentionOverride
from lengthgen.pretrained.rotary import RotaryModule, rope_changes
from lengthgen.pretrained.self_check import SelfCheck
from lengthgen.pretrained.snippets import call_text

_MARK = "_lengthgen_method"
_FILLED_UNDER = "_lengthgen_filled_under"
# The families whose code is known to give every layer the config's `sliding_window`.
_ALWAYS_SLIDING = ("mistral", "mixtral", "phi3")
_SLIDING_IF_ASKED = ("qwen2", "qwen3")


class _Lengths(Spec):
    length: Length
    train_length: Annotated[Length, Field(ge=2)] | None


class Extension:
    """Keeps a method in force on a model. As a context manager it gives the model, and undoes the method on exit."""

    def __init__(self, model: Any, settings: dict[str, Any], undo: ExitStack) -> None:
        self._model = model
        self._undo = undo
        self.settings = settings
        """The method's options, with the defaults filled in."""

    def undo(self) -> None:
        self._undo.close()

    def __enter__(self) -> Any:
        return self._model

    def __exit__(self, *_: object) -> None:
        self.undo()


def extend(
    model: Any, method: str | dict[str, Any], length: int | str, *, train_length: int | None = None, **options: Any
) -> Extension:
    """Extend the context of a Hugging Face causal language model, from now until `undo()` or the end of `with`.

    Args:
        model: From `AutoModelForCausalLM`. A model that fails a self-check is refused and left unchanged.
        method: A name from `lengthgen list extensions`, or a table with `kind`.
        length: The most tokens expected, prompt and output together. The method's defaults follow from it.
        train_length: The length that the model was trained on. By default the length that its config claims.
        options: The method's options.
    """
    require_extra("transformers", "hf", "`extend`")
    inner = causal_model(model)
    if _MARK in vars(inner):
        name = vars(inner)[_MARK]
        raise InputError(f'this model is already extended by "{name}". Undo that first, or load the model without it.')
    name, chosen = choose_method(inner.config, as_table(method) | options, length, train_length)
    check = SelfCheck(inner)
    try:
        require_applicable(chosen, check)
    except UnsupportedError as error:
        raise UnsupportedError(f'"{name}" cannot be applied to {type(inner).__name__}: {error}') from error
    with ExitStack() as undo:
        _keep_on_saving(model, name, chosen, check, undo)
        if chosen.depends_on_length:
            watch = _LengthWatch(name, chosen.length)
            undo.enter_context(check.body.register_forward_pre_hook(watch, with_kwargs=True))
        _guard_caches(name, chosen, check, undo)
        apply(chosen, check, undo)
        undo.enter_context(patch.object(inner, _MARK, name, create=True))
        # Compiled code does not notice new hooks, or that they have gone.
        torch.compiler.reset()
        undo.callback(torch.compiler.reset)
        note = redundancy(chosen, inner)
        if note:
            warnings.warn(f'"{name}" changes nothing: {note}', stacklevel=2)
        return Extension(model, chosen.config.model_dump(), undo.pop_all())


def choose_method(
    config: Any, table: dict[str, Any], length: int | str, train_length: int | str | None
) -> tuple[str, ExtensionMethod]:
    """Build a method for a model with this config, and return it with its name."""
    choice = EXTENSIONS.choose(table)
    lengths = _Lengths.read({"length": length, "train_length": train_length})
    trained = lengths.train_length or claimed_length(config)
    if trained is None:
        raise InputError(f"this {type(config).__name__} gives no trained length; pass it", "train_length")
    return choice.kind, choice.build(trained, lengths.length)


def call_options(method: ExtensionMethod, config: Any) -> dict[str, Any]:
    """The keywords with which `extend` applies a method to a model with this config."""
    options = {"length": method.length} | method.config.model_dump()
    if method.trained != claimed_length(config):
        options["train_length"] = method.trained
    return options


def _keep_on_saving(model: Any, name: str, method: ExtensionMethod, check: SelfCheck, undo: ExitStack) -> None:
    """Make `save_pretrained` write the method into the config, or else warn that it does not."""
    inner = check.model

    def warn(owner: Any, reason: object) -> None:
        call = call_text(name, call_options(method, inner.config))
        warning = f'"{name}" is not saved with the model: {reason}. After loading it, call {call}.'
        save = partial(_save_with_warning, owner.save_pretrained, warning)
        undo.enter_context(patch.object(owner, "save_pretrained", save))

    if model is not inner and hasattr(type(model), "save_pretrained") and type(method) is not ExtensionMethod:
        warn(model, "an adapter has no config for it")
    try:
        changes = config_changes(method, check)
    except UnsupportedError as error:
        warn(inner, error)
    else:
        save = partial(_save_with_changes, inner, inner.save_pretrained, changes)
        undo.enter_context(patch.object(inner, "save_pretrained", save))


def _save_with_changes(model: Any, save: Any, changes: dict[str, Any], *arguments: Any, **options: Any) -> Any:
    with patch.object(model, "config", changed_config(model.config, changes)):
        return save(*arguments, **options)


def _save_with_warning(save: Any, warning: str, *arguments: Any, **options: Any) -> Any:
    warnings.warn(warning, stacklevel=2)
    return save(*arguments, **options)


def _guard_caches(name: str, method: ExtensionMethod, check: SelfCheck, undo: ExitStack) -> None:
    """Refuse a cache that was filled without this method. Its keys are rotated differently, and give garbage."""
    rescales = method.scaling() is not None and not method.leaves_alone(method.length)
    if not rescales and method.pattern() is None:
        return
    settings = call_text(name, method.static_form().config.model_dump() | {"train_length": method.trained})
    undo.enter_context(check.body.register_forward_pre_hook(partial(_require_own_cache, settings), with_kwargs=True))
    undo.enter_context(check.body.register_forward_hook(partial(_mark_cache, settings)))


def _require_own_cache(settings: str, _: Any, arguments: Any, given: dict[str, Any]) -> None:
    cache = cache_among([*arguments, *given.values()])
    if cache is not None and getattr(cache, _FILLED_UNDER, None) != settings and cache.get_seq_length():
        raise UnsupportedError("this cache was not filled under this extension and its settings. Start a new one.")


def _mark_cache(settings: str, _: Any, arguments: Any, output: Any) -> None:
    cache = cache_among(output.values() if isinstance(output, dict) else output)
    if cache is not None:
        setattr(cache, _FILLED_UNDER, settings)


class _LengthWatch:
    """Warns once of an input that is longer than the method was set for."""

    def __init__(self, name: str, length: int) -> None:
        self.name = name
        self.length = length
        self.warned = False

    def __call__(self, _: Any, arguments: Any, given: dict[str, Any]) -> None:
        if self.warned:
            return
        new = next(x for x in (*arguments, given.get("input_ids"), given.get("inputs_embeds")) if x is not None)
        tokens = new.shape[1] + sum(int(x.get_seq_length()) for x in given.values() if hasattr(x, "get_seq_length"))
        mask: Any = given.get("attention_mask")
        if tokens > self.length and getattr(mask, "ndim", 0) == 2:
            tokens = int(mask.sum(1).max())  # padding does not count
        if tokens > self.length:
            self.warned = True
            warnings.warn(
                f'this input has {tokens:,} tokens, and "{self.name}" was set for length={self.length:,}. Past that it '
                "meets distances that the model was not trained on.",
                stacklevel=1,
            )


def apply(method: ExtensionMethod, check: SelfCheck, undo: ExitStack) -> AttentionOverride | None:
    """Put a method in force until `undo` closes, and return the override if it takes over attention.

    A scaling takes nothing over, so the model keeps its own kernels and cache.
    """
    kept = method.truncation()
    if kept is not None:
        from lengthgen.pretrained.truncation import Cut, truncate  # it imports transformers

        bos = getattr(check.model.config.get_text_config(), "bos_token_id", None)
        truncate(check.truncatable_body, Cut(*kept, bos if method.config.first is None else None), undo)
    if method.scaling() is not None:
        rotary = check.rotary  # a model without RoPE is refused even where the scaling would change nothing
        if not method.leaves_alone(method.length):
            rotary.scale(method, undo)
    pattern = method.pattern()
    if pattern is None:
        return None
    override = AttentionOverride(pattern, check.rotation, method.trained, method.log_n)
    check.connect(override, undo)
    return override


def require_applicable(method: ExtensionMethod, check: SelfCheck) -> None:
    """Apply a method and undo it, to raise `UnsupportedError` if it does not apply."""
    with ExitStack() as undo:
        apply(method, check, undo)


def redundancy(method: ExtensionMethod, model: Any) -> str | None:
    """The reason why the method has nothing to do on this model, or None."""
    window = own_window(model.config.get_text_config())
    if window is None or method.pattern() is None or method.log_n or not method.leaves_alone(window):
        return None
    return f"every layer of this model already sees only the last {window:,} tokens"


def config_changes(method: ExtensionMethod, check: SelfCheck) -> dict[str, Any]:
    """The keys of the text config with which transformers gives the logits of `extend`. There may be none."""
    if method.scaling() is None and type(method) not in (ExtensionMethod, WindowExtension):
        raise UnsupportedError("transformers has no setting for it")
    if type(method) is ExtensionMethod:
        return {}
    config = check.model.config.get_text_config()
    rotary = check.rotary
    method = method.static_form()
    if method.scaling() is None:
        if rotary.parameters["rope_type"] == "dynamic" or rotary.stage(method.trained) != rotary.stage(MAX_LENGTH):
            raise UnsupportedError("this model's RoPE would go on changing with the length, which a window must stop")
        changes = _window(method.config.size, config)
    else:
        changes = {} if method.leaves_alone(method.length) else _rope(method, rotary, config)
    # These two scalings take their strength from the length, which must then stay.
    may_grow = "rope_parameters" in changes or rotary.parameters["rope_type"] not in ("dynamic", "longrope")
    if may_grow and method.length > config.max_position_embeddings:
        changes["max_position_embeddings"] = method.length
    return changes


def changed_config(config: Any, changes: dict[str, Any]) -> Any:
    """Copy a whole model's config for saving, and apply the changes to its text config."""
    config = copy.deepcopy(config)
    config.get_text_config().update(copy.deepcopy(changes))
    version_4.add_rope_keys(config.get_text_config())
    return config


def _rope(method: ExtensionMethod, rotary: RotaryModule, config: Any) -> dict[str, Any]:
    for entry in filter(None, [rotary.entry(method), rotary.longrope_entry(method)]):
        if not version_4.can_hold(config, entry):
            continue
        changes = rope_changes(config, entry)
        # A config class may refuse or rename a scaling as it is loaded. Phi-3 knows only LongRoPE.
        with suppress(Exception):
            reloaded = type(config).from_dict(changed_config(config, changes).to_dict())
            if global_rope(reloaded)["rope_type"] == entry["rope_type"]:
                return changes
    raise UnsupportedError(f"{type(config).__name__} takes no such RoPE settings")


def _window(size: int, config: Any) -> dict[str, Any]:
    own = getattr(config, "sliding_window", None) or size
    if config.model_type in _ALWAYS_SLIDING:
        return {"sliding_window": min(own, size)}
    if config.model_type in _SLIDING_IF_ASKED and own >= size:
        layers = ["sliding_attention"] * config.num_hidden_layers
        return {"use_sliding_window": True, "sliding_window": size, "max_window_layers": 0, "layer_types": layers}
    raise UnsupportedError(f"{type(config).__name__} cannot give every layer that window")
