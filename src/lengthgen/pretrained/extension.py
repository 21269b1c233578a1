"""Applies an extension method to a loaded model, and undoes it."""

import warnings
from contextlib import ExitStack
from typing import Annotated, Any

from pydantic import Field

from lengthgen.attention import Encoding, EncodingChain, Shape
from lengthgen.encodings.log_n import LogN
from lengthgen.errors import InputError, require_extra
from lengthgen.pretrained.bridge import AttentionOverride, connect
from lengthgen.pretrained.methods import EXTENSIONS, ExtensionMethod
from lengthgen.pretrained.model_info import UnsupportedError, check_causal, claimed_length, own_window
from lengthgen.pretrained.self_check import SelfCheck
from lengthgen.registry import as_table
from lengthgen.spec import Length, Spec

_MARK = "_lengthgen_method"


class _Lengths(Spec):
    length: Length
    train_length: Annotated[Length, Field(ge=2)] | None


class Extension:
    """Keeps a method in force on a model. As a context manager it gives the model, and undoes the method on exit."""

    def __init__(self, model: Any, settings: dict[str, Any], undo: ExitStack) -> None:
        self._model, self._undo = model, undo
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
        model: From `AutoModelForCausalLM`. One that fails a self-check is refused and left unchanged.
        method: A name from `lengthgen list extensions`, or a table with `kind`.
        length: The most tokens expected, prompt and output together. The method's defaults follow from it.
        train_length: The tokens that the model was trained on. By default what its config claims.
        options: The method's options.
    """
    require_extra("transformers", "hf", "`extend`")
    check_causal(model)
    choice = EXTENSIONS.choose(as_table(method) | options)
    lengths = _Lengths.read({"length": length, "train_length": train_length})
    if _MARK in vars(model):
        raise InputError(f'this model is already extended by "{vars(model)[_MARK]}". Undo that first.')
    if (trained := lengths.train_length or claimed_length(model.config)) is None:
        raise InputError(f"the config of {type(model).__name__} gives no trained length; pass it", "train_length")
    chosen = choice.build(trained, lengths.length)
    with ExitStack() as undo:
        try:
            apply(chosen, SelfCheck(model), undo)
        except UnsupportedError as error:
            raise UnsupportedError(f'"{choice.kind}" cannot be applied to {type(model).__name__}: {error}') from error
        vars(model)[_MARK] = choice.kind
        undo.callback(vars(model).pop, _MARK)
        if note := redundancy(chosen, model):
            warnings.warn(f'"{choice.kind}" changes nothing: {note}', stacklevel=2)
        return Extension(model, chosen.config.model_dump(), undo.pop_all())


def apply(method: ExtensionMethod, check: SelfCheck, undo: ExitStack) -> AttentionOverride | None:
    """Put a method in force until `undo` closes, and return the override if it takes over attention.

    A scaling takes nothing over, so the model keeps its own kernels and cache.
    """
    if (kept := method.kept()) is not None:
        from lengthgen.pretrained.truncation import truncate  # it imports transformers

        _ = check.truncation
        truncate(check.model, *kept, undo)
    if method.scaling() is not None:
        check.rotary.scale(method, undo)
    if (pattern := method.pattern()) is None:
        return None
    rotary, pairing = check.rotary, check.pairing

    def make_encoding(shape: Shape) -> Encoding:
        parts: list[Encoding] = [rotary.rotation(method.trained, pairing, shape)]
        if method.log_n:
            parts.append(LogN(LogN.Config(train_length=method.trained), shape))
        return EncodingChain(parts, shape)

    override = AttentionOverride(pattern, make_encoding)
    connect(check.model, override, undo)
    rotary.switch_off(undo)
    return override


def try_out(method: ExtensionMethod, check: SelfCheck) -> None:
    """Apply a method and undo it, to raise `UnsupportedError` if it does not apply."""
    with ExitStack() as undo:
        apply(method, check, undo)


def redundancy(method: ExtensionMethod, model: Any) -> str | None:
    """Why the method has nothing to do on this model, if so."""
    window = own_window(model.config)
    if window is None or method.pattern() is None or method.log_n or not method.leaves_alone(window):
        return None
    return f"every layer of this model already sees only the last {window:,} tokens"
