"""One Transformer block. Token-wise tensors are flat lists, (tokens, width)."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

from lengthgen.attention import Cache
from lengthgen.model.config import ModelConfig
from lengthgen.model.convolution import CausalConvolution
from lengthgen.model.noise import Noise, Share, draw_noise, times
from lengthgen.model.packing import Packing

_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], bool]] = {
    "geglu": (functional.gelu, True),
    "swiglu": (functional.silu, True),
    "gelu": (functional.gelu, False),
    "relu": (functional.relu, False),
}


def make_norm(config: ModelConfig, wanted: bool = True) -> nn.Module:
    if not wanted or config.norm == "none":
        return nn.Identity()
    if config.norm == "layer":
        return nn.LayerNorm(config.width, bias=config.bias)
    return nn.RMSNorm(config.width, eps=1e-6)


def make_linear(config: ModelConfig, inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=config.bias)
    std = config.init_gain * gain * inputs**-0.5 if config.init_std is None else config.init_std * gain
    nn.init.normal_(layer.weight, std=std)
    if config.bias:
        nn.init.zeros_(layer.bias)
    return layer


class TransformerBlock(nn.Module):
    """Applies attention and a feed-forward layer, each with its norms and its residual sum."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.head_dim is not None and config.feed_forward is not None
        width, inner = config.width, config.heads * config.head_dim
        self.config, self.heads = config, config.heads
        query_gain = config.query_gain * (1.0 if config.scale_scores else config.head_dim**-0.5)
        residual_gain = 1.0 if config.init_std is None else (2 * config.layers) ** -0.5
        self.query = make_linear(config, width, inner, query_gain)
        self.key = make_linear(config, width, inner)
        self.value = make_linear(config, width, inner)
        self.output = make_linear(config, inner, width, residual_gain)
        self.query_norm, self.key_norm = (
            nn.RMSNorm(config.head_dim, eps=1e-6) if config.qk_norm else nn.Identity() for _ in range(2)
        )
        self.activation, gated = _ACTIVATIONS[config.activation]
        self.up = make_linear(config, width, config.feed_forward)
        self.gate = make_linear(config, width, config.feed_forward) if gated else None
        self.down = make_linear(config, config.feed_forward, width, residual_gain)
        before, after = config.norm_at != "post", config.norm_at != "pre"
        self.before_attention, self.after_attention = make_norm(config, before), make_norm(config, after)
        self.before_feed, self.after_feed = make_norm(config, before), make_norm(config, after)
        self.attention_convolution, self.feed_convolution = (
            CausalConvolution(width, config.convolution, site) if config.convolution else None
            for site in ("attention", "feed")
        )

    def forward(
        self,
        x: Tensor,
        rows: Packing,
        attend: Callable[..., Tensor],
        wanted: Tensor | None,
        noise: Noise | Share | None,
        cache: Cache | None = None,
    ) -> Tensor:
        """Apply the block to the tokens of `rows`. All give keys and values, but only the `wanted` ones go on.

        `noise` is drawn here unless it is given. A `Share` places the tokens that go on in their whole batch.
        """
        h = self.before_attention(x)
        if self.attention_convolution is not None:
            h = self.attention_convolution(h, rows, cache)
        k = rows.unpack(self.key_norm(self.key(h).unflatten(1, (self.heads, -1)))).transpose(1, 2)
        v = rows.unpack(self.value(h).unflatten(1, (self.heads, -1))).transpose(1, 2)
        hidden = h
        out_rows = rows
        if wanted is not None:
            out_rows, chosen = rows.narrow(wanted)
            x, h = x.index_select(0, chosen), h.index_select(0, chosen)
        if not isinstance(noise, Noise):
            noise = draw_noise(self.config, len(x), noise, x.device) if self.training else Noise()
        q = times(self.query_norm(self.query(h).unflatten(1, (self.heads, -1))), noise.queries)
        q = out_rows.unpack(q).transpose(1, 2)
        mixed = out_rows.pack(attend(q, k, v, hidden).transpose(1, 2)).flatten(1)
        x = self.after_attention(x + times(self.output(mixed), noise.attention))

        h = self.before_feed(x)
        if self.feed_convolution is not None:
            h = self.feed_convolution(h, rows, cache)
        units = self.activation(self.up(h))
        if self.gate is not None:
            units = units * self.gate(h)
        return self.after_feed(x + times(self.down(units), noise.feed))
