"""Infers the entries of a rule's table that no pair shows.

The taps are split in two, which makes the table a matrix. In a sum, the column before gives the rows and the two digits
give the columns. Rows that agree wherever both are known, as all with one carry do, fill each other's gaps. The split
is the one that best restores the rarest known entries when those are left out.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import sparse

MOST_CONTEXTS = 200_000
_MOST_ROWS = 3000
_MOST_VOTES = 20_000_000
_MOST_LEFT_OUT = 2000
_LEAST_AGREEMENT = 2
_MAJORITY = 0.95
_MOST_WRONG = 0.02
_MOST_SINGLES = 0.6
"""If more of the characters than this have a context of their own, too little is known to infer the rest."""


class Completion(NamedTuple):
    """What the known entries imply."""

    inferred: dict[str, str] = {}
    disputed: dict[str, str] = {}
    """The known contexts for which similar rows have another character, with that character."""
    restored: tuple[float, float] = (0.0, 0.0)
    """The share of rare entries that came back right when they were left out: those with no blank, and the others."""


class _Matrix:
    """A table's entries by row and by column, under one split of the taps.

    An entry is the code points of a context, followed by that of its character. A cell is a column with a character.
    """

    def __init__(self, entries: np.ndarray, in_row: np.ndarray) -> None:
        self.entries = entries
        contexts = entries[:, :-1]
        # The other taps are zeroed, so that a row plus a column is a context again.
        self.row_of, self.rows = _number(contexts * in_row)
        self.column_of, self.columns = _number(contexts * ~in_row)
        self.cell_of, self.cells = _number(np.stack([self.column_of, entries[:, -1]], 1))

    @property
    def too_large(self) -> bool:
        return len(self.rows) > _MOST_ROWS or len(self.rows) * len(self.cells) > _MOST_VOTES

    def predict(self, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the `known` entries, predict each entry's character, or −1, and the entries that the table lacks."""
        rows, cells = self._vote(known)
        columns, characters = self.cells[cells].T
        places = rows * len(self.columns) + columns
        predicted = np.full(len(self.rows) * len(self.columns), -1)
        predicted[places] = characters
        own_places = self.row_of * len(self.columns) + self.column_of
        new = np.isin(places, own_places, invert=True)
        contexts = self.rows[rows[new]] + self.columns[columns[new]]
        # Blanks lie only at the ends of texts, so a context with blanks in a way that no pair has cannot occur.
        possible = np.isin(_blanks(contexts), _blanks(self.entries[:, :-1]))
        return predicted[own_places], np.column_stack([contexts, characters[new]])[possible]

    def _vote(self, known: np.ndarray) -> tuple[np.ndarray, ...]:
        """Pair each row with each cell that nearly all the rows which are similar to it have."""
        has_cell = self._incidence(self.cell_of, known)
        has_column = self._incidence(self.column_of, known)
        agreed = (has_cell @ has_cell.T).toarray()
        shared = (has_column @ has_column.T).toarray()
        similar = (agreed >= _LEAST_AGREEMENT) & (agreed >= _MAJORITY * shared)
        weights = np.zeros_like(agreed)
        weights[similar] = agreed[similar] ** 3 * 0.1 ** (shared[similar] - agreed[similar])
        np.fill_diagonal(weights, 0)
        return np.nonzero(weights @ has_cell > _MAJORITY * (weights @ has_column)[:, self.cells[:, 0]])

    def _incidence(self, numbers: np.ndarray, known: np.ndarray) -> sparse.csr_array:
        """A matrix with a 1 at the row and the number of each known entry."""
        ones = np.ones(known.sum(), np.float32)
        return sparse.csr_array((ones, (self.row_of[known], numbers[known])), (len(self.rows), numbers.max() + 1))


def complete(table: dict[str, str], counts: list[int]) -> Completion:
    """Infer what a table's entries imply. `counts` says how often the pairs show each of its contexts."""
    singles = counts.count(1)
    if not 0 < singles <= _MOST_SINGLES * sum(counts) or len(table) > MOST_CONTEXTS:
        return Completion()
    text = "".join(context + character for context, character in table.items())
    entries = np.frombuffer(text.encode("utf-32-le"), "<u4").reshape(len(table), -1).astype(np.int64)
    rarest = np.lexsort((np.random.default_rng(0).random(len(table)), np.array(counts)))
    left_out = rarest[: min(max(singles, 100), len(table) // 10 + 1, _MOST_LEFT_OUT)]
    best = max(_trials(entries, left_out), key=lambda trial: trial[0], default=None)
    if best is None:
        return Completion()
    _, restored, matrix = best
    predicted, added = matrix.predict(np.ones(len(table), bool))
    differs = (predicted >= 0) & (predicted != entries[:, -1])
    disputed = np.column_stack([entries[differs, :-1], predicted[differs]])
    is_inner = entries[left_out, :-1].all(1)
    # The half keeps each share under 1, since no sample shows that all entries come back.
    inner, at_ends = (float(restored[kind].sum() / (kind.sum() + 0.5)) for kind in (is_inner, ~is_inner))
    return Completion(_as_table(added), _as_table(disputed), (inner, at_ends))


def _trials(entries: np.ndarray, left_out: np.ndarray) -> Iterator[tuple[float, np.ndarray, _Matrix]]:
    """Yield each split that seldom errs: its merit, which entries it restores, and its matrix."""
    known = np.ones(len(entries), bool)
    known[left_out] = False
    for in_row in map(np.array, product((True, False), repeat=entries.shape[1] - 1)):
        if in_row.all() or not in_row.any() or not known.any():
            continue
        matrix = _Matrix(entries, in_row)
        if matrix.too_large:
            continue
        predicted, added = matrix.predict(known)
        right = predicted[left_out] == entries[left_out, -1]
        wrong = np.mean(~right & (predicted[left_out] >= 0))
        # Of two splits that restore as much, the better adds fewer entries: the other's extra ones cannot occur.
        merit = right.mean() - 10 * wrong - 0.02 * len(added) / len(entries)
        if merit > 0 and wrong <= _MOST_WRONG and len(entries) + len(added) <= MOST_CONTEXTS:
            yield float(merit), right, matrix


def _number(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the different rows of an array. Return each row's number, and the row of each number."""
    codes = np.zeros(len(rows), np.int64)
    for column in rows.T[rows.any(0)]:  # one at a time, since `np.unique` is slow on whole rows
        codes = np.unique(codes * (column.max() + 1) + column, return_inverse=True)[1]
    return codes, rows[np.unique(codes, return_index=True)[1]]


def _blanks(contexts: np.ndarray) -> np.ndarray:
    """For each context, a bit mask of the taps that read a blank."""
    return (contexts == 0) @ (1 << np.arange(contexts.shape[1]))


def _as_table(entries: np.ndarray) -> dict[str, str]:
    text = entries.astype("<u4").tobytes().decode("utf-32-le")
    size = entries.shape[1]
    return {text[at : at + size - 1]: text[at + size - 1] for at in range(0, len(text), size)}
