"""Stores pairs as one text with a table of their places, and splits them for training and tests."""

import hashlib
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lengthgen.data.cache import Record
from lengthgen.data.pair_files import Pair

_KEYS = ("source", "length", "prompt", "pair")
"""What the table is sorted by and named after. `source` is 1 in a file of tests; the last two are hashes."""
_ROW = np.dtype([(name, "<i8") for name in (*_KEYS, "start", "middle", "end", "tokens", "line")])
_FEWEST_TO_SPLIT = 3


class Split(NamedTuple):
    """Rows of a table, by rising length. A pair that the file repeats is repeated in `train` alone."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


class PairTable:
    """The stored pairs."""

    def __init__(self, folder: Path) -> None:
        self.rows = np.load(folder / "pairs.npy", allow_pickle=False)
        self._text = np.memmap(folder / "text.bin", np.uint8, "r")

    def texts(self, row: np.void) -> tuple[str, str]:
        start, middle, end = row["start"], row["middle"], row["end"]
        return self._text[start:middle].tobytes().decode(), self._text[middle:end].tobytes().decode()

    def missing_from(self, rows: np.ndarray, characters: set[str]) -> set[str]:
        """The characters that none of these rows has."""
        text = self._text.data
        missing = set(characters)
        for start, end in zip(rows["start"][::-1].tolist(), rows["end"][::-1].tolist(), strict=True):
            missing.difference_update(str(text[start:end], "utf-8"))
            if not missing:
                break
        return missing

    def split(self, trained: range, bin_width: int, held_out: float, validation: bool) -> Split:
        """Hold out this share of the prompts at each trained length, and all other lengths.

        With a file of tests, only the training length is held out, and only if that file lacks it.
        """
        own = self.rows[self.rows["source"] == 0]
        given = self.rows[self.rows["source"] == 1]
        is_trained = (own["length"] >= trained.start) & (own["length"] < trained.stop)
        bins = (own["length"] - trained.stop) // bin_width  # bin -1 ends at the training length
        in_last_bin = is_trained & (bins == -1)

        # Prompts are ranked by their hashes. Tests take the first of each bin, and validation the last.
        rank, count = _rank_prompts(own["prompt"], 2 * bins + is_trained)
        fewest = np.where(in_last_bin, _FEWEST_TO_SPLIT - 1, _FEWEST_TO_SPLIT)  # the training length is always tested
        share = np.where(count >= fewest, np.ceil(held_out * count - 1e-9), 0)
        tested = ~is_trained | (rank < share)
        if len(given):
            given_bins = (given["length"] - trained.stop) // bin_width
            tested &= in_last_bin & (-1 not in given_bins)
        validated = (rank >= count - share) & validation & np.isin(own["prompt"], given["prompt"], invert=True)
        validated &= ~is_trained | (count > 2 * share)  # training keeps some

        tests = np.concatenate([given, own[tested & ~validated]])
        if len(given):
            tests = tests[tests["length"].argsort(kind="stable")]
        return Split(own[is_trained & ~tested & ~validated], _distinct(own[validated]), _distinct(tests))


def _distinct(rows: np.ndarray) -> np.ndarray:
    fresh = np.ones(len(rows), bool)
    fresh[1:] = (rows["pair"][1:] != rows["pair"][:-1]) | (rows["length"][1:] != rows["length"][:-1])
    return rows[fresh]


def _rank_prompts(prompts: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the rank of its prompt among the different prompts of its group, and how many the group has."""
    order = np.lexsort((prompts, groups))
    prompts, groups = prompts[order], groups[order]
    changes = (prompts[1:] != prompts[:-1]) | (groups[1:] != groups[:-1])
    numbers = np.concatenate([[0], changes.cumsum()])
    first = numbers[groups.searchsorted(groups, "left")]
    last = numbers[groups.searchsorted(groups, "right") - 1]
    back = order.argsort()
    return (numbers - first)[back], (last - first + 1)[back]


def write_table(sources: Iterable[Iterable[Pair]], folder: Path) -> Record:
    """Write the pairs of a file, and of a file of tests if there is one. Their order does not change the record."""
    cells = array("q")
    end = 0
    characters: set[str] = set()
    longest_prompt = longest_answer = 0
    ratio = 0.0
    with (folder / "text.bin").open("wb") as text:
        for source, pairs in enumerate(sources):
            for line, prompt, answer, length in pairs:
                asked, answered = prompt.encode(), answer.encode()
                start = end
                end += text.write(asked + answered)
                keys = source, length, _hash(asked), _hash(asked + b"\xff" + answered)  # UTF-8 has no such byte
                cells.extend((*keys, start, start + len(asked), end, len(prompt) + len(answer) + 2, line))
                characters.update(prompt, answer)
                longest_prompt = max(longest_prompt, len(prompt))
                longest_answer = max(longest_answer, len(answer))
                ratio = max(ratio, len(answer) / len(prompt))
    rows = np.frombuffer(cells, np.int64).astype("<i8", copy=False).view(_ROW)
    rows = rows[np.lexsort([rows[key] for key in reversed(_KEYS)])]
    np.save(folder / "pairs.npy", rows)
    name = hashlib.sha256()
    for key in _KEYS:
        name.update(rows[key].tobytes())
    return {
        "digest": name.hexdigest()[:16],
        "pairs": len(rows),
        "symbols": "".join(sorted(characters)),
        "longest": {"prompt": longest_prompt, "answer": longest_answer, "ratio": ratio},
        "conflicts": _conflicts(rows),
    }


def has_prompt(rows: np.ndarray, prompts: Iterable[str]) -> np.ndarray:
    """Mark the rows whose prompt is one of these."""
    return np.isin(rows["prompt"], [_hash(prompt.encode()) for prompt in prompts])


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())


def _conflicts(rows: np.ndarray) -> dict[str, int | list[int]]:
    """Count the prompts that have several answers, and give the lines of two such pairs."""
    order = np.lexsort((rows["pair"], rows["prompt"]))
    prompts, pairs = rows["prompt"][order], rows["pair"][order]
    places = np.flatnonzero((prompts[1:] == prompts[:-1]) & (pairs[1:] != pairs[:-1]))
    lines = rows["line"][order[places[0] : places[0] + 2]].tolist() if len(places) else []
    return {"prompts": len(np.unique(prompts[places])), "lines": sorted(lines)}
