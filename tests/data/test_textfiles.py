"""A study file, a corpus and a JSON Lines file give the same results however people save them."""

import gzip
import json

import pytest

import lengthgen as lg
from lengthgen.data.textfiles import decode
from tests.support.commands import TINY, command
from tests.support.corpora import prepared
from tests.support.studies import csv_rows

ENGLISH = "The committee met on Monday, and it agreed to publish the report before the end of the year.\n"
RUSSIAN = "Вечером мы долго сидели у реки и говорили о том, как быстро проходит лето в нашем городе.\n"
POLISH = "Wczoraj późnym wieczorem śnieg zasypał całą łąkę, więc dziś żaden z sąsiadów nie mógł wyjść.\n"
FRENCH = "Où êtes-vous allés cet été ? Nous avons préféré rester près de la forêt, à côté du château.\n"
TEXTS = [
    (RUSSIAN, ["cp1251", "koi8-r", "cp866", "iso8859-5", "utf-16", "utf-32"]),
    (POLISH, ["cp1250", "iso8859-2", "utf-16-be"]),
    ("今日は朝から雨が降っていたので、私たちは家で本を読んで過ごしました。\n", ["shift_jis", "euc_jp", "iso2022_jp"]),
    ("今天早上一直在下雨，所以我们没有出门，就在家里看书和聊天。\n", ["gbk"]),
    ("今天早上一直在下雨，所以我們沒有出門，就在家裡看書和聊天。\n", ["big5"]),
    ("오늘은 아침부터 비가 와서 우리는 집에서 책을 읽으며 하루를 보냈습니다.\n", ["euc_kr", "iso2022_kr"]),
    ("Χθες το βράδυ καθίσαμε δίπλα στη θάλασσα και μιλήσαμε για το καλοκαίρι.\n", ["cp1253"]),
    (FRENCH, ["cp1252"]),
    ("Dün akşam ağaçların altında oturduk ve yazın ne kadar çabuk geçtiğini konuştuk.\n", ["cp1254"]),
    ("Včera večer jsme dlouho seděli u řeky a mluvili o tom, jak rychle léto končí.\n", ["cp1250"]),
    (
        "Учора ввечері ми довго сиділи біля річки і говорили про те, як швидко минає літо. Від ПІВНІЧНИХ гір.\n",
        ["cp1251"],
    ),
]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(text, name) for text, names in TEXTS for name in names],
    ids=lambda x: x if x.isascii() else "",
)
@pytest.mark.parametrize("before", [0, 4000], ids=["alone", "after much ASCII"])
def test_a_corpus_in_any_encoding(tmp_path, text, encoding, before):
    text = ENGLISH * before + text * 60
    (tmp_path / "clean.txt").write_text(text, "utf-8")
    (tmp_path / "saved.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    clean, saved = (prepared(tmp_path, name)[1] for name in ("clean.txt", "saved.txt"))
    assert saved["digest"] == clean["digest"]
    assert (clean["recoded"], saved["recoded"][0].startswith("saved.txt as ")) == ([], True)


@pytest.mark.parametrize("word", ["naïve", "£5", "café", "it’s", "—", "±2", "1×", "Größe", "€5", "°C", "½", "Åland"])
@pytest.mark.parametrize("lines", [2, 4000])
def test_windows_text_with_a_single_accent(word, lines):
    text = f"{ENGLISH * lines}The word is {word} here. {ENGLISH}"
    assert decode(text.encode("cp1252"), "it") == text


@pytest.mark.parametrize("word", ["café", "£5", "Größe"])
def test_a_windows_table_of_numbers_with_a_single_accent(word):
    text = "prompt,answer\n" + "".join(f"{n}+{7 * n},{8 * n}\n" for n in range(200)) + f"{word},1\n"
    assert decode(text.encode("cp1252"), "it") == text


@pytest.mark.parametrize(
    "text", ["12+34-56+AGEAYgBj-", "a ~{<:Ky2;S{#,NpJ)l6HK!#~} b", "MZ and BM start it", "# coding: latin-1\né", ""]
)
def test_utf8_that_looks_like_something_else(text):
    assert decode(text.encode(), "it") == text


@pytest.mark.parametrize("control", ["\f", "\v", "\a", "\b", "\x7f", "\x1b[31m", "\x1b(B"])
def test_ascii_with_control_characters_is_utf8(tmp_path, control):
    text = (ENGLISH * 3 + control) * 60
    (tmp_path / "pages.txt").write_text(text)
    assert prepared(tmp_path, "pages.txt")[1]["recoded"] == []
    assert decode(text.encode(), "it") == text


def test_each_chat_is_a_document(tmp_path):
    chats = [[{"role": "user", "content": FRENCH * n}, {"role": "assistant", "content": ENGLISH}] for n in range(1, 9)]
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    (tmp_path / "plain.jsonl").write_text("\n".join(json.dumps(f"{FRENCH * n}\n\n{ENGLISH}") for n in range(1, 9)))
    chat, plain = (prepared(tmp_path, name, group_copies=False)[1] for name in ("chats.jsonl", "plain.jsonl"))
    assert chat["digest"] == plain["digest"]


def test_a_form_feed_beside_a_nul_is_not_utf16():
    text = "Page one of the report.\0\n\fPage two of it.\n\fThe end.\n"
    assert decode(text.encode(), "it") == text


def test_half_width_kana_in_iso_2022():
    text = f"こんにちは\n{ENGLISH * 100}ｶﾀｶﾅです\n"
    assert decode(text.encode("iso2022_jp_ext"), "it") == text


@pytest.mark.parametrize("stray", [0, 200_000])
def test_a_stray_byte_never_garbles_utf8(stray):
    data = (RUSSIAN * 50 + ENGLISH * stray).encode() + b"it\x92s" + (RUSSIAN * 50).encode()
    with pytest.raises(lg.InputError, match="mixes UTF-8"):
        decode(data, "it")


@pytest.mark.parametrize(
    "name", ["part.json", "part.json.gz", "part.jl", "part.ndjson.GZ", "part.jsonl.txt", "part-00000"]
)
def test_json_lines_under_any_name(tmp_path, name):
    lines = "".join(json.dumps({"text": RUSSIAN * n}, ensure_ascii=False) + "\n" for n in range(1, 9))
    (tmp_path / "clean.jsonl").write_text(lines, "utf-8")
    (tmp_path / "folder").mkdir()
    data = ("\r\n" + lines).encode("cp1251")
    (tmp_path / "folder" / name).write_bytes(gzip.compress(data) if name.lower().endswith(".gz") else data)
    (tmp_path / "folder/about.json").write_text('{"licence": "none"}')
    paths = ("clean.jsonl", "folder", f"folder/{name}")
    assert len({prepared(tmp_path, path, group_copies=False)[1]["digest"] for path in paths}) == 1


def test_what_is_not_json_lines_stays_what_it_was(tmp_path):
    for name, text in (("code.jl", "f(x) = x + 1\nf(2)"), ("notes.txt", '{"a": 1}\nand some words')):
        (tmp_path / name).write_text(text)
        assert prepared(tmp_path, name)[1]["tokens"] == len(text)
    for name, text, message in (
        ("a.json", '[\n{"text": "x"}\n]', "not JSON Lines"),
        ("a.jl", '{"body": "x"}', "task.field"),
    ):
        (tmp_path / name).write_text(text)
        with pytest.raises(lg.InputError, match=message):
            prepared(tmp_path, name)


def test_a_whole_study_gives_the_same_rows_and_names_the_encodings(tmp_path, blank_figures):
    study = f'# {RUSSIAN}name = "Опыт"{TINY}[task]\nkind = "text"\npath = "books"\ngroup_copies = false\n'
    study += 'train_length = 8\n[methods."первый"]\nids = "randomized"\nencoding = "rope"'
    for encoding, order in (("utf-8", 1), ("cp1251", -1)):
        (tmp_path / encoding / "books").mkdir(parents=True)
        (tmp_path / encoding / "study.toml").write_bytes(study.encode(encoding))
        for n, name in enumerate("abcdefghijklmnopqrst"[::order]):
            (tmp_path / encoding / f"books/{name}.txt").write_bytes((f"{n} {RUSSIAN}" * 2).encode(encoding))
        code, _, err = command("run", tmp_path / encoding / "study.toml", "--out", tmp_path / encoding / "out")
        assert code == 0
    assert ("read study.toml as Windows-1251" in err, "read a.txt as Windows-1251" in err) == (True, True)
    assert csv_rows(tmp_path / "cp1251/out") == csv_rows(tmp_path / "utf-8/out")


@pytest.mark.parametrize("text", ["La città è più bella.", 'name = "señal"\n# 2 × 3\nseeds = 3\n', "Ærø", "não"])
def test_a_few_words_of_windows_text(text):
    assert decode(text.encode("cp1252"), "it") == text


@pytest.mark.parametrize("text", ["\x1b[31merror\x1b[0m é\n" * 30, "hello\x1a"])
def test_terminal_codes_are_text(text):
    assert decode(text.encode(), "it") == text


@pytest.mark.parametrize(("windows", "utf8"), [(50, 50), (70, 30), (90, 10), (12_000, 12_000)])
def test_two_files_joined_in_two_encodings_are_refused(windows, utf8):
    with pytest.raises(lg.InputError, match="mixes UTF-8"):
        decode((FRENCH * windows).encode("cp1252") + (FRENCH * utf8).encode(), "it")
