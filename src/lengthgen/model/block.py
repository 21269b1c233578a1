"""One Transformer block, with its noise and its convolution.

Token-wise tensors are flat lists, (tokens, width), so that no layer works on padding or on tokens that nobody reads.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from lengthgen.attention import Cache
from lengthgen.devices import send
from lengthgen.model.config import ModelConfig
from lengthgen.model.norms import RMSNorm, make_norm
from lengthgen.model.products import Linear, linear

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "geglu": functional.gelu,
    "swiglu": functional.silu,
    "gelu": functional.gelu,
    "relu": functional.relu,
}
_GATED = {"geglu", "swiglu"}
_ATTENTION_COST = 2
"""The time of a multiplication in attention over short rows, copies included, over that of one in a linear layer."""
_LEAST_SAVING = 2**23
"""The multiplications that absorbing must save to repay its further calls."""


class Packing:
    """Moves the masked tokens of a (batch, n) grid to one flat list in row order, and back. No mask means all."""

    def __init__(self, batch: int, columns: int, mask: Tensor | None = None, index: Tensor | None = None) -> None:
        self.batch = batch
        self.columns = columns
        self.mask = mask
        self.index = index
        """(batch, n): each token's place in its document, if a row holds several documents."""
        self.slots = None if mask is None else mask.flatten().nonzero()[:, 0]

    def pack(self, grid: Tensor) -> Tensor:
        flat = grid.flatten(0, 1)
        return flat if self.slots is None else flat.index_select(0, self.slots)

    def unpack(self, flat: Tensor) -> Tensor:
        if self.slots is not None:
            flat = flat.new_zeros((self.batch * self.columns, *flat.shape[1:])).index_copy_(0, self.slots, flat)
        return flat.unflatten(0, (self.batch, self.columns))

    def left_aligned(self) -> "Packing":
        """The packing of the same list, with each row's tokens side by side at its start."""
        if self.mask is None:
            return self
        columns = torch.arange(self.columns, device=self.mask.device)
        return Packing(self.batch, self.columns, columns < self.mask.sum(1, keepdim=True))

    def moved_right(self, grid: Tensor) -> Tensor:
        """Rotate each row of a (b, n, ...) grid, so that the padding at its end comes to its start."""
        assert self.mask is not None
        lengths = self.mask.sum(1, keepdim=True)
        sources = (torch.arange(self.columns, device=lengths.device) + lengths) % self.columns
        rows = torch.arange(self.batch, device=lengths.device)[:, None]
        return grid.expand(self.batch, *grid.shape[1:])[rows, sources]

    def narrow(self, wanted: Tensor) -> tuple["Packing", Tensor]:
        """The packing of the wanted tokens, from the first column that has any, and their places in this list."""
        columns = columns_from_first(wanted)
        tail = wanted[:, self.columns - columns :]
        narrowed = Packing(self.batch, columns, None if tail.all() else tail)
        return narrowed, self.pack(wanted).nonzero()[:, 0]


def columns_from_first(mask: Tensor) -> int:
    """Count the columns of a (batch, n) mask from the first that has a token to the end."""
    return int(mask.any(0).cummax(0).values.sum())


class Share(NamedTuple):
    """The `places` that some tokens have in the flat list of a whole batch's `total` tokens. None means all."""

    total: int
    places: Tensor | None = None


def share_of_rows(mask: Tensor, rows: slice | Tensor, with_padding: bool = False) -> Share:
    """Find the masked tokens of some rows in the list of all masked tokens.

    With `with_padding` the other tokens of those rows get a place too, which is that of a neighbour.
    """
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0).view_as(mask)[rows]
    if not with_padding:
        places = places[mask[rows]]
    return Share(max(int(mask.sum()), 1), places.flatten())


class Noise(NamedTuple):
    """The factors by which one block applies query noise and dropout. None stands for 1."""

    queries: Tensor | None = None
    """(tokens, 1, 1)."""
    attention: Tensor | None = None
    """(tokens, width), for the output of attention."""
    feed: Tensor | None = None
    """(tokens, width), for the output of the feed-forward layer."""


def draw_noise(config: ModelConfig, share: Share, device: torch.device) -> Noise:
    """Draw one block's noise for a whole batch, and keep the share's part. So splitting a batch changes no draw."""
    queries = attention = feed = None
    if config.query_noise:
        queries = 1 - config.query_noise * torch.rand(share.total, 1, 1, device=device)
    if config.dropout:
        ones = torch.ones(share.total, config.width, device=device)
        attention = functional.dropout(ones, config.dropout)
        feed = functional.dropout(ones, config.dropout)
    noise = Noise(queries, attention, feed)
    if share.places is None:
        return noise
    places = send(share.places, device)
    return Noise(*(None if factors is None else factors.index_select(0, places) for factors in noise))


def _apply_noise(x: Tensor, factors: Tensor | None) -> Tensor:
    return x if factors is None else (x * factors).to(x.dtype)


def make_linear(config: ModelConfig, inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    layer = Linear(inputs, outputs, bias=config.bias)
    if config.init_std is None:
        nn.init.normal_(layer.weight, std=config.init_gain * gain * inputs**-0.5)
    else:
        nn.init.normal_(layer.weight, std=config.init_std * gain)
    if config.bias:
        nn.init.zeros_(layer.bias)
    return layer


class TransformerBlock(nn.Module):
    """Applies attention and a feed-forward layer, each with its norms and its residual sum."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.head_dim is not None and config.feed_forward is not None
        self.heads = config.heads
        self.head_dim = config.head_dim
        self.is_grouped = config.key_heads < config.heads
        self.activation = _ACTIVATIONS[config.activation]
        width = config.width
        inner = config.heads * config.head_dim
        shared = config.key_heads * config.head_dim
        query_gain = config.query_gain * (1.0 if config.scale_scores else config.head_dim**-0.5)
        residual_gain = 1.0 if config.init_std is None else (2 * config.layers) ** -0.5

        # The order of these modules fixes a seed's first weights, and the layout of a stored optimizer's state.
        self.query = make_linear(config, width, inner, query_gain)
        self.key = make_linear(config, width, shared)
        self.value = make_linear(config, width, shared)
        self.output = make_linear(config, inner, width, residual_gain)
        self.query_norm = RMSNorm(config.head_dim) if config.qk_norm else nn.Identity()
        self.key_norm = RMSNorm(config.head_dim) if config.qk_norm else nn.Identity()
        self.up = make_linear(config, width, config.feed_forward)
        self.gate = make_linear(config, width, config.feed_forward) if config.activation in _GATED else None
        self.down = make_linear(config, config.feed_forward, width, residual_gain)
        self.before_attention = make_norm(config, config.norm_at != "post")
        self.after_attention = make_norm(config, config.norm_at != "pre")
        self.before_feed = make_norm(config, config.norm_at != "post")
        self.after_feed = make_norm(config, config.norm_at != "pre")
        taps = config.convolution
        self.attention_convolution = CausalConvolution(width, taps, "attention") if taps else None
        self.feed_convolution = CausalConvolution(width, taps, "feed") if taps else None

    def forward(
        self,
        x: Tensor,
        rows: Packing,
        attend: Callable[..., Tensor],
        noise: Noise,
        wanted: Tensor | None = None,
        cache: Cache | None = None,
        may_absorb: bool = False,
    ) -> Tensor:
        """Apply the block to the tokens of `rows`. All give keys and values, but only `wanted` tokens get an output.

        `may_absorb` says that attention needs nothing of the keys but their products with the queries.
        """
        h = hidden = self.before_attention(x)
        if self.attention_convolution is not None:
            h = hidden = self.attention_convolution(h, rows, cache)
        asking = rows
        if wanted is not None:
            asking, places = rows.narrow(wanted)
            x = x.index_select(0, places)
            h = h.index_select(0, places)
        q = _apply_noise(self.query_norm(self._split_heads(self.query(h))), noise.queries)
        if may_absorb and self._gains_by_absorbing(rows, asking, len(hidden) - len(h)):
            mixed = self._attend_absorbed(q, hidden, rows, asking, attend)
        else:
            k = rows.unpack(self.key_norm(self._split_heads(self.key(hidden)))).transpose(1, 2)
            v = rows.unpack(self._split_heads(self.value(hidden))).transpose(1, 2)
            mixed = asking.pack(attend(asking.unpack(q).transpose(1, 2), k, v, hidden).transpose(1, 2)).flatten(1)
        x = self.after_attention(x + _apply_noise(self.output(mixed), noise.attention))

        h = self.before_feed(x)
        if self.feed_convolution is not None:
            h = self.feed_convolution(h, rows, cache)
        units = self.activation(self.up(h))
        if self.gate is not None:
            units = units * self.gate(h)
        return self.after_feed(x + _apply_noise(self.down(units), noise.feed))

    def _gains_by_absorbing(self, rows: Packing, asking: Packing, silent: int) -> bool:
        """Whether the keys and values of the `silent` tokens, which ask nothing, cost more than wider heads would."""
        if self.is_grouped or self.key.bias is not None or not isinstance(self.key_norm, nn.Identity):
            return False
        inner, width = self.key.weight.shape
        pairs = rows.batch * asking.columns * rows.columns
        return silent * inner * width > _ATTENTION_COST * pairs * (self.heads * width - inner) + _LEAST_SAVING

    def _attend_absorbed(
        self, q: Tensor, hidden: Tensor, rows: Packing, asking: Packing, attend: Callable[..., Tensor]
    ) -> Tensor:
        """Attend to the block's input itself, and apply the key and value matrices per query in place of per key.

        This is the same function, since q·(K h) = (Kᵀq)·h, and a weighted sum of V h is V times that of h.
        """
        key_matrices = self.key.weight.chunk(self.heads)
        value_matrices = self.value.weight.chunk(self.heads)
        wide = [linear(head, matrix.T) for head, matrix in zip(q.unbind(1), key_matrices, strict=True)]
        q = asking.unpack(torch.stack(wide, 1)).transpose(1, 2)
        shared = rows.unpack(hidden.to(q.dtype)).unsqueeze(1)
        sums = asking.pack(attend(q, shared, shared, hidden).transpose(1, 2))
        values = [linear(head, matrix) for head, matrix in zip(sums.unbind(1), value_matrices, strict=True)]
        return torch.cat(values, 1)

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.head_dim))


class CausalConvolution(nn.Module):
    """Adds to each channel a learned mix of its values at the last `taps` tokens. Padding is skipped.

    These are the Canon layers of Allen-Zhu, Physics of Language Models, part 4.1.
    """

    def __init__(self, width: int, taps: int, cache_key: str) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width, 1, taps).uniform_(-(taps**-0.5), taps**-0.5))
        self.cache_key = cache_key

    def forward(self, x: Tensor, rows: Packing, cache: Cache | None) -> Tensor:
        """Mix the flat list `x` of the tokens of `rows`, which follow the tokens that `cache` has seen."""
        if rows.index is not None:
            return x + self._mix_within_documents(x, rows.pack(rows.index)[:, None])
        width, _, taps = self.weight.shape
        rows = rows.left_aligned()
        if cache is not None and self.cache_key in cache.last_inputs:
            earlier = cache.last_inputs[self.cache_key]
        else:
            earlier = x.new_zeros(rows.batch, taps - 1, width)
        grid = torch.cat([earlier, rows.unpack(x)], 1)
        if cache is not None:
            lengths = rows.columns if rows.mask is None else rows.mask.sum(1, keepdim=True)
            last_places = lengths + torch.arange(taps - 1, device=x.device)
            cache.last_inputs[self.cache_key] = grid.take_along_dim(last_places.view(-1, taps - 1, 1), 1)
        # Only conv2d has a kernel for channels that come last. These views keep them last in the gradients too.
        images = grid.unsqueeze(2).permute(0, 3, 1, 2)
        mixed = functional.conv2d(images, self.weight.unsqueeze(3), groups=width)
        return x + rows.pack(mixed.permute(0, 2, 3, 1).squeeze(2))

    def _mix_within_documents(self, x: Tensor, index: Tensor) -> Tensor:
        """Mix each token with the tokens before it in the list, as far back as the start of its document."""
        terms = []
        for back, tap in enumerate(self.weight[:, 0].flip(1).unbind(1)):
            earlier = functional.pad(x, (0, 0, back, 0))[: len(x)]
            terms.append(tap * earlier.where(index >= back, 0))
        return torch.stack(terms).sum(0)
