"""Parquet files and Hugging Face datasets give what the same rows give as JSON Lines."""

import json

import datasets
import pyarrow
import pytest
from pyarrow.parquet import write_table

import lengthgen as lg
from lengthgen.data.documents import list_files, locate, read_documents
from lengthgen.data.pair_files import Fields, read_pairs
from tests.support.commands import write_study
from tests.support.studies import csv_rows

ROWS = [
    {"text": f" Cafe\u0301 {n}\r\nis open. " * 9, "Prompt": f"{n:03}+1", "answer": n + 1, "image": b"\xff"}
    for n in range(600)
]


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def parquet(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    write_table(pyarrow.Table.from_pylist(rows), file)


def saved(form, folder, rows=ROWS):
    """Save the rows in one of the forms, and return the path that a study would give."""
    if form == "lines":
        lines = [json.dumps({key: row[key] for key in row if key != "image"}) + "\n" for row in rows]
        (folder / "rows.jsonl").write_text("".join(lines))
        return "rows.jsonl"
    if form == "file":
        parquet(folder / "rows [1].PARQUET", rows)
        return "rows [1].PARQUET"
    if form == "shards":
        parquet(folder / "rows/part-0.parquet", rows[:100])
        parquet(folder / "rows/part-1.parquet", rows[100:])
        (folder / "rows/_SUCCESS").touch()
        return "rows"
    if form == "saved":
        datasets.Dataset.from_list(rows).save_to_disk(folder / "saved", num_shards=2)
        datasets.load_from_disk(folder / "saved").map(lambda _: {"text": "left behind"})
        return "saved"
    parquet(folder / "repository/data/train-0.parquet", rows[:1])
    parquet(folder / "repository/data/test-0.parquet", rows)
    return "hf:repository:test"


def documents(path, folder, field="text", skipped=None):
    root = locate(path, folder)
    skipped = [] if skipped is None else skipped
    return list(filter(None, map("".join, read_documents(root, list_files(root, skipped), field, skipped, []))))


def pairs(path, folder):
    return [pair[1:] for pair in read_pairs(locate(path, folder), Fields(), [])]


@pytest.mark.parametrize("form", ["file", "shards", "saved", "repository"])
def test_each_form_gives_the_documents_and_the_pairs_of_json_lines(form, tmp_path):
    path = saved(form, tmp_path)
    lines = saved("lines", tmp_path)
    assert documents(path, tmp_path) == documents(lines, tmp_path)
    assert pairs(path, tmp_path) == pairs(lines, tmp_path) == [(f"{n:03}+1", str(n + 1), 5) for n in range(600)]


def test_chats_are_documents_and_pairs(tmp_path):
    turns = [{"role": "user", "content": "1+1"}, {"role": "assistant", "content": "2"}]
    path = saved("file", tmp_path, [{"messages": turns}])
    assert (documents(path, tmp_path), pairs(path, tmp_path)) == (["1+1\n\n2"], [("1+1", "2", 3)])


def test_a_missing_column_is_named_and_in_a_folder_its_file_is_skipped(tmp_path):
    with pytest.raises(lg.InputError, match=r'has no "txet"\. Set --field\. Did you mean "text"'):
        documents(saved("file", tmp_path), tmp_path, "txet")
    path = saved("shards", tmp_path)
    parquet(tmp_path / "rows/index.parquet", [{"id": 1}])
    skipped = []
    assert len(documents(path, tmp_path, skipped=skipped)) == 600
    assert skipped == ['index.parquet (no column "text")']
    with pytest.raises(lg.InputError, match=r'index\.parquet has no "prompt"'):
        pairs(path, tmp_path)


@pytest.mark.parametrize(("answer", "words"), [(None, "must be text or a number"), (2.0**60, "may have been rounded")])
def test_an_answer_that_is_unclear_is_refused(answer, words, tmp_path):
    with pytest.raises(lg.InputError, match=words):
        pairs(saved("file", tmp_path, [{"prompt": "1", "answer": answer}]), tmp_path)


def test_whole_numbers_that_were_saved_as_floats_are_whole(tmp_path):
    rows = [{"prompt": "1+1", "answer": 2.0}, {"prompt": "1/2", "answer": 0.5}]
    assert [pair[1] for pair in pairs(saved("file", tmp_path, rows), tmp_path)] == ["2", "0.5"]


def test_what_cannot_be_read_says_why(tmp_path):
    (tmp_path / "cut.parquet").write_bytes(b"PAR1")
    splits = {name: datasets.Dataset.from_list(ROWS[:2]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "both")
    saved("repository", tmp_path)
    for path, words in [
        ("cut.parquet", "cannot read .*cut.parquet"),
        ("both", "Name the folder of one"),
        ("hf:repository:tset", "Unknown split"),
        ("hf:a:b:c:d", "expected hf:NAME"),
    ]:
        with pytest.raises(lg.InputError, match=words):
            pairs(path, tmp_path)


@pytest.mark.usefixtures("blank_figures")
def test_a_study_trains_on_a_folder_of_pairs_and_notices_a_changed_shard(tmp_path):
    def run(form):
        task = f'[task]\nkind = "pairs"\npath = "{form}"\ntrain_length = 5\n[methods.a]\nencoding = "rope"\n'
        return lg.run(write_study(tmp_path, task), ["seeds=1"], out=tmp_path / "out" / form, device="cpu")

    assert csv_rows(run(saved("shards", tmp_path)).folder) == csv_rows(run(saved("lines", tmp_path)).folder)
    parquet(tmp_path / "rows/part-0.parquet", ROWS[:99])
    with pytest.raises(lg.InputError, match="different study"):
        run("rows")
