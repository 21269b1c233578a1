"""The encodings, which tell a model the positions of its tokens."""

from collections.abc import Sequence
from typing import Any

import torch

from lengthgen.attention import Encoding, EncodingChain, Shape, Weighting
from lengthgen.config.registry import Choice, Registry
from lengthgen.config.spec import Count, Spec
from lengthgen.devices import require_memory
from lengthgen.encodings.alibi import ALiBi
from lengthgen.encodings.cope import CoPE
from lengthgen.encodings.dape import DAPE
from lengthgen.encodings.fire import FIRE
from lengthgen.encodings.forgetting import Forgetting
from lengthgen.encodings.kerple import KerpleLog, KerplePower
from lengthgen.encodings.learned import Learned
from lengthgen.encodings.log_n import LogN
from lengthgen.encodings.none import NoPositions
from lengthgen.encodings.offset_table import OffsetTable
from lengthgen.encodings.path import PaTH
from lengthgen.encodings.pope import PoPE
from lengthgen.encodings.rope import RoPE
from lengthgen.encodings.sandwich import Sandwich, SmoothedSandwich
from lengthgen.encodings.sinusoidal import Sinusoidal
from lengthgen.encodings.ssmax import SSMax
from lengthgen.encodings.t5 import T5
from lengthgen.encodings.xpos import XPos
from lengthgen.errors import InputError

ENCODINGS: Registry[Encoding] = Registry(
    {
        "none": NoPositions,
        "learned": Learned,
        "sinusoidal": Sinusoidal,
        "rope": RoPE,
        "xpos": XPos,
        "alibi": ALiBi,
        "t5": T5,
        "kerple-log": KerpleLog,
        "kerple-power": KerplePower,
        "sandwich": Sandwich,
        "smoothed-sandwich": SmoothedSandwich,
        "fire": FIRE,
        "offset-table": OffsetTable,
        "forgetting": Forgetting,
        "log-n": LogN,
        "cope": CoPE,
        "dape": DAPE,
        "path": PaTH,
        "pope": PoPE,
        "ssmax": SSMax,
    },
    user_base=Encoding,
)


_USUAL_SIZE = 100_000
"""With no size above this, a built-in encoding is built without counting its weights first."""


class _Sizes(Spec):
    heads: Count
    head_dim: Count
    width: Count | None
    levels: Count


def encoding(
    kind: str | dict[str, Any] | type[Encoding] | Sequence[str | dict[str, Any] | type[Encoding]],
    *,
    heads: int,
    head_dim: int,
    width: int | None = None,
    levels: int = 1,
    **options: Any,
) -> Encoding:
    """Build an encoding for `attend`.

    Args:
        kind: A kind's name, `file.py:Class`, a subclass of `Encoding`, a table with `kind`, or a list of these.
        heads: Query heads.
        head_dim: Channels per head.
        width: Channels of the hidden state. By default heads × head_dim.
        levels: IDs per token.
        options: The kind's options, as in a study file.
    """
    sizes = _Sizes.read({"heads": heads, "head_dim": head_dim, "width": width, "levels": levels})
    shape = Shape(sizes.heads, sizes.head_dim, sizes.width or sizes.heads * sizes.head_dim, sizes.levels)
    is_list = isinstance(kind, list | tuple)
    if is_list and options:
        raise InputError("in a list, each encoding's options go in its own table", next(iter(options)))
    entries: Any = kind if is_list else [kind]
    choices = [ENCODINGS.choose_with(entry, options) for entry in entries]
    check_list(choices, shape.levels)
    encodings = [build_encoding(choice, shape) for choice in choices]
    return EncodingChain(encodings, shape) if is_list else encodings[0]


def build_encoding(choice: Choice[Encoding], shape: Shape) -> Encoding:
    """Build an encoding outside a study, unless its weights cannot fit in memory."""
    sizes = [value for value in (*vars(shape).values(), *choice.dump().values()) if isinstance(value, int)]
    if max(sizes) > _USUAL_SIZE and choice.cls in ENCODINGS.kinds.values():
        with torch.device("meta"):
            count = sum(weight.numel() for weight in choice.build(shape).parameters())
        require_memory(8 * count, f"its {count:,} weights", "cpu", choice.kind)
    return choice.build(shape)


def check_list(choices: Sequence[Choice[Encoding]], levels: int) -> None:
    """Refuse encodings that make no sense together, or on IDs of this many levels."""
    if not choices:
        raise InputError('the list is empty. For no positions, write "none".')
    for place, choice in enumerate(choices):
        if issubclass(choice.cls, Weighting):
            raise InputError(f'"{choice.kind}" is a weighting, so name it as that')
        if levels > 1 and not choice.cls.multi_level:
            raise InputError(f'"{choice.kind}" reads one ID per token, but these IDs have {levels} levels')
        for earlier in choices[:place]:
            if earlier.kind == choice.kind:
                raise InputError(f'"{choice.kind}" is listed twice')
            if choice.cls.role and earlier.cls.role == choice.cls.role:
                raise InputError(f'"{earlier.kind}" and "{choice.kind}" are both a {choice.cls.role}; keep one')
