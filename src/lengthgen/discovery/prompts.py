"""Draws new prompts that look like those of the pairs, at their lengths or at any other."""

from collections.abc import Iterator, Sequence
from itertools import compress, pairwise

import numpy as np

from lengthgen.discovery.evidence import Case, Evidence
from lengthgen.tasks.rule import Fields

_MOST_SAMPLES = 20_000


class _FieldSource:
    """Draws texts from a Markov chain, in which each character follows the one before it as in some samples."""

    def __init__(self, samples: Sequence[str]) -> None:
        self._characters = "".join(samples)
        self._lasts = {text[-1:] for text in samples}
        # A lone character may be one that starts no longer text, as 0 is among numbers.
        self._lone = [text for text in samples if len(text) == 1]
        self._after: dict[str, list[str]] = {}
        for text in samples:
            if len(text) > 1:
                for before, character in pairwise(["", *text]):
                    self._after.setdefault(before, []).append(character)

    def draw(self, rng: np.random.Generator, length: int) -> str | None:
        """Draw a text. None if it ends in a character that ends no sample."""
        text = [""]
        for share in rng.random(length).tolist():
            usual = self._lone if length == 1 else self._after.get(text[-1])
            choices = usual or self._characters
            text.append(choices[int(share * len(choices))])
        return "".join(text) if text[-1] in self._lasts else None


class PromptSource:
    """Draws the fields of prompts that no pair has, and never the same ones twice."""

    def __init__(self, evidence: Evidence) -> None:
        self.samples = evidence.cases[:_MOST_SAMPLES]
        self._grows = evidence.grows
        self._rng = np.random.default_rng(0)
        self._sources = [_FieldSource(texts) for texts in zip(*(case.fields for case in self.samples), strict=True)]
        self._taken = {case.fields for case in evidence.all_cases}
        gaps = {case.length - len(field) for case in self.samples for field in compress(case.fields, evidence.grows)}
        self._keeps_gaps = len(gaps) <= 2
        """Whether the sizes of a prompt's long fields differ by a fixed amount, and not in proportion."""

    def draw(self, tries: int, length: int | None = None) -> Iterator[Fields]:
        """Draw new prompts, each shaped like one of the pairs, and stretched to a length if one is given."""
        for at in self._rng.integers(len(self.samples), size=tries).tolist():
            sizes = self._sizes(self.samples[at], length)
            drawn = [source.draw(self._rng, size) for source, size in zip(self._sources, sizes, strict=True)]
            fields = tuple(text for text in drawn if text is not None)
            if len(fields) == len(drawn) and fields not in self._taken:
                self._taken.add(fields)
                yield fields

    def _sizes(self, sample: Case, length: int | None) -> Iterator[int]:
        """Yield the size of each field of a sample, once its prompt is stretched to a length."""
        for field, grows in zip(sample.fields, self._grows, strict=True):
            if length is None or not grows:
                yield len(field)
            elif self._keeps_gaps:
                yield length - (sample.length - len(field))
            else:
                yield round(len(field) * length / sample.length)
