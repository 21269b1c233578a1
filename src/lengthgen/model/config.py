"""The `[model]` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from lengthgen.config.spec import Count, Positive, Spec
from lengthgen.errors import InputError

BLOCK_KEYS = {
    *("kv_heads", "feed_forward", "activation", "norm_at", "qk_norm"),
    *("convolution", "dropout", "query_noise", "query_gain"),
}
"""The keys that only the built-in block reads."""
_MOST_PASSES = 1024


def _read_taps(value: Any) -> Any:
    if isinstance(value, bool):
        return 4 if value else 0
    return value


class ModelConfig(Spec):
    """The options of the Transformer."""

    layers: Annotated[int, Field(ge=1, le=256)] = 2
    """Transformer blocks."""
    heads: Annotated[int, Field(ge=1, le=1024)] = 4
    """Attention heads."""
    kv_heads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Heads of keys and values, each shared by a group of query heads. By default every head has its own."""
    width: Count = 128
    """Channels of the residual stream."""
    head_dim: Count | None = None
    """Channels per head. By default width / heads."""
    feed_forward: Count | None = None
    """Hidden units of the feed-forward layer. By default 4 × width."""
    activation: Literal["geglu", "swiglu", "gelu", "relu"] = "geglu"
    """The feed-forward layer's nonlinearity."""
    norm: Literal["rms", "layer", "none"] = "rms"
    """The kind of normalization."""
    norm_at: Literal["pre", "post", "both"] = "pre"
    """Where the norms are: before each sublayer, after each residual sum, or both."""
    scale_scores: bool = True
    """Divide q·k by sqrt(head_dim). If false, the query weights start that much smaller instead."""
    qk_norm: bool = False
    """Normalize each head's queries and keys."""
    bias: bool = False
    """Give the linear layers biases."""
    convolution: Annotated[int, Field(ge=0, le=64), BeforeValidator(_read_taps)] = 0
    """Tokens that a causal convolution mixes before each sublayer, as in Canon layers. true means 4, and 0 none."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The dropout rate on the output of each sublayer."""
    query_noise: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """In training, shrink each query by a random share of up to this value, so that attention learns wider margins."""
    tie_head: bool = False
    """Use the token table as the output head, on h / sqrt(width) as in T5. This suits an embedding_std of 1."""
    scale_head: bool = True
    """Divide a tied head's input by sqrt(width). False is as in GPT-2, and suits an embedding_std of 0.02."""
    embedding_std: Positive | None = None
    """The token table's initial standard deviation. By default 0.02 to 0.3, by the layers and the positions."""
    init_gain: Positive = 1.0
    """Other matrices start at a standard deviation of init_gain / sqrt(fan-in)."""
    init_std: Positive | None = None
    """A fixed value in place of init_gain, as in GPT-2. Residual projections divide it by sqrt(2 × layers)."""
    query_gain: Positive = 1.0
    """A further factor on the initial query matrices. With a small factor, attention starts nearly uniform."""
    orthogonal: bool = False
    """Start the rows of the token table and of a learned table orthogonal, and each head's key matrix too."""
    loops: Annotated[int, Field(ge=1, le=256)] = 1
    """How many times all blocks run, with the same weights. Each later loop is given the embedded input again."""
    block: Any = None
    """A block of your own in every layer, as "file.py:Class" or a table with `kind`."""
    kind: str | None = None
    """A whole model of your own, as "file.py:Class". Its options are further keys of this section."""

    @property
    def passes(self) -> int:
        """How many blocks a token goes through."""
        return self.layers * self.loops

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def token_std(self) -> float:
        """`embedding_std`, or else its default for this model."""
        if self.embedding_std is not None:
            return self.embedding_std
        starts_as_gpt2 = self.init_std is not None or not self.scale_head
        # A later layer reads a token through what the earlier layers have added, which drowns a small embedding.
        return 0.02 if self.layers == 1 or starts_as_gpt2 else 0.3

    @property
    def is_noisy(self) -> bool:
        """Whether a pass draws random numbers in training."""
        return self.dropout > 0 or self.query_noise > 0

    @property
    def convolution_reach(self) -> int:
        """How many earlier tokens one convolution sees."""
        return max(self.convolution - 1, 0)

    def narrows_at(self, turn: int) -> bool:
        """Whether this pass may leave out the tokens whose output nobody reads. A convolution needs them all."""
        return turn == self.passes - 1 and not self.convolution

    def settled(self) -> Self:
        """A copy with the sizes that were left open filled in."""
        if self.head_dim is None and self.width % self.heads:
            raise InputError(f"{self.width} is not a multiple of {self.heads} heads; or set head_dim", "width")
        if self.heads % self.key_heads:
            raise InputError(f"{self.heads} heads cannot form {self.kv_heads} equal groups", "kv_heads")
        if self.convolution == 1:
            raise InputError("one token has nothing to be mixed with; write true for the usual 4", "convolution")
        if not self.scale_head and not self.tie_head:
            raise InputError("only a tied head is scaled; set tie_head = true, or leave this out", "scale_head")
        if self.init_std is not None and self.init_gain != 1:
            raise InputError("this takes the place of init_gain, so set only one of them", "init_std")
        if self.passes > _MOST_PASSES:
            raise InputError(f"layers × loops is {self.passes:,}; the most is {_MOST_PASSES:,}", "loops")
        return self.defaults(head_dim=self.width // self.heads, feed_forward=4 * self.width)
