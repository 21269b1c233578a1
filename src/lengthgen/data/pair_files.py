"""Streams the pairs, or any named cells, of JSON Lines, CSV, Parquet or lines such as 17+76=93."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from lengthgen.config.spec import MAX_LENGTH
from lengthgen.data.documents import MESSAGES, clean_text, json_lines, list_files, read_messages, unify_newlines
from lengthgen.data.hf_datasets import is_columnar, read_columns
from lengthgen.data.textfiles import NotTextError, is_utf8, open_text
from lengthgen.errors import InputError, shorten

_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 100
_LARGEST_EXACT_FLOAT = 2**53
_WHOLE = re.compile(r"\+?([0-9]{1,12})(?:[.,]0{1,2})?")
_ROUNDED = re.compile(r"-?[0-9](?:[.,][0-9]+)?E\+[0-9]+")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_HINT = " task.prompt_field, answer_field and length_field name the fields."
_EQUALS = ("→", "->", "=>", "=")
"""What may stand between a prompt and its answer in a file without a header. The first that fits is taken."""
_PAIR = ["prompt", "answer"]
_SYSTEM_ROLES = ("system", "developer")
_Rows = Iterator[tuple[int, list[str]]]
"""Each row's line, and its cells in the order of the fields."""


class Pair(NamedTuple):
    line: int
    prompt: str
    answer: str
    length: int


class Fields(NamedTuple):
    """The names of a file's columns or keys. Without a `length`, the prompt's characters are counted."""

    prompt: str = "prompt"
    answer: str = "answer"
    length: str | None = None


def read_pairs(file: Path, fields: Fields, notices: list[str]) -> Iterator[Pair]:
    """Yield a file's pairs. `notices` gets sentences on what may not have been read as it was meant."""
    for line, cells in read_rows(file, [name for name in fields if name is not None], notices, hint=_HINT):
        prompt, answer = map(clean_text, cells[:2])
        if not prompt:
            raise InputError(f"{file}, line {line}: a pair needs a prompt")
        if len(prompt) + len(answer) > MAX_LENGTH:
            raise InputError(f"{file}, line {line}: a pair has at most {MAX_LENGTH:,} characters")
        length = len(prompt) if fields.length is None else _read_length(cells[2], file, line)
        yield Pair(line, prompt, answer, length)


def read_rows(file: Path, names: list[str], notices: list[str], *, listed: str = "", hint: str = "") -> _Rows:
    """Yield the named cells of each row.

    In JSON the field `listed` may be a list, whose items become lines. `hint` follows the error for a missing field.
    """
    try:
        if file.is_dir() or is_columnar(file):
            for part in files_of(file):
                yield from _columnar_rows(part, names, listed)
            return
        with open_text(file) as stream:
            if not is_utf8(stream):
                notices.append(f"read {file.name} as {stream.encoding}")
            start = stream.read(1 << 12).lstrip("\ufeff").lstrip()
            stream.seek(0)
            if re.match(r"\[\s*\{", start):
                raise InputError(f"{file} is one JSON list. Write one JSON object a line.")
            if re.match(r'\{\s*["}]', start):
                decoder = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
                yield from _record_rows(json_lines(stream, file, decoder), file, names, listed)
            elif names == _PAIR and _holds_equations(stream, file):
                yield from _equation_rows(stream, file)
            else:
                yield from _csv_rows(stream, file, names, notices)
    except NotTextError as error:
        raise InputError(f"{error}. Save a spreadsheet as CSV.") from None
    except _NoFieldError as error:
        raise InputError(f"{error}{hint}") from None


def files_of(path: Path) -> list[Path]:
    """A file of rows, or the parts of a dataset in a folder."""
    if not path.is_dir():
        return [path]
    if (path / "dataset_dict.json").is_file():
        raise InputError(f"{path} holds several splits. Name the folder of one, such as {path / 'train'}.")
    files = list(filter(is_columnar, list_files(path, [])))
    if not files:
        raise InputError(f"{path} is a folder, and holds neither Parquet files nor a dataset. Name a file.")
    return files


class _NoFieldError(InputError):
    """An error for a file that lacks a column or a key."""


def _read_length(cell: str, file: Path, line: int) -> int:
    match = _WHOLE.fullmatch(cell.strip())
    if not match or not 0 < int(match[1]) <= MAX_LENGTH:
        raise InputError(
            f"{file}, line {line}: a length is a whole number from 1 to {MAX_LENGTH:,}, written without separators, "
            f"not {shorten(cell)!r}"
        )
    return int(match[1])


def _normal_name(name: str) -> str:
    """A field's name without its letter case, underscores or extra spaces."""
    return " ".join(clean_text(name).lstrip("\ufeff").replace("_", " ").split()).casefold()


def _find(name: str, present: list[str], where: str) -> int:
    """The place of a field among a file's own names, in any letter case."""
    places = [place for place, own in enumerate(present) if _normal_name(own) == _normal_name(name)]
    if not places:
        raise _NoFieldError(f'{where} has no "{name}", only {shorten(", ".join(map(repr, present)), 200)}.')
    if len(places) > 1:
        raise InputError(f'{where} has "{name}" {len(places)} times, so it is unclear which is meant')
    return places[0]


def _columnar_rows(file: Path, names: list[str], listed: str) -> _Rows:
    def pick(columns: list[str]) -> list[str]:
        if MESSAGES not in columns:
            for name in names:
                _find(name, columns, str(file))
        wanted = {MESSAGES, *map(_normal_name, names)}
        return [column for column in columns if _normal_name(column) in wanted]

    return _record_rows(enumerate(read_columns(file, pick), 1), file, names, listed)


def _record_rows(records: Iterable[tuple[int, Any]], file: Path, names: list[str], listed: str) -> _Rows:
    first_system = None
    for line, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{file}, line {line}: expected a JSON object, not {shorten(repr(record))}")
        is_chat = names[:2] == _PAIR and isinstance(record.get(MESSAGES), list)
        if is_chat and not set(_PAIR).issubset(map(_normal_name, record)):
            system, record["prompt"], record["answer"] = _read_chat(record[MESSAGES], file, line)
            if first_system is None:
                first_system = system
            if system != first_system:
                raise InputError(
                    f"{file}, line {line}, has another system message than the first line. System messages are no "
                    "part of a prompt, so move what differs to the user's message."
                )
        cells = []
        for name in names:
            key = name
            if key not in record:
                key = list(record)[_find(name, list(record), f"{file}, line {line},")]
            value = record[key]
            if name == listed:
                items = _listed_items(value)
                cells.append("\n".join(_as_text(item, file, line, key).replace("\n", " ") for item in items))
            else:
                cells.append(_as_text(value, file, line, key))
        yield line, cells


def _listed_items(value: Any) -> list[Any]:
    """The items of a field that may be a list. SQuAD puts its answers under "text", each alone or all together."""
    if isinstance(value, dict):
        value = value.get("text", value)
    items = value if isinstance(value, list) else [value]
    return [item.get("text", item) if isinstance(item, dict) else item for item in items]


def _read_chat(messages: list[Any], file: Path, line: int) -> tuple[list[str], str, str]:
    """A chat's system messages, its prompt and its answer. Each turn before the last is a line of the prompt."""
    turns = read_messages(messages, file, line)
    if not turns or turns[-1][0] != "assistant":
        raise InputError(f"{file}, line {line}: the last message is the answer, so its role must be assistant")
    system = [text for role, text in turns if role in _SYSTEM_ROLES]
    *asked, answer = [text for role, text in turns if role not in _SYSTEM_ROLES]
    return system, "\n".join(asked), answer


def _holds_equations(stream: IO[str], file: Path) -> bool:
    """Whether a file has no header, and starts with a line such as 17+76=93."""
    _, _, header = _find_header(stream, file, _PAIR)
    if not set(_PAIR).isdisjoint(map(_normal_name, header)):
        return False
    _, first = next(_filled_lines(stream), (0, ""))
    stream.seek(0)
    return any(_split_equation(first, sign) for sign in _EQUALS)


def _equation_rows(stream: IO[str], file: Path) -> _Rows:
    sign = ""
    for line, text in _filled_lines(stream):
        sign = sign or next(each for each in _EQUALS if _split_equation(text, each))
        cells = _split_equation(text, sign)
        if not cells:
            raise InputError(
                f'{file}, line {line}, is not a prompt, one "{sign}" and an answer, as the first line is: '
                f"{shorten(text)!r}. Mend the line, or use CSV with the header prompt,answer."
            )
        if list(map(_normal_name, cells)) != _PAIR:
            yield line, cells


def _filled_lines(stream: IO[str]) -> Iterator[tuple[int, str]]:
    for line, text in enumerate(stream, 1):
        bare = text.strip().strip("\ufeff\x1a")  # files that were joined have these marks inside
        if bare:
            yield line, bare


def _split_equation(text: str, sign: str) -> list[str] | None:
    """The prompt and the answer on either side of a sign, if the line has it exactly once."""
    cells = [cell.strip(" \t") for cell in text.split(sign)]
    if len(cells) != 2 or not all(cells):
        return None
    is_csv = cells[1][0] in _DELIMITERS or cells[1].startswith('",')  # as in 17+76=,93
    return None if is_csv else cells


def _as_text(value: Any, file: Path, line: int, key: str) -> str:
    if isinstance(value, str):
        return unify_newlines(value)
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | Decimal):
        return str(value)
    if isinstance(value, float) and math.isfinite(value):
        if abs(value) >= _LARGEST_EXACT_FLOAT:
            raise InputError(f'{file}, line {line}: "{key}" is a float that may have been rounded. Save it as text.')
        return str(value).removesuffix(".0")  # pandas turns whole numbers into floats
    shown = shorten(json.dumps(value, default=repr))
    raise InputError(f'{file}, line {line}: "{key}" must be text or a number, not {shown}')


def _find_header(stream: IO[str], file: Path, names: list[str]) -> tuple[int, str, list[str]]:
    """The line, the delimiter and the cells of the first row that has the most of these names.

    The names decide the delimiter. A sniffer goes by the other rows, where prompts such as 3,1,2 mislead it.
    """
    wanted = set(map(_normal_name, names))
    rows = []
    for line, text in enumerate(islice(stream, _ROWS_ABOVE_HEADER), 1):
        for delimiter in _DELIMITERS:
            try:
                cells = next(csv.reader([text.lstrip("\ufeff")], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            if not _is_blank(cells):
                rows.append((line, delimiter, cells))
    if not rows:
        raise InputError(f"{file} is empty")
    stream.seek(0)
    # If no row has a name, the error should show a row of several cells, and not a title.
    return max(rows, key=lambda row: (len(wanted.intersection(map(_normal_name, row[2]))), len(row[2]) > 1))


def _csv_rows(stream: IO[str], file: Path, names: list[str], notices: list[str]) -> _Rows:
    top, delimiter, header = _find_header(stream, file, names)
    if header[0].startswith('{"'):
        raise InputError(f"{file} holds JSON from line {top} on. Remove the lines that are not JSON objects.")
    if names == _PAIR and len(header) == 1 and _normal_name(header[0]) not in _PAIR:
        raise InputError(
            f"{file}, line {top}, is neither a header such as prompt,answer nor a pair such as 17+76=93: "
            f"{shorten(header[0])!r}. Start the file with one of those."
        )
    places = [_find(name, header, f"the header of {file}, in line {top},") for name in names]
    columns = max(place for place, cell in enumerate(header) if cell.strip()) + 1
    titles = list(map(_normal_name, names))
    first_lines: dict[str, int] = {}  # of each notice
    last = None
    for line, row in _rows_after(top, stream, file, delimiter):
        cells = [row[place].strip() if place < len(row) else "" for place in places]
        if len(row) > columns and not _is_blank(row[columns:]):
            raise InputError(
                f"{file}, line {line}, has more cells than the header. Put quotes around a cell with {delimiter!r}."
            )
        if not all(cells):
            if _is_blank(row):
                continue
            raise InputError(f'{file}, line {line}, has no "{names[cells.index("")]}": {shorten(repr(row))}')
        if len(row) < columns and max(places) >= len(places):  # the missing cell may lie before the named cells
            raise InputError(f"{file}, line {line}, has fewer cells than the header: {shorten(repr(row))}")
        # Files that were joined repeat their header. The last letter is compared first, for speed.
        if cells[0][-1].casefold() == titles[0][-1] and list(map(_normal_name, cells)) == titles:
            continue
        for cell in cells:
            if "E+" in cell and _ROUNDED.fullmatch(cell):
                first_lines.setdefault("has a number that a spreadsheet may have rounded", line)
            if "\n" in cell and cell.count(delimiter) >= (columns - 1) * cell.count("\n") > 0:
                first_lines.setdefault("has a quote that may have joined several rows into one cell", line)
        yield line, cells
        last = line, row
    if last is not None and _is_total(last[1]):
        first_lines["looks like a row of totals, and is read as a pair"] = last[0]
    notices += [f"{file.name}, line {line}, {notice}" for notice, line in first_lines.items()]


def _is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def _is_total(row: list[str]) -> bool:
    label = next(filter(str.strip, row))
    return _TOTAL.fullmatch(label.strip()) is not None


def _rows_after(top: int, lines: Iterable[str], file: Path, delimiter: str) -> _Rows:
    bare = (text.strip("\ufeff\x1a") for text in islice(lines, top, None))  # files that were joined have these inside
    reader = csv.reader(bare, delimiter=delimiter, skipinitialspace=True, strict=True)
    usual_limit = csv.field_size_limit(MAX_LENGTH)  # the limit holds for the whole process
    line = top + 1
    try:
        for row in reader:
            yield line, row
            line = top + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file}, line {line}, is not CSV, most likely for a stray quote: {error}") from None
    finally:
        csv.field_size_limit(usual_limit)
