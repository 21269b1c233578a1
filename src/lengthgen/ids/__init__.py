"""The ID schemes, which give each token its position numbers."""

from lengthgen.config.registry import Registry
from lengthgen.ids.abacus import AbacusIds
from lengthgen.ids.coupled import CoupledIds
from lengthgen.ids.random_start import RandomStartIds
from lengthgen.ids.randomized import RandomizedIds
from lengthgen.ids.scheme import IdScheme, InputBounds, TokenLayout
from lengthgen.ids.sequential import SequentialIds

IDS: Registry[IdScheme] = Registry(
    {
        "sequential": SequentialIds,
        "random-start": RandomStartIds,
        "randomized": RandomizedIds,
        "coupled": CoupledIds,
        "abacus": AbacusIds,
    },
    user_base=IdScheme,
)

__all__ = ["IDS", "IdScheme", "InputBounds", "TokenLayout"]
