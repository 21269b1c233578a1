"""Corpora as people save them, and the split."""

import argparse
import gzip
import json
import math
import platform
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

import lengthgen as lg
from lengthgen.data import documents
from lengthgen.data.tokenizers import load_tokenizer
from tests.support.corpora import DOCUMENTS, prepared, write_folder

LINES = "".join(json.dumps({"id": n, "text": text}, ensure_ascii=False) + "\n" for n, text in enumerate(DOCUMENTS))


def parts(task, side):
    return [bytes(task.corpus.tokens[start : start + size]).decode() for start, size in getattr(task.corpus, side)]


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "blank lines": lambda text: f"\n\n{text}\n\n".encode(),
    "decomposed": lambda text: text.replace("é", "e\u0301").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(tmp_path, form):
    write_folder(tmp_path / "clean")
    write_folder(tmp_path / "mes données", SAVED[form], "Copy of {}.TXT")
    (tmp_path / "lines.JSONL").write_bytes(SAVED[form](LINES))
    found = {prepared(tmp_path, path)[1]["digest"] for path in ("clean", "mes données", "lines.JSONL")}
    assert len(found) == 1


def test_a_stray_nul_and_a_study_in_the_folder_do_no_harm(tmp_path):
    (tmp_path / "books/out/runs").mkdir(parents=True)
    (tmp_path / "books/out/study.json").write_text("{}")
    (tmp_path / "books/out/results.csv").write_text("method,value")
    (tmp_path / "books/a.txt").write_text("a line with a stray\0 character")
    record = prepared(tmp_path, "books")[1]
    assert (record["documents"], record["tokens"]) == (1, 30)


def test_hidden_and_binary_files_are_skipped_and_listed(tmp_path):
    write_folder(tmp_path / "books")
    clean = prepared(tmp_path, "books")[1]
    (tmp_path / "books/.DS_Store").write_text("words")
    (tmp_path / "books/cover.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)))
    (tmp_path / "books/empty.txt").touch()
    record = prepared(tmp_path, "books")[1]
    assert record["digest"] == clean["digest"]
    assert record["skipped"] == [".DS_Store (hidden)", "cover.png (not text)"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", b"abc", "no training document is as long"),
        ("a.txt", "é".encode() * 5 + b" caf\xe9", "mixes UTF-8"),
        ("a.txt", b"\0\1\2\3" * 9, "not a text file"),
        ("a.jsonl", b'{"text": "fine"}\n{"text": ', "line 2"),
        ("a.jsonl", b'{"Text": "x"}', 'no "text". Set task.field'),
        ("a.jsonl", b'{"text": 5}', "expected text"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-30], "damaged gzip"),
    ],
)
def test_bad_corpora_are_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(lg.InputError, match=message):
        prepared(tmp_path, name)


def test_the_split_is_by_document_and_copies_never_straddle_it(tmp_path):
    write_folder(tmp_path / "books")
    write_folder(tmp_path / "books/backup")
    task, _ = prepared(tmp_path, "books", held_out=0.25)
    train, test = parts(task, "train"), parts(task, "test")
    assert sorted(train + test) == sorted(text.strip() for text in DOCUMENTS)
    assert 0.2 < len("".join(test)) / len("".join(train + test)) < 0.35


def test_one_file_is_cut_into_contiguous_parts_however_it_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_PIECE", 7)
    text = " \n ".join(map(str, range(2000)))
    (tmp_path / "one.txt").write_text(text)
    task, _ = prepared(tmp_path, "one.txt")
    (train,), (test,) = parts(task, "train"), parts(task, "test")
    assert (train + test, len(test)) == (text, math.ceil(len(text) / 10))


def test_training_windows_stay_inside_training_documents(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(chr(65 + n) * (3 + n)) for n in range(20)))
    task, _ = prepared(tmp_path, "a.jsonl", train_length=8)
    batch = task.training_batch(np.random.default_rng(0), 2000)
    assert batch.tokens.shape[1] == 9
    assert (batch.tokens[:, 0] == 256).all()
    seen = {"".join(set(task.spell(row[target]))) for row, target in zip(batch.tokens, batch.target, strict=True)}
    assert seen == {text[0] for text in parts(task, "train")}


def test_a_corpus_is_never_held_in_memory(tmp_path):
    (tmp_path / "big.txt").write_text("several words on a line\n" * 1_500_000)
    tracemalloc.start()
    task, record = prepared(tmp_path, "big.txt")
    task.training_batch(np.random.default_rng(0), 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < record["tokens"] / 5


def test_a_corpus_is_tokenized_once(tmp_path, monkeypatch):
    write_folder(tmp_path / "books")
    first = prepared(tmp_path, "books")[1]
    monkeypatch.setattr(documents, "open_text", None)
    assert prepared(tmp_path, "books")[1] == first


def test_a_hugging_face_tokenizer(tmp_path):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(DOCUMENTS[:2], vocab_size=270, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    write_folder(tmp_path / "books")
    task, _ = prepared(tmp_path, "books", tokenizer="tokenizer")
    (start, size), longest = task.corpus.test[0], DOCUMENTS[-1].strip()
    assert task.corpus.tokens[start : start + size].tolist() == tokenizer(longest)["input_ids"]
    assert task.corpus.count_bytes(np.arange(start, start + size)) == len(longest.encode())
    assert task.vocabulary == len(tokenizer) + 1


def test_pythons_library_is_a_corpus_that_names_its_version(tmp_path):
    task, record = prepared(tmp_path, "sample:python")
    assert (record["version"], record["documents"] > 150) == (f"Python {platform.python_version()}", True)
    assert Path(argparse.__file__).read_bytes().strip() in task.corpus.tokens.tobytes()
    tokenizer, text = load_tokenizer("sample:python", tmp_path), "def é(self):\n    return self.value"
    tokens = tokenizer.encode(text)[0].tolist()
    assert (tokenizer.size, len(tokens) < len(text) / 2, tokenizer._backend.decode(tokens)) == (1024, True, text)


def random_texts(count, letters):
    rng = np.random.default_rng(0)
    return ["".join(rng.choice(list("abcdefghijklmnop"), letters)) for _ in range(count)]


def corpus_of(folder, records, **options):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return prepared(folder, "a.jsonl", **options)[0]


@pytest.mark.parametrize(("letters", "copies"), [(60, 100), (200, 100), (100_000, 3)])
def test_near_copies_stay_on_one_side_of_the_split(letters, copies, tmp_path):
    texts = random_texts(6, letters)
    records = [f"{n} {text}" if n % 2 else f"{text} {n}" for text in texts for n in range(copies)]
    task = corpus_of(tmp_path, records, validation=True)
    sides = [[part.strip(" 0123456789") for part in parts(task, side)] for side in ("train", "validation", "test")]
    assert sorted(text for side in sides for text in set(side)) == sorted(texts)
    assert [len(side) for side in sides] == [4 * copies, copies, copies]


def test_the_end_that_is_cut_from_a_long_document_is_not_trained_on_in_another_edition(tmp_path):
    (book,) = random_texts(1, 5000)
    task = corpus_of(tmp_path, [f"Second edition. {book}", book[:2000] + book[2010:], "A short note."])
    assert parts(task, "test")[0][-100:] == book[-100:]
    assert book[-100:] not in "".join(parts(task, "train"))


def test_near_copies_that_are_most_of_a_corpus_are_trained_on_and_all_of_it_is_refused(tmp_path):
    common, *others = random_texts(4, 200)
    copies = [f"{common} {n}" for n in range(20)]
    assert set(parts(corpus_of(tmp_path, copies + others), "test")) <= set(others)
    with pytest.raises(lg.InputError, match="near-copies of one another"):
        corpus_of(tmp_path, copies)
