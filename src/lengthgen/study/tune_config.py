"""The `[tune]` section."""

import hashlib
from itertools import count
from typing import Annotated, Any

from pydantic import Field

from lengthgen.config.options import check_keys
from lengthgen.config.spec import Count, Length, Lengths, Spec
from lengthgen.config.sweeps import MOST_METHODS, Grid, Point
from lengthgen.errors import InputError, under
from lengthgen.study.seeds import read_seeds, require_fresh

VARIABLE = ("task", "model", "train", "eval", "ids", "encoding", "pattern", "weighting", "per_layer")
"""The top-level keys under which a grid may vary values."""


class TuneConfig(Spec):
    """The options of tuning."""

    space: dict[str, Any] = {}
    """The values to try for each key, as in space.train.learning_rate = [1e-3, 3e-3]. A method may add keys."""
    seeds: Any = [100, 101]
    """The seeds of each trial. None of them may be among the method's own."""
    trials: Annotated[Count, Field(le=MOST_METHODS)] | None = None
    """How many points of the grid to try, drawn at random. By default all."""
    lengths: Lengths | None = None
    """The lengths of the validation examples that decide. By default eval.lengths."""
    examples: Length | None = None
    """Validation examples for each length. By default eval.examples."""

    def check(self, own_seeds: list[tuple[int, int]], swept: Point) -> None:
        """Refuse what would make the choice unfair, or the trials' scores unlike."""
        require_fresh(own_seeds, read_seeds(self.seeds))
        with under("space"):
            for key in Grid(self.space).axes:
                section, *inner = key.split(".")
                check_keys([section], VARIABLE)
                if section == "eval" and inner[:1] not in (["encoding"], ["pattern"]):
                    raise InputError(
                        "all trials get the same examples, so of [eval] only encoding and pattern vary", key
                    )
                if key in swept:
                    raise InputError("this key is swept too. Sweep it or tune it.", key)

    def points(self) -> list[Point]:
        """The values of each trial. Methods with the same space get the same ones."""
        grid = Grid(self.space)
        if (wanted := min(self.trials or grid.size, grid.size)) > MOST_METHODS:
            raise InputError(f"has {grid.size:,} points; the most is {MOST_METHODS:,}. Set tune.trials.", "space")
        numbers = set(range(wanted)) if wanted == grid.size else set()
        draws = (int.from_bytes(hashlib.sha256(str(draw).encode()).digest()) % grid.size for draw in count())
        while len(numbers) < wanted:
            numbers.add(next(draws))
        return [grid.point(number) for number in sorted(numbers)]
