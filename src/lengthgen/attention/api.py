"""`attend`: checks its arguments, works out the tokens' positions and keeps the cache."""

from contextlib import nullcontext

import torch
from torch import Tensor

from lengthgen.attention.cache import Cache
from lengthgen.attention.encoding import Encoding
from lengthgen.attention.loop import Loop, Tiling
from lengthgen.attention.pattern import CausalPattern, Pattern
from lengthgen.attention.scoring import Observer, Scorer
from lengthgen.attention.tile import Tile, Tokens
from lengthgen.errors import InputError

_CAUSAL = CausalPattern(Pattern.Config())


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    encoding: Encoding | None = None,
    pattern: Pattern | None = None,
    ids: Tensor | None = None,
    *,
    scale: float | None = None,
    padding: Tensor | None = None,
    cache: Cache | None = None,
    hidden: Tensor | None = None,
) -> Tensor:
    """Causal attention on unrotated (batch, heads, tokens, head_dim) tensors.

    Args:
        q: With fewer queries than keys, they are the last tokens.
        k: May have fewer heads than `q`, each shared by a group of them.
        v: As `k`.
        encoding: From `lengthgen.encoding`. None gives no positions.
        pattern: From `lengthgen.pattern`. None is causal.
        ids: Integers (batch, key tokens), or (batch, key tokens, levels). By default 0, 1, 2 … over real tokens.
        scale: Multiplies q·k before any bias. By default 1/sqrt(head_dim).
        padding: (batch, key tokens), true on real tokens. The output is zero on padding.
        cache: Holds earlier tokens. All other arguments then cover the new tokens alone.
        hidden: The layer's input (batch, key tokens, width), for encodings that read it.
    """
    return attend_tiled(q, k, v, encoding, pattern, ids, scale, padding, cache, hidden)


def attend_tiled(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    encoding: Encoding | None,
    pattern: Pattern | None,
    ids: Tensor | None,
    scale: float | None,
    padding: Tensor | None,
    cache: Cache | None,
    hidden: Tensor | None,
    tiling: Tiling | None = None,
    blank: bool = True,
    observer: Observer | None = None,
    dropped: Tensor | None = None,
) -> Tensor:
    """`attend` with a chosen tiling, which must not change the result.

    `blank=False` is for callers whose padding is zero already, and who never read its output.
    `observer` is shown every tile's final scores.
    `dropped` is (b, 1): the real tokens before the first key, where a caller's own cache has let some go.
    """
    _check_kinds(encoding, pattern, cache)
    parts = [] if encoding is None else encoding.parts()
    pattern = pattern or _CAUSAL
    device = q.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if autocast and q.dtype != torch.float64:
        q, k, v = (x.to(torch.get_autocast_dtype(device)) for x in (q, k, v))
    _check_tensors(q, k, v, encoding)
    if q.shape[0] == 0 or k.shape[2] == 0:
        return q.new_zeros((*q.shape[:3], v.shape[3]))
    if cache is not None:
        layout = (*k.shape[:2], k.shape[3], k.dtype)
        rule = (type(pattern), pattern.config)
        cache.require(layout=layout, pattern=rule, given_ids=ids is not None, encodings=len(parts))

    # Autocast would round positions and biases to 16 bits.
    with torch.autocast(device, enabled=False) if autocast else nullcontext():
        last = None if cache is None else cache.last
        keys = _locate(k, ids, padding, last, dropped)
        keys.notes = _take_notes(parts, k, hidden, keys.real, last)
        queries = keys if q.shape[2] == k.shape[2] else keys[k.shape[2] - q.shape[2] :]
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if blank:  # masking alone would let a NaN in the padding through
            q, k, v = _blank(q, queries), _blank(k, keys), _blank(v, keys)
        if cache is None:
            length: Tensor | None = keys.index[:, -1] + 1
        else:
            k, v, keys = cache.extend(k, v, keys)
            length = None if cache.length is None else keys.index.new_full((1,), cache.length)
        whole = Tile(queries, keys, pattern.sinks, length)
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        loop = Loop(q, k, v, Scorer(parts, pattern, scale, observer), whole, tiling or Tiling.suited_to(q))
        out = loop.run(None if cache is None else cache.memory)
        if cache is not None:
            cache.evict(pattern, keys)
        return (_blank(out, queries) if blank else out).transpose(1, 2)


def _blank(x: Tensor, tokens: Tokens) -> Tensor:
    if tokens.real is None:
        return x
    # By index: `where` is several times slower on a CPU.
    rows = (~tokens.real).expand(len(x), -1).flatten().nonzero()[:, 0]
    return x.flatten(0, 1).index_fill(0, rows, 0).view_as(x)


def _locate(
    k: Tensor, ids: Tensor | None, padding: Tensor | None, last: Tokens | None, dropped: Tensor | None
) -> Tokens:
    real = None if padding is None else _per_token("padding", padding, k, (2,)).bool()
    if real is not None and real.all():
        real = None
    slots = torch.arange(k.shape[2], device=k.device)[None]
    index = slots if real is None else real.cumsum(1) - 1
    if last is not None:
        index = index + (last.index + 1)
    elif dropped is not None:
        index = index + dropped
    if ids is None:
        return Tokens(index, index.clamp(min=0)[..., None], real)
    ids = _per_token("ids", ids, k, (2, 3)).long()
    ids = ids if ids.ndim == 3 else ids[..., None]
    if real is not None:
        # Padding borrows a real neighbour's ID, so whatever it was given cannot overflow a hook.
        source = slots.where(real, real.int().argmax(1, keepdim=True)).cummax(1).values
        ids = ids.take_along_dim(source[..., None], 1)
        if last is not None:
            ids = ids.where(real.any(1)[:, None, None], last.ids)
    return Tokens(index, ids, real)


def _per_token(name: str, values: Tensor, k: Tensor, ranks: tuple[int, ...]) -> Tensor:
    if not isinstance(values, Tensor) or values.is_floating_point():
        found = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise InputError(f"{name} must be a tensor of integers or booleans, not {found}")
    if values.ndim == 1:
        values = values[None]
    if values.ndim not in ranks or values.shape[0] not in (1, len(k)) or values.shape[1] != k.shape[2]:
        raise InputError(
            f"{name} must be (batch, key tokens) = ({len(k)}, {k.shape[2]}), not {tuple(values.shape)}. "
            "With a cache it covers the new tokens alone."
        )
    return values.to(k.device)


def _take_notes(
    parts: list[Encoding], k: Tensor, hidden: Tensor | None, real: Tensor | None, last: Tokens | None
) -> dict[Encoding, Tensor]:
    notes = {}
    for part in parts:
        if not part.uses("note"):
            continue
        wanted = (len(k), k.shape[2], part.shape.width)
        if hidden is None or hidden.shape != wanted:
            raise InputError(f"{type(part).__name__} reads the layer's input: pass hidden, of shape {wanted}")
        if last is not None and part not in last.notes:
            raise InputError("this cache was filled under another encoding. Use a new Cache for each layer.")
        clean = hidden if real is None else hidden.where(real[..., None], 0)
        notes[part] = part.note(clean, real, None if last is None else last.notes[part])
    return notes


def _check_kinds(encoding: object, pattern: object, cache: object) -> None:
    for name, value, kind, maker in (
        ("encoding", encoding, Encoding, "encoding"),
        ("pattern", pattern, Pattern, "pattern"),
        ("cache", cache, Cache, "Cache"),
    ):
        if value is not None and not isinstance(value, kind):
            raise InputError(f"{name} must come from lengthgen.{maker}(...), not be a {type(value).__name__}")


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, encoding: Encoding | None) -> None:
    if not q.ndim == k.ndim == v.ndim == 4:
        fault = "q, k and v must be (batch, heads, tokens, head_dim)"
    elif k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        fault = "k and v must agree in batch, heads and tokens, and q and k in batch and head_dim"
    elif k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        fault = "the query heads must be a multiple of the key heads"
    elif q.shape[2] > k.shape[2]:
        fault = "there are more queries than keys"
    elif not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        fault = f"q, k and v must share one floating-point dtype, not {q.dtype}, {k.dtype} and {v.dtype}"
    elif encoding is not None and (encoding.shape.heads, encoding.shape.head_dim) != (q.shape[1], q.shape[3]):
        fault = f"the encoding was built for {encoding.shape.heads} heads of {encoding.shape.head_dim}"
    else:
        return
    raise InputError(f"{fault}; got q {tuple(q.shape)}, k {tuple(k.shape)}, v {tuple(v.shape)}")
