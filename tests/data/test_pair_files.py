"""A file of pairs reads the same however it was saved, or is refused with the cause."""

import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lengthgen as lg
from lengthgen.data.pair_files import Fields, read_pairs

PAIRS = [("007", "700"), ("1,5;2", 'say "é"'), ("two\nlines", "1.50"), ("NA", "true")]
CLEAN = 'prompt,answer\n007,700\n"1,5;2","say ""é"""\n"two\nlines",1.50\nNA,true\n'
SEMICOLONS = 'Prompt;ANSWER\n007;700\n"1,5;2";"say ""é"""\n"two\nlines";1.50\nNA;true\n'
JSON = "".join(json.dumps({"Answer": answer, "id": None, "prompt": prompt}) + "\n" for prompt, answer in PAIRS)


def read(folder, content, notices=None, **fields):
    (folder / "pairs").write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_pairs(folder / "pairs", Fields(**fields), [] if notices is None else notices))


SAVED = {
    "clean": CLEAN,
    "semicolons, a BOM and CRLF": "\ufeff" + SEMICOLONS.replace("\n", "\r\n"),
    "a title": '{draft}\nsep=;\n"A prompt, and its answer;\nPrompt;\n;\n' + SEMICOLONS,
    "empty rows and columns": "\n,,\n" + CLEAN.replace("700\n", "700,,\n,,,\n \n") + "\x1a",
    "two files joined": CLEAN.replace("NA,", '\ufeff"Prompt","Answer"\nNA,').rstrip() + "\x1a",
    "typed with spaces": CLEAN.replace("prompt,", " prompt , ").replace("007,", "007 , ").replace('2","', '2", "'),
    "tabs in UTF-16": SEMICOLONS.replace(";", "\t").replace("5\t2", "5;2").encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "accents apart": CLEAN.replace("é", "e\u0301"),
    "gzipped": gzip.compress(CLEAN.encode()),
    "JSON Lines": "\n" + JSON,
    "JSON numbers": JSON.replace('"700"', "700").replace('"1.50"', "1.50").replace('"true"', "true"),
}


@pytest.mark.parametrize("way", SAVED)
def test_however_it_is_saved(way, tmp_path):
    assert [pair[1:] for pair in read(tmp_path, SAVED[way])] == [(*pair, len(pair[0])) for pair in PAIRS]


SUMS = [("17+76", "93"), ("3-5", "-2"), ("3,1,2", "1,2,3"), ("007", "7")]


@pytest.mark.parametrize("sign", ["=", " = ", " -> ", "→", " => "])
@pytest.mark.parametrize("top", ["", "\ufeff\n", "Prompt{}Answer\n"])
def test_lines_such_as_a_sum_and_its_result(tmp_path, sign, top):
    content = top.format(sign) + "".join(f"{prompt}{sign}{answer}\r\n" for prompt, answer in SUMS)
    assert [pair[1:3] for pair in read(tmp_path, content)] == SUMS


def chat(**turns):
    messages = [{"role": role.rstrip("2"), "content": content} for role, content in turns.items()]
    return json.dumps({"messages": messages}) + "\n"


def test_chat_messages(tmp_path):
    lines = [
        chat(system="Add.", user="17+76", assistant="93"),
        chat(system="Add.", user=[{"type": "text", "text": "3-5"}], assistant=-2),
        chat(system="Add.", user="1+1", assistant="2", user2="+3", assistant2="5"),
    ]
    assert [pair[1:3] for pair in read(tmp_path, "".join(lines))] == [*SUMS[:2], ("1+1\n2\n+3", "5")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1+1=2\nx=1;x+1=2", 'line 2, is not a prompt, one "=" and an answer'),
        ("1+1=2\n2+2=", "line 2, is not a prompt"),
        ("1+1=,2\n2+2=,4", 'has no "prompt"'),
        ("Sums\n1+1=2", "line 1, is neither a header"),
        (chat(user="1+1"), "its role must be assistant"),
        (chat(user=[{"type": "image_url"}], assistant="2"), 'text as "content"'),
        (chat(user="12", assistant="3") + chat(system="Reverse.", user="12", assistant="21"), "another system"),
    ],
)
def test_unclear_lines_and_chats_are_refused(content, message, tmp_path):
    with pytest.raises(lg.InputError, match=message):
        read(tmp_path, content)


def test_lines_and_lengths(tmp_path):
    found = read(tmp_path, 'Sums\n,N Digits,q,a\n0,2.0,"1\n2",3\n\n1,12,4,5', prompt="q", answer="a", length="n_digits")
    assert found == [(3, "1\n2", "3", 2), (6, "4", "5", 12)]


CELLS = st.text('ab0 ,;|\t"\n\\é$', min_size=1, max_size=6).filter(lambda cell: cell == cell.strip())


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t|"), st.booleans())
def test_what_pythons_writer_saves(tmp_path_factory, pairs, delimiter, quote_all):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=int(quote_all))
    writer.writerows([("prompt", "answer"), *pairs])
    assert [pair[1:3] for pair in read(tmp_path_factory.getbasetemp(), "\ufeff" + text.getvalue())] == pairs


def test_what_a_spreadsheet_may_have_added_or_rounded_is_named(tmp_path):
    read(tmp_path, 'prompt;answer\nsum;2\n3;1,23457E+11\n"a;x\nc";z\nTotal;9\n;\n', notices := [])
    assert notices == [
        "pairs, line 3, has a number that a spreadsheet may have rounded",
        "pairs, line 4, has a quote that may have joined several rows into one cell",
        "pairs, line 6, looks like a row of totals, and is read as a pair",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("Sums\nquestion;answer\n1;2", "in line 2, has no \"prompt\", only 'question', 'answer'"),
        ("prompt,answer,Answer,n\n1,2,3,4", '"answer" 2 times'),
        ("prompt,answer,n\n1,2,3\n1,5,2,3", "line 3, has more cells"),
        ("prompt,answer,n\n1,2,3\nTotal,,3", 'line 3, has no "answer"'),
        ('prompt,answer,n\n1,2,3\n"4,5,6\n7,8,9', "line 3, is not CSV"),
        ("id,prompt,answer,n,level\n3+4,7,1,2", "line 2, has fewer cells"),
        ("prompt;answer;n\n1;2;1.000", "line 2: a length is a whole number"),
        ("prompt,answer,n\n1,2,0", "line 2: a length is a whole number"),
        ('{"prompt": "1", "answer": null, "n": 1}', 'line 1: "answer" must be text or a number, not null'),
        ('{"prompt": "", "answer": "1", "n": 1}', "line 1: a pair needs a prompt"),
        ('{"prompt": "1", "answer": "", "n": 1}\n{"prompt": "1"}', 'line 2, has no "answer"'),
        ('[{"prompt": "1", "answer": "2"}]', "one JSON object a line"),
        ('```json\n{"prompt": "1", "answer": "2", "n": 1}\n```', "holds JSON from line 2 on"),
        (b"PK\x03\x04" + bytes(range(256)), "Save a spreadsheet as CSV"),
    ],
)
def test_refusals(content, message, tmp_path):
    with pytest.raises(lg.InputError, match=message):
        read(tmp_path, content, length="n")
