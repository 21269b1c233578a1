"""Proposes ways to cut the prompts into fields, and ways to write the answers."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import TypeVar

import numpy as np

from lengthgen.discovery.evidence import NOISE, SHORT, Case, Known
from lengthgen.tasks.rule import AnswerForm, Cutter, Template

MOST_FIELDS = 6
_SAMPLE = 3000
_Value = TypeVar("_Value", bound=Hashable)


def templates(pairs: Sequence[Known]) -> list[Template]:
    """The templates that fit nearly all prompts, the likeliest first. No two give the same fields."""
    prompts = [pair.prompt for pair in pairs[:_SAMPLE]]
    answers = [pair.answer for pair in pairs[:_SAMPLE]]
    in_answers = {each for each, count in _texts_with(answers).items() if count > NOISE * len(answers)}
    trims = float(np.mean([answer == answer.strip() for answer in answers])) >= 1 - NOISE
    signs = _signs(prompts, in_answers)
    cutters = [
        _cutter(prompts, trims, signs),
        _cutter(prompts, trims, signs, spared=in_answers),
        _cutter(prompts, False, signs, spared=in_answers),
    ]
    by_fields: dict[object, Template] = {}
    for template in filter(None, (_template(prompts, cutter) for cutter in cutters)):
        by_fields.setdefault(tuple(map(template.read, prompts)), template)
    found = list(by_fields.values())
    if not found:
        uncut = _template(prompts, Cutter("", trims=False))
        if uncut is None:
            return []
        found = [uncut]
    narrower = _without_affixes(prompts, found[0])
    return found if narrower is None else [narrower, *found]


def _without_affixes(prompts: list[str], template: Template) -> Template | None:
    """The template that also sets aside a word at the start of its first field, or at the end of its last."""
    readable = list(filter(None, map(template.read, prompts)))
    first_word = _shared_start([fields[0] for fields in readable])
    last_word = _shared_start([fields[-1][::-1] for fields in readable])[::-1]
    if not (first_word or last_word):
        return None
    prefix = template.between[0] + first_word if first_word else ""
    suffix = last_word + template.between[-1] if last_word else ""
    return _template(prompts, replace(template.cutter, prefix=prefix, suffix=suffix))


def _shared_start(texts: list[str]) -> str:
    """What nearly all texts start with, unless that is one character over and over, as leading zeros are."""
    start = ""
    while True:
        longer = _usual([text[: len(start) + 1] for text in texts])
        if longer is None or longer == start:
            return start if len(set(start)) > 1 else ""
        start = longer


def answer_forms(cases: Sequence[Case]) -> list[AnswerForm]:
    """Both directions, each as it is and with each padding that could be taken off again. The plainest come first."""
    answers = [case.pair.answer for case in cases[:_SAMPLE]]
    template = _template(answers, _cutter(answers, trims=False))
    plain = AnswerForm()
    if template is not None and len(template.between) == 2:  # one field, between words that all answers share
        plain = AnswerForm(*template.between)
    forms = [plain, *_padded_forms(cases, plain)]
    return [replace(form, backwards=backwards) for form, backwards in product(forms, (False, True))]


def _padded_forms(cases: Sequence[Case], plain: AnswerForm) -> list[AnswerForm]:
    """Pad on either side, with the two most common characters that hardly any answer has on that side."""
    texts = [case.written(plain) for case in cases]
    overhangs = [len(text) - case.length for text, case in zip(texts, cases, strict=True)]
    high = int(np.quantile(overhangs, 1 - NOISE, method="nearest"))
    # One short answer is reason enough to try padding: of all n → n − 1, only the powers of 10 need it.
    extras = [extra for extra in dict.fromkeys([0, min(high, SHORT + 1)]) if extra > min(overhangs)]
    keeps_one = texts.count("") <= len(texts) // 1000
    shortest = 2 if keeps_one else 1  # a lone 0 does not stand in the way of padding with 0
    characters = Counter("".join(texts))
    characters.update(dict.fromkeys("".join("".join(case.fields) for case in cases), 1))
    forms = []
    for right in (False, True):
        at_that_end = Counter(text[-1 if right else 0] for text in texts if len(text) >= shortest)
        pads = [each for each, _ in characters.most_common() if at_that_end[each] <= NOISE * len(texts) / 2]
        for pad, extra in product(pads[:2], extras):
            forms.append(replace(plain, pad=pad, pads_right=right, extra=extra, keeps_one=keeps_one))
    return forms


def _texts_with(texts: Iterable[str]) -> Counter[str]:
    """Count the texts that hold each character."""
    return Counter(character for text in texts for character in set(text))


def _usual(values: Sequence[_Value]) -> _Value | None:
    """The value that nearly all of these are, if there is one."""
    ((value, count),) = Counter(values).most_common(1)
    return value if count >= (1 - NOISE) * len(values) else None


def _signs(prompts: list[str], in_answers: set[str]) -> str:
    """The characters of which each prompt has just one, such as + and −. They separate fields, and are one too."""
    counts = [Counter(prompt) for prompt in prompts]
    repeated = Counter(each for count in counts for each, times in count.items() if times > 1)
    signs = []
    for character, present in _texts_with(prompts).items():
        if character in in_answers or character.isspace():
            continue
        if repeated[character] <= NOISE * present and NOISE < present / len(prompts) < 1 - NOISE:
            signs.append(character)
    signs_per_prompt = _usual([sum(count[sign] for sign in signs) for count in counts])
    return "".join(sorted(signs)) if signs_per_prompt == 1 else ""


def _cutter(texts: list[str], trims: bool, signs: str = "", spared: Collection[str] = ()) -> Cutter:
    """Cut at the signs, and at the characters whose count never varies unless they are `spared`."""
    marks = []
    for character, present in _texts_with(texts).items():
        if character in spared or (trims and character.isspace()):
            continue
        if present >= (1 - NOISE) * len(texts):
            usual_count = _usual([text.count(character) for text in texts])
            if usual_count:
                marks.append(character)
    cutter = Cutter("".join(sorted(marks)) + signs, trims)
    if not trims or " " in spared:
        return cutter
    by_words = replace(cutter, at_spaces=True)
    pieces = _usual([len(cutter.cut(text)) for text in texts])
    words = _usual([len(by_words.cut(text)) for text in texts])
    return cutter if words in (None, pieces) else by_words


def _template(texts: list[str], cutter: Cutter) -> Template | None:
    """The form that nearly all texts share when they are cut in this way, if they do."""
    cuts = [cutter.cut(text) for text in texts]
    count = _usual(list(map(len, cuts)))
    if count is None:
        return None
    regular = [cut for cut in cuts if len(cut) == count]
    pieces = tuple(_usual(column) for column in zip(*regular, strict=True))
    template = Template(cutter, pieces, ())
    fitting = [(text, cut) for text, cut in zip(texts, cuts, strict=True) if template.read(text)]
    if not 0 < pieces.count(None) <= MOST_FIELDS or not fitting:
        return None
    spellings = Counter(_between(text, cut, pieces) for text, cut in fitting[:100])
    return replace(template, between=spellings.most_common(1)[0][0])


def _between(text: str, cut: list[str], pieces: Sequence[str | None]) -> tuple[str, ...]:
    """What stands before, between and after the fields of one text, white space included."""
    between = []
    start = end = 0
    for own, wanted in zip(cut, pieces, strict=True):
        at = text.index(own, end)
        end = at + len(own)
        if wanted is None:
            between.append(text[start:at])
            start = end
    return (*between, text[start:])
