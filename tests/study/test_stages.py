"""From a study file to a folder of results."""

import shutil

import numpy as np
import pytest

import lengthgen as lg
from lengthgen.report.results import read_study_result
from lengthgen.study import stages
from tests.support.commands import command, write_study
from tests.support.studies import ADDITION, TEXT, csv_rows, write_books


def test_what_a_study_stores(finished):
    folder, outcome = finished
    table = csv_rows(folder / "out")
    assert ",".join(table[0]) == "method,init_seed,data_seed,run,length,second_length,metric,value,examples"
    assert {(row["method"], row["run"]) for row in table if row["init_seed"] == "1"} == {
        ("rope", "runs/rope-seed1"),
        ("rope-window", "runs/rope-seed1"),
        ("short-table", "runs/short-table-seed1"),
    }
    assert [(row["length"], row["metric"]) for row in table if row["method"] == "short-table"][:4] == [
        ("3", "exact_match"),
        ("3", "token_accuracy"),
        ("3", "exact_match_hard"),
        ("6", "out_of_range"),
    ]
    assert len(list((folder / "out/runs").iterdir())) == 4
    assert {"exact_match.svg", "exact_match.pdf", "training.pdf"} <= {
        file.name for file in (folder / "out/figures").iterdir()
    }
    assert "out of range" in outcome.out
    assert "never learned: 2" in outcome.out
    assert "4 runs to do" in outcome.err
    assert "4 done" in command("status", folder / "out").out


def test_a_text_study_on_a_folder(tmp_path):
    write_books(tmp_path)
    file, out = write_study(tmp_path, TEXT), tmp_path / "out"
    results = lg.run(file, {"seeds": [0]}, out=out, device="cpu")
    scores = {(row["method"], row["length"]): row["value"] for row in results.rows if row["metric"] == "perplexity"}
    assert scores["rope", 8] == scores["scaled", 8]  # the same targets, and no scaling within the training length
    assert command("eval", out / "runs/rope-seed0", "--lengths", "16", "--method", "rope").code == 0
    at_16 = [row["value"] for row in csv_rows(out) if (row["length"], row["metric"]) == ("16", "perplexity")]
    assert len(set(at_16)) == 2
    assert (out / "positions.csv").exists()

    before = csv_rows(out)
    assert "stay out of the report" in command("eval", out / "runs/rope-seed0", "--lengths", "64").err
    assert csv_rows(out) == before
    alone = shutil.copytree(out / "runs/rope-seed0", tmp_path / "alone")
    assert lg.load(alone).evaluate(32)["perplexity"] == pytest.approx(scores["rope", 32])
    assert command("solve", alone, "1+1").code == 2

    (tmp_path / "books/0.txt").write_text("Another book. " * 30)
    assert "corpus that has changed" in command("run", file, "--out", out).err
    with pytest.raises(lg.InputError, match="has changed"):
        lg.load(alone).evaluate(8)
    assert lg.load(out / "runs/rope-seed0").evaluate(32)["perplexity"] == pytest.approx(scores["rope", 32])


def test_very_long_tests_use_fewer_examples_and_say_so(tmp_path, blank_figures):
    results = lg.run(
        write_study(tmp_path, ADDITION), ["seeds=1", "eval.token_budget=60"], out=tmp_path / "out", methods=["rope"]
    )
    assert {(row["length"], row["examples"]) for row in results.rows} == {(3, 4), (6, 2)}


def test_the_folder_stays_locked_until_the_report_is_written(study, monkeypatch):
    seen = []

    def publish(folder):
        monkeypatch.undo()
        seen.append(command("run", study / "study.toml", "--out", folder.path).err)
        return read_study_result(folder)

    monkeypatch.setattr(stages, "publish_study", publish)
    lg.run(study / "study.toml", out=study / "out")
    assert "another lengthgen command is working" in seen[-1]


def test_a_study_as_a_dict_with_numpys_numbers(tmp_path, blank_figures):
    def study(number, numbers):
        return {
            "seeds": numbers([3]),
            "task": {"kind": "copy", "train_length": number(2)},
            "model": {"layers": number(1), "width": number(8)},
            "train": {"steps": number(2)},
            "methods": {"a": {"encoding": "rope", "sweep": {"model.heads": numbers([1, 2])}}},
        }

    changes = {"eval.lengths": (np.int32(2), np.int64(5)), "train.learning_rate": np.float32(0.5), "eval.examples": 4}
    found = lg.run(study(np.int64, np.array), changes, out=tmp_path / "numpy", jobs=np.int64(1))
    wanted = lg.run(
        study(int, list), ["eval.lengths=2,5", "train.learning_rate=0.5", "eval.examples=4"], out=tmp_path / "plain"
    )
    assert found.rows == wanted.rows != []
    with pytest.raises(lg.InputError, match="at most 100,000"):
        lg.run(study(int, list), {"seeds": range(10**12)}, out=tmp_path / "none")
