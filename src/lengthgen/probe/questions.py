"""Reads the user's own documents, questions and answers, and places each document among other text."""

import ast
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lengthgen.data.documents import clean_text
from lengthgen.data.pair_files import read_rows
from lengthgen.errors import InputError
from lengthgen.probe.quiz import OWN, PromptWriter, Question, Quiz

FIELDS = ["document", "question", "answer"]
DEPTHS = (0, 50, 100)
"""The percent of the other text that comes before a document."""
MOST_QUESTIONS, MOST_CHARACTERS = 1000, 50_000_000
_SPARE = 32
_SENTENCE = re.compile(r".{1,300}?(?:[.!?](?=\s)|\n)|.{1,300}", re.DOTALL)


class Document(NamedTuple):
    text: str
    questions: list[Question]


def read_questions(file: Path, notices: list[str]) -> list[Document]:
    """Read a JSON Lines or CSV file. Each line of an answer, or each item if it is a list, is one right answer."""
    documents: dict[str, dict[str, Question]] = {}
    characters, letters = 0, list[int]()
    for count, (line, cells) in enumerate(read_rows(file, FIELDS, notices, listed="answer"), 1):
        if count > MOST_QUESTIONS or (characters := characters + sum(map(len, cells))) > MOST_CHARACTERS:
            limits = f"{MOST_QUESTIONS:,} questions or {MOST_CHARACTERS:,} characters"
            raise InputError(f"{file} passes the limit of {limits} in line {line:,}")
        document, text, answer = (clean_text(cell).strip() for cell in cells)
        references = _references(answer)
        if missing := [name for name, found in zip(FIELDS, (document, text, references), strict=True) if not found]:
            raise InputError(f'{file}, line {line}, has no "{missing[0]}"')
        if os.path.isfile(file.parent / document):  # noqa: PTH113, since pathlib's raises for a long name
            raise InputError(f'{file}, line {line}: "document" names the file {document}. Put its text there instead.')
        letters += [line] * any(re.fullmatch("[A-Za-z]", each) for each in references)
        question = Question(OWN, f"line {line}", text, "", references, _SPARE)
        if (first := documents.setdefault(document, {}).setdefault(text, question)).references != references:
            raise InputError(
                f"{file}: {first.label} and line {line} give one question two answers. Put both in one list."
            )
    if not documents:
        raise InputError(f"{file} holds no questions")
    if letters:
        notices.append(
            f"{file.name}, line {letters[0]}, has one letter as its answer, which a wrong reply may hold by chance; "
            "give the words of the right choice"
        )
    return [Document(text, list(questions.values())) for text, questions in documents.items()]


def _references(answer: str) -> tuple[str, ...]:
    """The right answers in a cell, without the full stop of a sentence. pandas writes a list as Python does."""
    items = answer.splitlines()
    if re.fullmatch(r"""\[\s*(['"].*['"])?\s*\]""", answer, re.DOTALL):
        with suppress(SyntaxError, ValueError):  # NumPy's arrays have no commas
            items = list(map(str, ast.literal_eval(re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", answer))))
    return tuple(item.rstrip(" .!") or item for item in map(str.strip, items) if item)


def without_answers(writer: PromptWriter, document: Document, filler: list[int]) -> list[int]:
    """Take the sentences that hold an answer out of the other text, and repeat the rest to as many tokens."""
    text = writer.tokenizer.decode(filler)
    if not (given_away := [question for question in document.questions if question.score(text)]):
        return filler
    sentences = _SENTENCE.findall(text)
    pairs = zip(sentences, [*sentences[1:], ""], strict=True)  # an answer may span two
    kept = writer.encode("".join(one for one, after in pairs if not any(q.score(one + after) for q in given_away)))
    if not kept:
        raise InputError(f"the answer of {given_away[0].label} is all through the text. Give another --text.")
    return (kept * (len(filler) // len(kept) + 1))[: len(filler)]


def placed(writer: PromptWriter, document: Document, filler: list[int], depths: tuple[int, ...]) -> Iterator[Quiz]:
    """Yield a quiz for each depth. The document is never cut."""
    tokens, gap = writer.encode(document.text), writer.encode("\n\n")
    for depth in depths:
        context = partial(_among, tokens, gap, filler, depth)
        yield Quiz(document.questions[0].label, document.questions, context, nested=depth == 0, depth=depth)


def _among(tokens: list[int], gap: list[int], filler: list[int], depth: int, size: int) -> list[int] | None:
    tokens = [*gap * (depth > 0), *tokens, *gap * (depth < 100)]
    if (room := size - len(tokens)) < 0:
        return None
    return [*filler[: room * depth // 100], *tokens, *filler[room * depth // 100 : room]]
