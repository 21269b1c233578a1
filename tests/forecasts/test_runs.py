import json
import math
import shutil

import numpy as np
import pytest
import torch

import lengthgen as lg
from lengthgen.model import Decoder
from lengthgen.runs.stored import StoredRun
from lengthgen.standins.trained import TrainedForecaster
from lengthgen.store.run_folder import RunFolder
from lengthgen.tasks import Sequences
from tests.support.commands import command, snapshot, write_study
from tests.support.studies import ADDITION

STUDY = {
    "seeds": 1,
    "task": {"kind": "text", "path": "sample", "train_length": 32},
    "model": {"layers": 1, "heads": 2, "width": 32, "feed_forward": 32},
    "train": {"steps": 300, "batch_size": 8, "learning_rate": 1e-2},
    "eval": {"lengths": [32, 256], "examples": 48},
    "methods": {
        "rope": {"encoding": "rope"},
        "window": {"encoding": "rope", "eval": {"pattern": "window"}},
        "none": {"encoding": "none", "seeds": 3, "train": {"steps": 2}},
        "table": {"encoding": {"kind": "learned", "size": 100}, "train": {"steps": 2}},
        "path": {"encoding": "path", "train": {"steps": 2}, "eval": {"lengths": [32]}},
    },
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return lg.run(STUDY, out=tmp_path_factory.mktemp("study"))


@pytest.fixture(scope="module")
def result(study):
    return lg.forecast(study.folder, [64, 256])


def test_the_intervals_hold_what_was_then_measured(study, result):
    measured = {(row["method"], row["length"]): row["value"] for row in study.rows if row["metric"] == "perplexity"}
    rows = {row["method"]: row for row in result.rows if row["length"] == 256}
    for name in ("rope", "window"):
        assert rows[name]["low"] < math.log(measured[name, 256] / measured[name, 32]) < rows[name]["high"]
    assert rows["rope"]["low"] > 0.1 > rows["window"]["high"]
    assert (result.breaks["rope"].symptom, result.breaks["window"].symptom) == ("loss_change", None)


def test_rope_fails_by_its_distances_and_no_positions_cannot(result):
    rope, none = (result.causes[name].shares["loss_change"] for name in ("rope", "none"))
    assert rope.gaps > 1.5 * abs(rope.weights)
    assert none.gaps == pytest.approx(0, abs=1e-6) and none.weights == pytest.approx(none.both, abs=1e-6) != 0


def test_a_window_of_the_training_length_has_no_more_keys_to_take_away(result):
    window = result.causes["window"].shares["loss_change"]
    assert window.gaps == window.both


def test_runs_that_never_learned_are_named(result):
    assert {notice.partition(":")[0] for notice in result.notices if "never learned" in notice} == {"none", "table"}


def test_a_run_breaks_by_its_own_tolerance(study):
    stored = StoredRun(RunFolder(study.folder / "runs/rope-seed0"), "rope", False)

    def symptom(tolerance):
        config = stored.method.eval.model_copy(update={"tolerance": tolerance})
        return TrainedForecaster(stored.predictor("cpu"), stored.task, config, 8).forecast([256]).breaks.symptom

    assert (symptom(0.1), symptom(100)) == ("loss_change", None)


def test_at_the_training_length_a_stand_in_is_the_window_itself_and_under_a_window_it_stays_so(study):
    stored = StoredRun(RunFolder(study.folder / "runs/rope-seed0"), "window", False)
    model = stored.predictor("cpu")
    forecaster = TrainedForecaster(model, stored.task, stored.method.eval, 8)
    windows = forecaster.windows.numpy()
    everywhere = np.ones(windows.shape, bool)
    real = model.predict(Sequences(windows, everywhere, everywhere), np.random.default_rng(0)).loss[:, -8:].mean(1)
    assert forecaster.read(32, 8).losses == pytest.approx(real, abs=1e-4)
    # RoPE reads only distances, and a window hides how many tokens lie before it.
    assert forecaster.read(256, 8).losses == pytest.approx(forecaster.read(4096, 8).losses, abs=1e-3)


def test_a_method_has_the_median_of_its_seeds(result):
    values = sorted(run.estimates[0].value for run in result.runs["none"].values())
    assert len(set(values)) == 3 and result.methods["none"].estimates[0].value == values[1]


def test_a_table_breaks_at_its_end_and_path_is_refused_by_name(study, result):
    assert (result.breaks["table"].symptom, list(result.methods["table"].out_of_range)) == ("out_of_range", [256])
    assert "table: takes at most 100 tokens" in repr(result)
    assert '"path" reads the tokens' in result.refused["path"]
    with pytest.raises(lg.InputError, match='"path" reads'):
        lg.forecast(study.folder, methods=["path"])


def test_no_pass_is_longer_than_training_and_the_study_is_left_as_it_is(study, monkeypatch):
    widths = set()
    embed = Decoder.embed
    monkeypatch.setattr(Decoder, "embed", lambda self, x, ids: widths.add(x.shape[1]) or embed(self, x, ids))
    before = snapshot(study.folder)
    result = lg.forecast(study.folder / "runs/rope-seed0", ["1e6"], examples=2)
    assert (widths, list(result.methods)) == ({32}, ["rope", "window"])
    assert snapshot(study.folder) == before
    assert "checked only up to 16 times" in repr(result)
    assert "checked only up to 16 times" in result.dump()["notices"][-1]


def test_the_command_prints_the_same_and_labels_all_that_it_writes(study, result, tmp_path):
    printed = json.loads(command("forecast", study.folder, "--lengths", "64,256", "--json").out)
    assert printed["rows"] == result.rows
    outcome = command("forecast", study.folder, "--methods", "rope,table", "--out", tmp_path)
    assert "breaks at about" in outcome.out and "The cause is" in outcome.out
    assert all("Forecast" in file.read_text() for file in [tmp_path / "forecast.html", *tmp_path.glob("tables/*")])
    assert len(list(tmp_path.glob("figures/forecast-*.pdf"))) == 3


def test_runs_of_one_name_get_a_default_folder_each(study, tmp_path, monkeypatch, blank_figures):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(study.folder, "copy")
    for folder in (study.folder, "copy", tmp_path / "copy"):
        assert command("forecast", f"{folder}/runs/table-seed0", "--lengths", 33, "--examples", 2).code == 0
    assert len(list(tmp_path.glob("out/forecast-table-seed0*/forecast.html"))) == 2


def test_a_source_that_is_no_folder_is_refused_and_not_looked_for_on_the_hub(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lengthgen.forecasts.pretrained.forecast_pretrained", lambda *_: pytest.fail("the hub"))
    shutil.copytree(study.folder, "out/mine")
    wrong = {
        "not a Linear": torch.nn.Linear(1, 1),
        "is a file": "out/mine/study.json",
        'no folder out/mien. Did you mean "out/mine"': "out/mien",
    }
    for message, source in wrong.items():
        with pytest.raises(lg.InputError, match=message):
            lg.forecast(source)


@pytest.mark.parametrize("name", ["forecast", "probe"])
def test_lengths_that_are_set_apart_by_a_space_are_told_to_take_a_comma(study, name):
    outcome = command(name, study.folder, "--lengths", 64, 128)
    assert (outcome.code, "'128' belongs to no flag. Put commas" in outcome.err) == (2, True)


def test_a_users_files_are_not_replaced(study, tmp_path):
    (tmp_path / "forecast.csv").write_text("mine")
    for folder in (tmp_path, study.folder):
        assert command("forecast", study.folder, "--out", folder).code == 2
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"methods": "rop"}, 'Did you mean "rope"'), ({"lengths": [16]}, "starts at 32"), ({"text": "a"}, "pretrained")],
)
def test_bad_input_is_refused(study, options, message):
    with pytest.raises(lg.InputError, match=message):
        lg.forecast(study.folder, **options)


def test_addition_is_refused(tmp_path, blank_figures):
    command("run", write_study(tmp_path, ADDITION), "seeds=1", "--out", tmp_path / "out")
    outcome = command("forecast", tmp_path / "out", "--json")
    assert (outcome.code, "only a model of text" in outcome.err) == (2, True)


def test_on_a_simulated_gpu(study, gpus):
    on_cpu, on_gpu = (lg.forecast(study.folder, 64, "rope", examples=2, device=name) for name in ("cpu", "cuda:1"))
    torch.testing.assert_close(on_gpu.rows[0]["value"], on_cpu.rows[0]["value"], atol=1e-4, rtol=0)
