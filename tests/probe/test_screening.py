"""How a probe picks its finalists, and which long passes it leaves out."""

import csv
import json
import shutil
from dataclasses import replace

import pytest

import lengthgen as lg
from lengthgen.config.registry import built_in_kind
from lengthgen.pretrained.predictor import ContextReader
from lengthgen.probe import plan, runner
from lengthgen.probe.measures import forecast, loss
from lengthgen.probe.quizzes.quiz import InformativeQuestions
from lengthgen.probe.report import tables
from lengthgen.store.forecast_records import Estimate
from lengthgen.store.probe_folder import ForecastValues
from tests.support.probes import probe_rows, probe_values, read_probe, run_probe, save_model
from tests.support.tiny_models import TRAINED

pytestmark = pytest.mark.usefixtures("blank_figures")

LOSS = ["--lengths", "32,64,128", "--documents", 3, "--measure", "loss"]


@pytest.fixture
def taken(monkeypatch):
    """The place of each measurement that a probe takes."""
    places, take = [], runner._take
    monkeypatch.setattr(runner, "_take", lambda item, title: places.append(item.place) or take(item, title))
    return places


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A model in whose stand-ins some codes fit."""
    return save_model(tmp_path_factory.mktemp("roomy"), "llama", num_hidden_layers=1, max_position_embeddings=256)


def foretell(monkeypatch, told):
    """Give each method in `told` its change in loss and its recall, and all others a loss that is not finite."""

    def made_up(_, method, length):
        pairs = zip(("loss_change", "recall"), told.get(built_in_kind(method), ()), strict=False)
        return ForecastValues([Estimate(length, metric, value, value, value) for metric, value in pairs])

    monkeypatch.setattr(forecast, "_forecast", made_up)


def test_only_the_finalists_meet_a_long_input_and_a_forecast_is_named_as_one(llama, texts, tmp_path, taken):
    code, shown, _ = run_probe(llama, texts, tmp_path, *LOSS)
    probe = read_probe(tmp_path)
    assert (code, len(probe.extensions) in (2, 3)) == (0, True)
    assert {place.method for place in taken if place.measure != "forecast"} <= set(probe.methods)
    for text in (shown, (tmp_path / "report.html").read_text()):
        assert "Screening by forecast" in text
        assert "from short stand-ins, and not measured" in " ".join(text.split())
    with (tmp_path / "results.csv").open() as file:
        others = {row["metric"] for row in csv.DictReader(file) if row["method"] not in probe.methods}
    assert others == {"forecast_loss_change", "forecast_loss_change_low", "forecast_loss_change_high"}


def test_the_forecast_is_that_of_the_forecast_command(roomy, tmp_path, texts):
    """One document has just one stand-in's text, and a probe's screening has that text over and over."""
    text = (texts / "0.txt").read_text()[:256]
    (tmp_path / "short.txt").write_text(text)
    (tmp_path / "long.txt").write_text(((text * 2) + "a") * 3)
    asked = ["--lengths", 512, "--documents", 1, "--measure", "loss"]
    assert run_probe(roomy, tmp_path / "long.txt", tmp_path / "out", *asked).code == 0
    rows = lg.forecast(str(roomy), [512], ["yarn", "rerope"], text=str(tmp_path / "short.txt"), device="cpu").rows
    assert len(rows) == 4
    for row in rows:
        for end, column in (("", "value"), ("_low", "low"), ("_high", "high")):
            found = probe_values(tmp_path / "out", f"forecast_{row['metric']}{end}")
            assert found[row["method"], 512] == pytest.approx(row[column], abs=1e-5)


@pytest.mark.parametrize(
    ("told", "measure", "finalists"),
    [
        ({"rerope": (0.1, 0.9), "ntk": (0.1, 0.7), "yarn": (0, 0.6)}, "recall", {"rerope", "ntk"}),
        ({"rerope": (0.1, 0.9), "ntk": (0.1, 0.9), "yarn": (0.2, 0.86)}, "recall", {"rerope", "ntk", "yarn"}),
        ({"rerope": (0.1, 0.9), "ntk": (0.1, 0.9), "yarn": (0.4, 0.9)}, "recall", {"rerope", "ntk"}),
        ({"sinks": (0, 0), "window": (0.1, 0), "yarn": (0.5, 0), "ntk": (0.6, 0)}, "recall", {"sinks", "yarn", "ntk"}),
        (
            {"rerope": (0.2, 0.9), "ntk": (0, 0), "yarn": (0.1, 0), "linear": (0.15, 0)},
            "loss",
            {"ntk", "yarn", "linear"},
        ),
    ],
    ids=["a third behind", "a close third", "a third that is not fluent", "two see all", "by loss alone"],
)
def test_the_finalists_follow_from_the_forecast(told, measure, finalists, roomy, texts, tmp_path, monkeypatch):
    foretell(monkeypatch, told)
    monkeypatch.setattr(runner.RecallMeasure, "in_full", lambda *_: [])
    assert run_probe(roomy, texts, tmp_path, "--lengths", 512, "--documents", 1, "--measure", measure).code == 0
    assert set(read_probe(tmp_path).extensions) == finalists
    assert not probe_rows(tmp_path, "out_of_range")


def test_a_forecast_is_reused_until_its_revision_is_raised(llama, texts, tmp_path, taken, monkeypatch):
    assert run_probe(llama, texts, tmp_path, *LOSS).code == 0
    taken.clear()
    assert (run_probe(llama, texts, tmp_path, *LOSS).code, taken) == (0, [])
    monkeypatch.setattr(forecast, "REVISION", forecast.REVISION + 1)
    assert run_probe(llama, texts, tmp_path, *LOSS).code == 0
    assert [place.measure for place in taken] == ["forecast"] * 11


def test_truncation_is_measured_on_every_passage_even_if_it_collapses(llama, texts, tmp_path, monkeypatch):
    def by_length(predictor, passage, bos, length, *others):
        return replace(measured(predictor, passage, bos, length, *others), loss=float(length))

    measured = loss.passage_loss
    monkeypatch.setattr(loss, "passage_loss", by_length)
    foretell(monkeypatch, {"yarn": (0,), "ntk": (0,)})
    assert run_probe(llama, texts, tmp_path, *LOSS, "truncate.size=100").code == 0
    probe = read_probe(tmp_path)
    assert (probe.losses("stock", 128), probe.losses("truncate", 128)) == ([128] * 2, [100] * 3)


def test_a_truncation_that_cuts_nothing_takes_no_pass_of_its_own(llama, texts, tmp_path):
    asked = ["--methods", "stock", "--lengths", TRAINED, "--documents", 3, "--measure", "loss"]
    assert run_probe(llama, texts, tmp_path, *asked).code == 0
    stored = [json.loads(file.read_text()) for file in (tmp_path / "measurements").iterdir()]
    assert [each["settings"]["measure"] for each in stored].count("loss") == 3
    probe = read_probe(tmp_path)
    assert probe.losses("truncate", TRAINED) == probe.losses("stock", TRAINED)


def test_the_speed_of_decoding_rests_on_many_steps(llama, texts, tmp_path, monkeypatch):
    """The model's every token ends its answer."""

    def noting(self, method, context, *others):
        self.ends = range(258)
        replies = ask(self, method, context, *others)
        timed.add((len(context) > 300, len(replies.step_seconds)))
        return replies

    timed, ask = set(), ContextReader.ask
    monkeypatch.setattr(ContextReader, "ask", noting)
    monkeypatch.setattr(InformativeQuestions, "find", lambda short, _: InformativeQuestions({"keys"}, {"early-0-1"}))
    asked = ["--lengths", "256,512", "--train-length", 512, "--quick", "--measure", "recall"]
    assert run_probe(llama, texts, tmp_path, *asked).code == 0
    assert timed == {(False, 0), (True, 16)}


def test_named_methods_are_not_screened(llama, texts, tmp_path, taken):
    assert run_probe(llama, texts, tmp_path, *LOSS, "--methods", "yarn,sinks").code == 0
    assert {place.measure for place in taken} == {"loss", "key_tokens"}


@pytest.mark.parametrize(
    ("family", "trained", "reason"), [("lfm2", 256, "mix tokens outside attention"), ("llama", 200, "no codes fit")]
)
def test_a_model_without_a_stand_in_is_screened_on_long_inputs(family, trained, reason, texts, tmp_path, monkeypatch):
    monkeypatch.setattr(runner.RecallMeasure, "in_full", lambda *_: [])
    model = save_model(tmp_path / "model", family, max_position_embeddings=trained)
    code, shown, err = run_probe(model, texts, tmp_path / "out", "--lengths", 300, "--documents", 1)
    assert (code, reason in err, "forecast" in shown) == (0, True, False), err
    probe = read_probe(tmp_path / "out")
    losses = {row[0]: float(row[1]) for row in tables.screening(probe).rows}
    assert len(losses) == 11
    assert min(losses[name] for name in probe.extensions) == min(losses.values())


def test_a_folder_that_was_screened_on_long_inputs_goes_on_so(llama, texts, tmp_path, taken, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(plan, "EDITION", 2)
        assert run_probe(llama, texts, tmp_path / "whole", *LOSS).code == 0
    killed = shutil.copytree(tmp_path / "whole", tmp_path / "killed")
    lost = sorted((killed / "measurements").iterdir())[::3]
    for file in lost:
        file.unlink()
    taken.clear()
    assert run_probe(llama, texts, killed, *LOSS).code == 0
    assert len(taken) == len(lost)
    assert (killed / "results.csv").read_bytes() == (tmp_path / "whole/results.csv").read_bytes()
    probe = read_probe(killed)
    assert (len(probe.extensions), len(tables.screening(probe).rows)) == (3, 11)
    assert {row["examples"] for row in probe_rows(killed, "loss")} == {"3"}
    assert len(probe_rows(killed, "loss")) == 5 * 3


@pytest.mark.parametrize(("rise", "passages"), [(9, 2), (0, 3)])
def test_a_method_that_collapses_is_measured_on_two_passages(rise, passages, llama, texts, tmp_path, monkeypatch):
    def risen(predictor, passage, bos, length, *others):
        found = measured(predictor, passage, bos, length, *others)
        found.loss = 5 + rise * (built_in_kind(predictor.method) == "stock" and length > TRAINED)
        return found

    measured = loss.passage_loss
    monkeypatch.setattr(loss, "passage_loss", risen)
    foretell(monkeypatch, {"yarn": (0,), "ntk": (0,)})
    code, shown, _ = run_probe(llama, texts, tmp_path, *LOSS)
    counts = {(row["method"], int(row["length"])): int(row["examples"]) for row in probe_rows(tmp_path, "loss")}
    assert [counts.pop(("stock", length)) for length in (64, 128)] == [passages] * 2
    assert (code, set(counts.values())) == (0, {3})
    assert ("14.000*" in shown, "A star marks" in " ".join(shown.split())) == (bool(rise), bool(rise))
    assert probe_values(tmp_path, "gain_over_truncation")["stock", 128] == -rise
    assert tables.losses(read_probe(tmp_path)).rows[0][-1] == ("-9.000*" if rise else "+0.000 (+0.000 to +0.000)")

    # A finalist has no loss between the trained length and the longest, until it is named.
    assert tables.losses(read_probe(tmp_path)).rows[-1][:5] == ["yarn", "5.000", "–", "5.000", "128"]
    assert run_probe(llama, texts, tmp_path, "--methods", "ntk,yarn").code == 0
    assert [row["examples"] for row in probe_rows(tmp_path, "loss")] == ["3"] * 9
