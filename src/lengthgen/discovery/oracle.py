"""Asks a function of the user's for the answers to prompts that are drawn like those of the pairs."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from lengthgen.config.registry import import_named, user_file
from lengthgen.data.documents import clean_text
from lengthgen.discovery.evidence import Case, Evidence, Known
from lengthgen.errors import InputError, describe, shorten, suggest
from lengthgen.tasks.rule.spelling import Fields

Function = Callable[[str], object]
_CHECKED, _MODELLED = 50, 20_000


def find_function(name: str) -> Function:
    """Import `file.py:function`."""
    if not user_file(name):
        raise InputError(f'expected a file and a function in it, as in "truth.py:answer", not {shorten(name)!r}')
    file, _, wanted = name.rpartition(":")
    if not Path(file).expanduser().is_file():
        raise InputError(f"there is no file {file}")
    plugin = import_named(name, Path())
    functions = {key: value for key, value in vars(plugin.module).items() if callable(value)}
    if wanted not in functions:
        raise InputError(f'{plugin.source.name} has no function "{wanted}". {suggest(wanted, functions)}')
    return functions[wanted]


class _FieldSource:
    """Draws texts in which each character follows the one before it as in some given ones."""

    def __init__(self, texts: Sequence[str]) -> None:
        # The empty text stands before the first of several characters.
        self._alone, self._lasts = [text for text in texts if len(text) == 1], {text[-1:] for text in texts}
        self._any, self._after = "".join(texts), dict[str, list[str]]()
        for text in (text for text in texts if len(text) > 1):
            for before, character in zip(["", *text], text, strict=False):
                self._after.setdefault(before, []).append(character)

    def draw(self, rng: np.random.Generator, length: int) -> str | None:
        """None if the text ends as none of the given ones does."""
        text = [""]
        for share in rng.random(length).tolist():
            choices = (self._alone if length == 1 else self._after.get(text[-1])) or self._any
            text.append(choices[int(share * len(choices))])
        return "".join(text) if text[-1] in self._lasts else None


class Oracle:
    """Makes new pairs. A prompt that the function refuses, or answers with a character that no pair has, is dropped."""

    def __init__(self, function: Function, evidence: Evidence) -> None:
        self.function, self.evidence, self.rng = function, evidence, np.random.default_rng(0)
        self._models = evidence.cases[:_MODELLED]
        self._sources = [_FieldSource(column) for column in zip(*(case.fields for case in self._models), strict=True)]
        self._characters = set("".join(case.pair.answer for case in self._models))
        self._taken = {case.fields for case in [*evidence.cases, *evidence.held_out]}
        self._shortfalls = {case.length - len(field) for case in self._models for field in self._long(case.fields)}
        self._check()

    def answer(self, prompt: str) -> str | None:
        try:
            answer = self.function(prompt)
        except (Exception, SystemExit):  # such as a division by zero, which is no part of the task
            return None
        return None if answer is None else clean_text(str(answer))

    def ask(self, fields: Fields) -> Case | None:
        answer = self.answer(prompt := self.evidence.template.spell(fields))
        if answer is None or not self._characters.issuperset(answer):
            return None
        return self.evidence.case(Known(prompt, answer, []))

    def confirms(self, pair: Known) -> bool:
        return not pair.lines or self.answer(pair.prompt) == pair.answer

    def prompts(self, tries: int, length: int | None = None) -> Iterator[Fields]:
        """Draw new prompts, each shaped like one of the pairs, and stretched to a length if one is given."""
        for at in self.rng.integers(len(self._models), size=tries).tolist():
            model = self._models[at]
            sizes = [
                self._stretched(len(field), model.length, length) if grows and length else len(field)
                for field, grows in zip(model.fields, self.evidence.grows, strict=True)
            ]
            drawn = [source.draw(self.rng, size) for source, size in zip(self._sources, sizes, strict=True)]
            if None not in drawn and (fields := tuple(map(str, drawn))) not in self._taken:
                self._taken.add(fields)
                yield fields

    def _stretched(self, size: int, longest: int, length: int) -> int:
        return length - (longest - size) if len(self._shortfalls) <= 2 else round(size * length / longest)

    def _long(self, fields: Fields) -> Iterator[str]:
        return (field for field, grows in zip(fields, self.evidence.grows, strict=True) if grows)

    def _check(self) -> None:
        pairs = [case.pair for case in self._models[:_CHECKED]]
        if len(others := [pair for pair in pairs if self.answer(pair.prompt) != pair.answer]) > len(pairs) / 5:
            prompt, answer, _ = others[0]
            try:
                outcome = f"returns {shorten(repr(self.function(prompt)))}"
            except (Exception, SystemExit) as error:
                outcome = f"raises {describe(error)}"
            raise InputError(
                f"the oracle disagrees with {len(others)} of {len(pairs)} pairs. It is given a prompt as text, and for "
                f"{shorten(prompt)!r} it {outcome}, where the pairs have {shorten(answer)!r}."
            )
