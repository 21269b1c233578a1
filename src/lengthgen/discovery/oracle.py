"""Asks a function of the user's for the answers to prompts that are drawn like those of the pairs."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from lengthgen.config.registry import import_named, user_file
from lengthgen.data.documents import clean_text
from lengthgen.discovery.evidence import Case, Evidence, Known
from lengthgen.discovery.fitting import Fit
from lengthgen.discovery.prompts import PromptSource
from lengthgen.discovery.search import REACH
from lengthgen.errors import InputError, describe, shorten, suggest
from lengthgen.tasks.rule import Fields, Rule

Function = Callable[[str], object]
_CHECKED_PAIRS = 50
_DRAWN = 100_000
"""The prompts of length 10 that a round looks through for new contexts."""
_LONGER = 200
"""The prompts past the pairs' lengths in a round."""


def find_function(name: str) -> Function:
    """Import `file.py:function`."""
    if not user_file(name):
        raise InputError(f'expected a file and a function in it, as in "truth.py:answer", not {shorten(name)!r}')
    file, _, wanted = name.rpartition(":")
    if not Path(file).expanduser().is_file():
        raise InputError(f"there is no file {file}")
    plugin = import_named(name)
    functions = {key: value for key, value in vars(plugin.module).items() if callable(value)}
    if wanted not in functions:
        raise InputError(f'{plugin.source.name} has no function "{wanted}". {suggest(wanted, functions)}')
    return functions[wanted]


class Oracle:
    """Adds new pairs. A prompt that the function refuses, or answers with a character that no pair has, is dropped."""

    def __init__(self, function: Function, evidence: Evidence) -> None:
        self.function = function
        self.evidence = evidence
        self.prompts = PromptSource(evidence)
        self._characters = set("".join(case.pair.answer for case in self.prompts.samples))
        self._check()

    def answer(self, prompt: str) -> str | None:
        try:
            answer = self.function(prompt)
        except (Exception, SystemExit):  # such as a division by zero, which is no part of the task
            return None
        return None if answer is None else clean_text(str(answer))

    def ask(self, prompts: Iterable[Fields]) -> Iterator[Case]:
        """Yield a case for each prompt that the function answers."""
        for fields in prompts:
            prompt = self.evidence.template.spell(fields)
            answer = self.answer(prompt)
            if answer is None or not self._characters.issuperset(answer):
                continue
            case = self.evidence.case(Known(prompt, answer, ()))
            if case is not None:
                yield case

    def confirms(self, pair: Known) -> bool:
        return not pair.lines or self.answer(pair.prompt) == pair.answer

    def may_be_wrong(self, pair: Known) -> bool:
        return bool(pair.lines) and (not self.evidence.strict or pair in self.evidence.misfits)

    def refutes(self, found: Fit) -> bool:
        """Whether a pair breaks the rule although the function has its answer too."""
        misfits = set(self.evidence.misfits)
        return any(self.confirms(pair) for pair in found.exceptions if pair not in misfits)

    def add_pairs(self, tries: int) -> bool:
        """Add pairs like those of the file to the evidence. Say whether any was added."""
        more = list(self.ask(self.prompts.draw(max(tries, 0))))
        self.evidence.cases += more
        return bool(more)

    def vet_pairs(self, found: Fit) -> None:
        """Set aside the pairs that the function refutes, and bind the search to all the others."""
        evidence = self.evidence
        exceptions = set(found.exceptions)
        cases = sorted(evidence.cases, key=lambda case: case.pair not in exceptions)  # the search reads the first ones
        evidence.cases = []
        for case in cases:
            if self.confirms(case.pair):
                evidence.cases.append(case)
            else:
                evidence.misfits.append(case.pair)
        evidence.strict = True

    def fill_gaps(self, rule: Rule) -> bool:
        """Add a pair for each drawn prompt that meets a context that no pair has shown. Say whether any was added.

        Some longer prompts are asked for in any case, and added if the rule has another answer.
        """
        alignment = rule.alignment
        shown = set(rule.entries(rule.shown))
        cases = self.evidence.cases
        before = len(cases)

        def is_new(fields: Fields) -> bool:
            return not shown.issuperset(alignment.contexts(fields, rule.write(fields).text))

        longest = max(min(self.evidence.tests), 10)
        for case in self.ask(filter(is_new, self.prompts.draw(_DRAWN * 10 // longest))):
            cases.append(case)
            shown.update(alignment.contexts(case.fields, case.written(alignment.form)))
        for case in self.ask(self.prompts.draw(_LONGER, 2 * longest + 2 * REACH)):
            text, ended = rule.write(case.fields)
            if not ended or text != case.written(alignment.form):
                cases.insert(0, case)  # the search reads the first ones
        return len(cases) > before

    def _check(self) -> None:
        """Refuse a function that does another task than the pairs."""
        pairs = [case.pair for case in self.prompts.samples[:_CHECKED_PAIRS]]
        others = [pair for pair in pairs if not self.confirms(pair)]
        if len(others) > len(pairs) / 5:
            prompt, answer, _ = others[0]
            try:
                outcome = f"returns {shorten(repr(self.function(prompt)))}"
            except (Exception, SystemExit) as error:
                outcome = f"raises {describe(error)}"
            raise InputError(
                f"the oracle disagrees with {len(others)} of {len(pairs)} pairs. It is given a prompt as text, and for "
                f"{shorten(prompt)!r} it {outcome}, where the pairs have {shorten(answer)!r}."
            )
