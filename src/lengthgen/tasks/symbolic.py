"""Tasks with one right response to each prompt, written one token a symbol."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.random import Generator
from pydantic import model_validator

from lengthgen.config.spec import MAX_LENGTH, Length, Spec
from lengthgen.errors import InputError, shorten
from lengthgen.ids import InputBounds
from lengthgen.ids.abacus import count_runs
from lengthgen.tasks.base import DataSource, Sequences, Size
from lengthgen.tasks.structure import Columns, StencilRule

BOUNDARY = "$"
"""Token 0: both BOS and EOS."""
_SAMPLED_TOKENS = 20_000
"""About how many tokens are drawn to measure or to check a task."""


@dataclass(frozen=True)
class Example:
    """One problem, without BOS and EOS. Its parts are text, or lists of symbols where those are words."""

    prompt: Sequence[str]
    response: Sequence[str]
    ids: Sequence[int] | Sequence[Sequence[int]] | None = None
    """Coupled IDs from 1, one for each symbol of prompt + response; tuples for several levels."""
    scored: Sequence[bool] | None = None
    """One flag for each symbol of the response. The model is then given the other symbols and EOS."""


class Task(DataSource):
    """A task scored by exact match. A subclass sets `symbols` and writes `example`; the rest is optional."""

    class Config(Spec):
        train_length: Length = 10
        """The longest training example, in the task's unit."""
        min_length: Length = 1
        """The shortest."""
        one_length: bool = False
        """Give all examples of a training batch one length. It saves padding, but changes the gradients."""

        @model_validator(mode="after")
        def _check_lengths(self) -> Self:
            if self.min_length > self.train_length:
                raise InputError(f"{self.min_length} is above train_length, {self.train_length}", "min_length")
            return self

    symbols: Sequence[str] = ""
    """Every character of prompts and responses, or a list of words that are one token each."""
    shifted_tests: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """The default of `eval.shifts`: further tests by name, each with the options that it changes."""
    presentation_keys = frozenset({"train_length", "min_length", "one_length"})
    _tokens_per_cell: ClassVar[int] = 1

    def example(self, rng: Generator, length: int) -> Example:
        """Draw a random example of this length, from `rng` alone."""
        raise InputError(f"{type(self).__name__} must define example(self, rng, length)")

    def hard_example(self, rng: Generator, length: int) -> Example | None:
        """Draw an example of a kind that random ones seldom are. These are scored apart, as `exact_match_hard`."""
        return None

    def parse(self, problem: str) -> Example:
        """Build the example for a problem as a person types it, for `solve` and `certify`."""
        raise InputError(f"to solve typed problems, {type(self).__name__} must define parse(self, problem)")

    def answer(self, response: str) -> str:
        """Write a response as a person would."""
        return response

    def columns(self) -> Columns | None:
        """The task's state machine, if it can be certified."""
        return None

    def _stencil_rule(self) -> StencilRule | None:
        """The task's stencil and its contexts, if a model with that stencil can be certified."""
        return None

    # Built-in tasks override training_batch, test_batch and pose with vectorized code.

    def training_batch(self, rng: Generator, count: int) -> Sequences:
        return self._encode([self.example(rng, int(length)) for length in self.draw_lengths(rng, count)])

    def test_batch(self, rng: Generator, count: int, size: Size, hard: bool) -> Sequences | None:
        """Draw test examples of one size, or return None if hard ones are asked for and the task has none."""
        draw = self.hard_example if hard else self.example
        examples = [draw(rng, size.length) for _ in range(count)]
        return None if hard and examples[0] is None else self._encode(examples)

    def mixed_batch(self, rng: Generator, count: int, hard_share: float) -> Sequences:
        hard_count = int(count * hard_share + rng.random())  # rounded at random, so that the mean is exact
        groups = [self.training_batch(rng, count - hard_count)] if hard_count < count else []
        if not hard_count:
            return groups[0]
        drawn = self.test_batch(rng, hard_count, Size(int(self.draw_lengths(rng, 1)[0])), hard=True)
        if drawn is None:
            return super().mixed_batch(rng, count, hard_share)
        return Sequences.stack([*groups, drawn])

    def up_to(self, length: int) -> Self:
        shorter = type(self)(self._config_up_to(length))
        if shorter.names != self.names:
            raise InputError(f"{type(self).__name__} has other symbols when its train_length is {length:,}")
        return shorter

    def pose(self, problem: str) -> Sequences:
        """Encode a typed problem with its right response."""
        return self._encode([self.parse(problem)])

    def _longest_among(self, examples: Sequences, size: Size) -> int:
        """The length of the longest of these examples, which are from the test of this size."""
        return size.length

    def _problem_tokens(self, examples: Sequences) -> np.ndarray:
        """The tokens of these examples, with 0 in place of any that may differ between two writings of one problem."""
        return examples.tokens

    def least_posed_tokens(self, problem: str) -> int:
        """A lower bound on the tokens that `pose` writes."""
        return 0

    def data_warnings(self, longest: int, coupled: bool) -> list[str]:
        name = type(self).__name__
        size = Size(self.config.train_length)
        tokens = self.footprint(size).tokens
        first = self.test_batch(np.random.default_rng(0), _sample_count(tokens), size, False)
        again = self.test_batch(np.random.default_rng(0), _sample_count(tokens), size, False)
        assert first is not None and again is not None

        warnings = []
        if not np.array_equal(first.tokens, again.tokens):
            warnings.append(
                f"{name} draws from something other than `rng`, so methods and seeds get different examples, "
                "and no run can be repeated"
            )
        if longest > size.length and self.footprint(Size(longest)).tokens <= tokens:
            warnings.append(
                f"{name}'s examples are no longer at length {longest:,} than at {size.length:,}, "
                "so passing there does not show that a model handles longer inputs"
            )
        if coupled and _ids_follow_content(first):
            warnings.append(
                f"{name} gives different IDs to responses whose prompts have the same IDs. The model is given "
                "those IDs, also while decoding, so they may give away the answer or its length"
            )
        return warnings

    def draw_lengths(self, rng: Generator, count: int, low: int | None = None, high: int | None = None) -> Any:
        """Draw a length for each example, by default among the training lengths."""
        draws = 1 if self.config.one_length else count
        lengths = rng.integers(low or self.config.min_length, high or self.config.train_length, draws, endpoint=True)
        return np.resize(lengths, count)

    def cells(self, size: Size) -> int:
        """A rough count of tokens, known before any example is made."""
        return max(size.length, size.second or 0)

    @cached_property
    def names(self) -> list[str]:
        """The text of each token."""
        if not self.symbols or BOUNDARY in self.symbols:
            raise InputError(f'{type(self).__name__}.symbols must list the characters, without "{BOUNDARY}"')
        if not all(isinstance(symbol, str) and symbol for symbol in self.symbols):
            raise InputError(f"each of {type(self).__name__}.symbols must be a character or a word")
        return [BOUNDARY, *dict.fromkeys(self.symbols)]

    @cached_property
    def codes(self) -> dict[str, int]:
        return {name: code for code, name in enumerate(self.names)}

    @cached_property
    def _separator(self) -> str:  # type: ignore[override]
        return " " if any(len(symbol) > 1 for symbol in self.symbols) else ""

    @property
    def vocabulary(self) -> int:
        return len(self.names)

    def spell(self, tokens: Any) -> list[str]:
        return [self.names[token] for token in tokens.tolist()]

    def least_tokens(self, size: Size) -> int:
        cells = self.cells(size)
        if cells > MAX_LENGTH:
            raise InputError(f"a length of {size} is {cells:,} symbols or more; the most is {MAX_LENGTH:,}")
        return cells * self._tokens_per_cell

    def footprint(self, size: Size | None) -> InputBounds:
        if size not in self._footprints:
            self._footprints[size] = self._measure(size)
        return self._footprints[size]

    @cached_property
    def _footprints(self) -> dict[Size | None, InputBounds]:
        return {}

    def _measure(self, size: Size | None) -> InputBounds:
        """Find the bounds of inputs by drawing some."""
        measured = size or Size(self.config.train_length)
        self.least_tokens(measured)  # refuses a size that is too large to draw
        rng = np.random.default_rng(0)
        count = _sample_count(self.cells(measured))
        samples = [self.test_batch(rng, count, measured, hard) for hard in (False, True)]
        if size is None:
            samples.append(self.training_batch(rng, 4 * count))
        seen = Sequences.stack([sample for sample in samples if sample is not None])
        return InputBounds(
            seen.tokens.shape[1] - 1,
            () if seen.places is None else tuple(seen.places.max((0, 1)).tolist()),
            0 if seen.digits is None else int(count_runs(seen.digits).max()),
        )

    def _encode(self, examples: Sequence[Any]) -> Sequences:
        rows = [self._encode_one(example) for example in examples]
        if len({None if row.places is None else row.places.shape[2] for row in rows}) > 1:
            raise InputError(f"every example of {type(self).__name__} must have the same levels of IDs")
        return Sequences.stack(rows)

    def _encode_one(self, example: Any) -> Sequences:
        name = type(self).__name__
        if not isinstance(example, Example):
            raise InputError(f"{name} must return a lengthgen.Example, not {shorten(repr(example))}")
        symbols = [*example.prompt, *example.response]

        def shown() -> str:
            return repr(shorten(self._separator.join(map(str, symbols))))

        tokens = np.array([[0, *(self.codes.get(symbol, 0) for symbol in symbols), 0]])
        known = tokens[0, 1:-1]
        if not known.all():
            raise InputError(f"{name} wrote {symbols[known.argmin()]!r} in {shown()}, which is not in its symbols")
        places = None
        if example.ids is not None:
            if len(example.ids) != len(symbols) or np.min(example.ids) < 0 or np.mod(example.ids, 1).any():
                raise InputError(f"{name} must give one whole ID of 0 or more to each character of {shown()}")
            places = np.zeros((1, len(symbols) + 2, np.size(example.ids[0])), np.int64)
            places[0, 1:-1] = np.reshape(example.ids, (len(symbols), -1))
        target = np.arange(tokens.shape[1])[None] > len(example.prompt)
        if example.scored is not None:
            flags = np.asarray(example.scored)
            if flags.shape != (len(example.response),) or not flags.any() or not np.isin(flags, (0, 1)).all():
                raise InputError(
                    f"{name} must give `scored` one True or False for each symbol of the response in {shown()}, "
                    "and at least one True"
                )
            target[target] = [*flags, False]  # the last is EOS
        return Sequences(tokens, np.ones_like(target), target, places, self._are_digits[tokens])

    @cached_property
    def _are_digits(self) -> np.ndarray:
        return np.array([name.isdigit() for name in self.names])


def _sample_count(tokens: int) -> int:
    """How many examples of this many tokens to draw for a measurement or a check."""
    return min(max(_SAMPLED_TOKENS // tokens, 1), 64)


def _ids_follow_content(examples: Sequences) -> bool:
    """Whether two examples agree in their prompts' IDs, and differ in the IDs of their responses before either ends."""
    if examples.places is None:
        return False
    longest_response: dict[bytes, np.ndarray] = {}
    for places, real, target in zip(examples.places, examples.real, examples.target, strict=True):
        prompt = places[real & ~target].tobytes()
        response = places[target][:-1]  # without EOS, whose ID is 0 wherever it comes
        shorter, longer = sorted((longest_response.get(prompt, response), response), key=len)
        if not np.array_equal(shorter, longer[: len(shorter)]):
            return True
        longest_response[prompt] = longer
    return False
