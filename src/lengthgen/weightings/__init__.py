"""The weightings, which turn the scores of visible keys into weights."""

from typing import Any

from lengthgen.attention import Shape, Weighting
from lengthgen.config.registry import Registry
from lengthgen.config.spec import Count, Spec
from lengthgen.weightings.entmax import Entmax
from lengthgen.weightings.stick_breaking import StickBreaking


class Softmax(Weighting):
    """Weights in proportion to the exponentials of the scores."""

    two_sided = True


WEIGHTINGS: Registry[Weighting] = Registry(
    {"softmax": Softmax, "stick-breaking": StickBreaking, "entmax": Entmax}, user_base=Weighting
)


class _Heads(Spec):
    heads: Count
    head_dim: Count


def weighting(
    kind: str | dict[str, Any] | type[Weighting], *, heads: int = 1, head_dim: int = 1, **options: Any
) -> Weighting:
    """Build a weighting for `attend`. Options are those of a study file, and no built-in kind needs the sizes."""
    sizes = _Heads.read({"heads": heads, "head_dim": head_dim})
    return WEIGHTINGS.choose_with(kind, options).build(Shape(sizes.heads, sizes.head_dim, sizes.heads * sizes.head_dim))
