"""Corpora as people save them, the split, and the perplexity protocols."""

import gzip
import json
import math
import tracemalloc

import numpy as np
import pytest
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

import lengthgen as lg
from lengthgen.evaluation import EvalConfig
from lengthgen.evaluation.perplexity import PerplexityEvaluator
from lengthgen.evaluation.predictor import Prediction
from lengthgen.tasks import TASKS, Size
from lengthgen.tasks.text import documents

DOCUMENTS = [f"Café “{n}” costs €{n}.\nA second line, number {n * n}.\n" * (3 + n) for n in range(12)]
LINES = "".join(json.dumps({"id": n, "text": text}, ensure_ascii=False) + "\n" for n, text in enumerate(DOCUMENTS))


def prepared(tmp_path, path, **options):
    task = TASKS.choose({"kind": "text", "path": path, "train_length": 4, **options}).build()
    return task, task.prepare(tmp_path, tmp_path / "shelf")


def write_folder(folder, save=str.encode, name="{}.txt"):
    folder.mkdir()
    for n, text in enumerate(DOCUMENTS):
        (folder / name.format(n)).write_bytes(save(text))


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
    facts = prepared(tmp_path, "books")[1]
    assert (facts["documents"], facts["tokens"]) == (1, 30)


def test_hidden_and_binary_files_are_skipped_and_listed(tmp_path):
    write_folder(tmp_path / "books")
    clean = prepared(tmp_path, "books")[1]
    (tmp_path / "books/.DS_Store").write_text("words")
    (tmp_path / "books/cover.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)))
    (tmp_path / "books/empty.txt").touch()
    facts = prepared(tmp_path, "books")[1]
    assert facts["digest"] == clean["digest"]
    assert facts["skipped"] == [".DS_Store (hidden)", "cover.png (not text)"]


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
    task, facts = prepared(tmp_path, "big.txt")
    task.training_batch(np.random.default_rng(0), 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < facts["tokens"] / 5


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


class LossIsTheToken:
    """A model whose loss on the digit t is t."""

    def __init__(self):
        self.inputs = []

    def predict(self, sequences, rng):
        self.inputs += [row[real][:-1].tolist() for row, real in zip(sequences.tokens, sequences.real, strict=True)]
        return Prediction(sequences.tokens[:, 1:] - float(ord("0")), None)


def ten_digits(tmp_path, bos, **options):
    (tmp_path / "a.txt").write_text("x" * 10 + "0123456789")
    task, _ = prepared(tmp_path, "a.txt", held_out=0.5, bos=bos)
    return PerplexityEvaluator(task, EvalConfig(lengths=[4, 9 + bos], **options))


def test_chunks_weigh_every_target_equally(tmp_path):
    cell = ten_digits(tmp_path, bos=False).score(LossIsTheToken(), Size(4))
    assert sum(part.tokens for part in cell.positions) == 9
    assert math.log(cell.metrics["perplexity_chunked"]) == pytest.approx(5.0)


def test_every_chunk_starts_with_bos_and_each_token_is_a_target_once(tmp_path):
    model = LossIsTheToken()
    cell = ten_digits(tmp_path, bos=True).score(model, Size(4))
    assert model.inputs[1:] == [[256, *b"012"], [256, *b"456"], [256, *b"8"]]
    assert math.log(cell.metrics["perplexity_chunked"]) == pytest.approx(4.5)
    assert [(part.first, part.loss, part.tokens) for part in cell.positions] == [
        (1, 4, 3),
        (2, 5, 3),
        (3, 4, 2),
        (4, 5, 2),
    ]


def test_fixed_targets_are_the_same_at_every_length(tmp_path):
    evaluator = ten_digits(tmp_path, bos=True, targets=2)
    for length in (4, 10):
        model = LossIsTheToken()
        cell = evaluator.score(model, Size(length))
        assert len(model.inputs[0]) == length
        assert math.log(cell.metrics["perplexity"]) == pytest.approx(8.5)
        assert cell.metrics["bits_per_byte"] == pytest.approx(8.5 / math.log(2))


def test_windows_lie_in_held_out_documents_and_share_no_target(tmp_path):
    write_folder(tmp_path / "books")
    task, _ = prepared(tmp_path, "books", held_out=0.3)
    for examples in (7, 10_000):
        evaluator = PerplexityEvaluator(task, EvalConfig(lengths=[8, 100], targets=4, examples=examples))
        assert len(evaluator.ends) == 7 or 100 < len(evaluator.ends) < examples
        assert np.diff(np.sort(evaluator.ends)).min() >= 4
        assert all(
            any(start + 100 <= end <= start + size for start, size in task.corpus.test) for end in evaluator.ends
        )
