"""Says which models a certificate can cover: those whose output is a function of finitely many contexts.

The conditions are allow-lists. A new model option, module, encoding, pattern or ID scheme is refused until somebody
has shown that it keeps a context local, and has added it here or declared it in its class.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from numpy.random import Generator
from torch import nn

from lengthgen.attention import Encoding, Weighting
from lengthgen.attention.stencil import Offset
from lengthgen.certify.contexts import ColumnContexts, ContextWindow
from lengthgen.certify.rule_contexts import RuleContexts
from lengthgen.certify.stencil_contexts import StencilContexts
from lengthgen.config.registry import built_in_kind
from lengthgen.encodings.offset_table import OffsetTable
from lengthgen.errors import InputError
from lengthgen.ids import IdScheme
from lengthgen.ids.coupled import CoupledIds
from lengthgen.model import Decoder
from lengthgen.model.block import TransformerBlock
from lengthgen.model.head import TiedHead
from lengthgen.patterns import IdWindowPattern, StencilPattern
from lengthgen.tasks import DataSource, RuleTask, Sequences, Task

_WIDEST_WINDOW = 8
_TOKENWISE_OPTIONS = {
    *("heads", "width", "head_dim", "feed_forward", "activation", "norm", "norm_at", "scale_scores", "qk_norm"),
    *("bias", "dropout", "embedding_std", "init_gain", "query_gain", "query_noise", "orthogonal"),
    *("tie_head", "scale_head", "init_std"),
}
"""The `[model]` keys that may have any value. `layers` must be 1, and any other key must have its default."""
_KNOWN_MODULES = {
    Decoder,
    TransformerBlock,
    TiedHead,
    nn.ModuleList,
    nn.Embedding,
    nn.Linear,
    nn.RMSNorm,
    nn.LayerNorm,
    nn.Identity,
}
"""The exact classes that a model may consist of, its encodings apart. In these, only attention mixes tokens."""
_KNOWN_CHOICES = {"training", "config", "patterns", "chains"}
"""The attributes of a `Decoder` that the conditions account for."""
_LOCAL_SCHEMES = {CoupledIds}


class ContextSpace(Protocol):
    """The finitely many contexts of a model on a task. Each is hashable, and names the token that is `expected`."""

    @property
    def source(self) -> str:
        """What the task declares them by, in words."""

    @property
    def claim(self) -> str:
        """What holds if a model is right in all of them."""

    @property
    def window(self) -> dict[str, int]:
        """The pattern's sizes."""

    def witnesses(self) -> Mapping[str, Mapping[int, Any]]:
        """Short problems that hold every context between them, each at the place of one token of its response."""

    def example(self, problem: str) -> Sequences:
        """Write one of those problems with its response."""

    def checked_examples(self, rng: Generator) -> Iterator[Sequences]:
        """Draw short and long examples, to compare the task's declaration with."""

    def read(self, example: Sequences) -> Sequence[Any]:
        """The context of each prediction in a one-row example, read off its tokens and IDs."""


def check_conditions(decoder: Decoder, scheme: IdScheme, task: DataSource) -> ContextSpace:
    """Return the contexts that a certificate has to cover, or refuse the model with every reason."""
    stencil = type(decoder.patterns[0]) is StencilPattern  # a subclass may show other keys
    faults = _stencil_faults if stencil else _window_faults
    if reasons := [*faults(decoder, task), *_model_faults(decoder), *_position_faults(decoder, scheme)]:
        raise InputError(f"this model cannot be certified: {'; '.join(reasons)}")
    assert isinstance(task, Task)
    if isinstance(task, RuleTask):
        return RuleContexts(task)
    if stencil and (rule := task._stencil_rule()) is not None:
        return StencilContexts(task, rule)
    machine, window = task.columns(), decoder.patterns[0].config
    assert machine is not None
    return ColumnContexts(task, machine, ContextWindow(window.behind, window.ahead, window.sinks))


def _own_stencil(task: DataSource) -> Sequence[Offset] | None:
    declared = task if isinstance(task, RuleTask) else task._stencil_rule() if isinstance(task, Task) else None
    return None if declared is None else declared.offsets


def _window_faults(decoder: Decoder, task: DataSource) -> Iterator[str]:
    if _own_stencil(task) is not None:
        yield 'its task needs the "stencil" pattern'
        return
    if not isinstance(task, Task) or task.columns() is None:
        yield "its task, in this format, declares no state machine of columns"
    if type(pattern := decoder.patterns[0]) is not IdWindowPattern:
        yield 'its attention is not bounded by ID; use the "id-window" pattern'
    elif pattern.config.behind + pattern.config.ahead >= _WIDEST_WINDOW:
        yield f"its window spans more than {_WIDEST_WINDOW} IDs"
    if decoder.chains[0].shape.levels > 1:
        yield "its IDs have several levels"


def _stencil_faults(decoder: Decoder, task: DataSource) -> Iterator[str]:
    stencil = decoder.patterns[0].config
    if (offsets := _own_stencil(task)) is None:
        yield "its task, in this format, declares no stencil"
    elif set(map(tuple, stencil.offsets)) != set(map(tuple, offsets)) or stencil.sinks != 1:
        yield f"its stencil is not the task's own, which has one sink and the offsets {json.dumps(offsets)}"
    # To be free of length is not enough: on a level that takes any offset, the offset itself has no bound.
    for part in _encodings(decoder):
        listed = type(part) is OffsetTable and all(each in stencil.offsets for each in part.config.offsets or [None])
        if part.length_free and not (listed or built_in_kind(part) == "none"):
            yield f'its encoding ({type(part).__name__}) may tell keys at one offset apart; use a plain "offset-table"'


def _encodings(decoder: Decoder) -> list[Encoding]:
    return [part for chain in decoder.chains for part in chain.parts()] + decoder.positions.on_input


def _model_faults(decoder: Decoder) -> Iterator[str]:
    if len(decoder.blocks) > 1:
        yield f"it has {len(decoder.blocks)} layers, and only one keeps a context local"
    options = decoder.config.model_dump(exclude_defaults=True).keys() - _TOKENWISE_OPTIONS - {"layers"}
    modules = {type(module) for module in set(decoder.modules()) - set(decoder.positions.modules())}
    unknown = [
        *(f"model.{name}" for name in options),
        *(module.__name__ for module in modules - _KNOWN_MODULES),
        *(name for name in vars(decoder).keys() - _KNOWN_CHOICES if not name.startswith("_")),
    ]
    if unknown:
        yield f"it has parts that are not known to keep a context local ({', '.join(sorted(unknown))})"


def _reads_rows(part: Encoding) -> bool:
    return isinstance(part, Weighting) or part.uses("rescore_rows") or part.uses("_products")


def _position_faults(decoder: Decoder, scheme: IdScheme) -> Iterator[str]:
    parts = _encodings(decoder)
    if bound := dict.fromkeys(type(part).__name__ for part in parts if not (part.length_free or _reads_rows(part))):
        yield f'its encoding ({", ".join(bound)}) sees the position or the distance to BOS; use "offset-table"'
    if others := dict.fromkeys(type(part).__name__ for part in parts if _reads_rows(part)):
        yield f"its scores or weights depend on a whole row of keys ({', '.join(others)})"
    if type(scheme) not in _LOCAL_SCHEMES or not scheme.keeps_places():
        yield 'its IDs are not the task\'s own; use ids = "coupled" with test_start = 1'
