"""An output head that shares the token table."""

from torch import Tensor, nn
from torch.nn.functional import linear


class TiedHead(nn.Module):
    """Computes the logits h Eᵀ from the token table E, over sqrt(width) if `scaled`. It has no weights of its own."""

    def __init__(self, tokens: nn.Embedding, scaled: bool) -> None:
        super().__init__()
        self._tokens = (tokens,)  # in a tuple, so that the table is not stored a second time
        self.out_features = tokens.num_embeddings
        self.scale = tokens.embedding_dim**-0.5 if scaled else 1.0

    @property
    def weight(self) -> Tensor:
        return self._tokens[0].weight

    def forward(self, features: Tensor) -> Tensor:
        return linear(features * self.scale, self.weight)
