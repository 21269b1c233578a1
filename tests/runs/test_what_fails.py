"""The wrong examples of a run, their places, and the length at which it breaks."""

import csv
import json
from collections import Counter

import numpy as np
import pytest

import lengthgen as lg
from lengthgen.evaluation import DecoderPredictor
from lengthgen.evaluation.predictor import Prediction
from lengthgen.report import score_figures
from lengthgen.report.results import read_study_result
from lengthgen.store.folders import StudyFolder
from tests.support.commands import command, write_study
from tests.support.studies import csv_rows, write_books

pytestmark = pytest.mark.usefixtures("blank_figures")
COPY = 'lengths = [4, 30, 250]\n[task]\nkind = "copy"\ntrain_length = 4\n[methods.a]\nencoding = "rope"\n'


def wrong_from(place, monkeypatch):
    """Make every model right, but for the tokens of an answer from this place on. It ends each answer rightly."""

    def predict(self, sequences, rng):
        truth = sequences.tokens[:, 1:]
        is_wrong = (sequences.target[:, 1:].cumsum(1) >= place) & (truth != 0)
        return Prediction(np.zeros(truth.shape), np.where(is_wrong, 0, truth))

    monkeypatch.setattr(DecoderPredictor, "predict", predict)


def trained(folder, study, *changes):
    lg.run(write_study(folder, study), ["seeds=1", *changes], out=folder / "out", device="cpu")
    return folder / "out/runs/a-seed0"


def rows_of(file):
    return list(csv.DictReader(file.read_text("utf-8").splitlines()))


@pytest.mark.parametrize(
    ("place", "words"),
    [
        (4, "It fails at its training length, 4 "),
        (5, "It passes at 4 symbols, and fails at 5."),
        (30, "It passes at 29 symbols, and fails at 30."),
        (31, "It passes at 30 symbols, and fails at 31."),
        (178, "It passes at 177 symbols, and fails at 178."),
        (251, "It passes every test up to 250 "),
    ],
)
def test_the_search_finds_the_first_length_that_fails_and_adds_none_to_the_report(place, words, tmp_path, monkeypatch):
    wrong_from(place, monkeypatch)
    run = trained(tmp_path, COPY)
    before = csv_rows(tmp_path / "out")
    code, out, err = command("eval", run, "--find-break", "--lengths", "[30,250]")
    assert (code, words in out) == (0, True), out + err
    assert csv_rows(tmp_path / "out") == before


def test_the_search_ends_where_a_table_does(tmp_path, monkeypatch):
    predict = DecoderPredictor.predict

    def always_right(self, sequences, rng):
        return predict(self, sequences, rng)._replace(guess=sequences.tokens[:, 1:])

    monkeypatch.setattr(DecoderPredictor, "predict", always_right)
    run = trained(tmp_path, COPY.replace("rope", "learned"), "eval.lengths=[4,9]")
    assert (
        "passes at 9 symbols, and is out of range at 10." in command("eval", run, "--find-break", "--lengths", 50).out
    )


def test_the_search_skips_the_lengths_that_a_file_of_pairs_lacks(tmp_path, monkeypatch):
    wrong_from(13, monkeypatch)
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefgh"), size)) for size in (4, 7, 11, 16, 20) for _ in range(60)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps({"prompt": w, "answer": w}) + "\n" for w in words))
    run = trained(tmp_path, COPY.replace('"copy"', '"pairs"\npath = "pairs.jsonl"'), "eval.lengths=[4,20]")
    out = command("eval", run, "--find-break", "--lengths", 20).out
    assert ("passes at 11 " in out, "fails at 16." in out) == (True, True), out


def test_a_language_model_breaks_where_its_perplexity_rises_and_has_no_wrong_examples(tmp_path, monkeypatch):
    def predict(self, sequences, rng):
        size = sequences.tokens[:, 1:].shape
        return Prediction(np.full(size, 0.1 if size[1] <= 37 else 0.3), np.zeros(size, int))

    monkeypatch.setattr(DecoderPredictor, "predict", predict)
    write_books(tmp_path)
    run = trained(tmp_path, COPY.replace('"copy"', '"text"\npath = "books"'), "eval.lengths=[4,64]")
    assert "It passes at 37 tokens, and fails at 38." in command("eval", run, "--find-break", "--lengths", 64).out
    assert "no wrong examples" in command("eval", run, "--lengths", 4, "--mistakes", tmp_path / "wrong.csv").err


def test_the_file_has_each_wrong_example_in_full(tmp_path, monkeypatch):
    wrong_from(27, monkeypatch)
    run = trained(tmp_path, COPY)
    assert command("eval", run, "--lengths", "4,30", "--mistakes", tmp_path / "wrong.csv").code == 0
    rows = rows_of(tmp_path / "wrong.csv")
    assert {(row["method"], row["length"], row["first_wrong"], row["wrong_tokens"]) for row in rows} == {
        ("a", "30", "27", "4")
    }
    for row in rows:
        assert row["expected"] == row["prompt"].replace("=", "$")
        assert row["predicted"] == row["expected"][:26] + "$" * 5


@pytest.mark.parametrize(
    "task",
    ['"addition"', '"flip-flop"', '"mixture"\nparts = { x = "copy", y = "reverse" }'],
    ids=lambda text: text[1:5],
)
def test_the_file_has_as_many_examples_as_the_scores_count_wrong(task, tmp_path):
    run = trained(tmp_path, COPY.replace('"copy"', task), "eval.lengths=[4,8]", "eval.threshold=0.3", "train.steps=40")
    assert command("eval", run, "--lengths", "4,8", "--mistakes", tmp_path / "wrong.csv").code == 0
    scores = [row for row in csv_rows(tmp_path / "out") if row["metric"].startswith("exact_match")]
    wanted = Counter()
    for row in scores:
        if "mixture" not in task or "@" in row["metric"]:
            wanted[row["length"]] += round((1 - float(row["value"])) * int(row["examples"]))
    assert Counter(row["length"] for row in rows_of(tmp_path / "wrong.csv")) == wanted
    assert wanted.total()


def test_a_file_of_the_users_is_not_replaced(tmp_path):
    run = trained(tmp_path, COPY, "eval.lengths=[4]")
    (tmp_path / "mine.csv").write_text("mine")
    assert command("eval", run, "--lengths", 4, "--mistakes", tmp_path / "mine.csv").code == 2
    assert (tmp_path / "mine.csv").read_text() == "mine"


def test_the_figure_shows_from_which_place_the_tokens_are_wrong(tmp_path, monkeypatch):
    wrong_from(26, monkeypatch)
    trained(tmp_path, COPY)
    (method,) = read_study_result(StudyFolder(tmp_path / "out")).methods
    curves = score_figures._place_curves(method)
    assert curves[30] == (list(range(1, 31)), [1] * 25 + [0] * 5)
    assert curves[250].x[7:10] == [23, 26, 29]  # in groups of three
    assert curves[250].y[7:10] == pytest.approx([1, 1 / 3, 0])
    assert "accuracy_by_place" in (tmp_path / "out/report.html").read_text("utf-8")
