"""Loading a stored run."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import lengthgen as lg
from lengthgen.store.run_folder import RunFolder
from tests.support.commands import EXAMPLES, command
from tests.support.pinned import STORED

pytestmark = pytest.mark.usefixtures("blank_figures")


def test_loading_never_unpickles(finished, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    run = RunFolder(shutil.copytree(finished[0] / "out/runs/rope-seed0", tmp_path / "run"))
    run.weights.write_bytes(pickle.dumps(Trap()))
    with pytest.raises(lg.InputError, match="is damaged"):
        lg.load(run.path)
    assert not (tmp_path / "sprung").exists()


def test_damaged_weights_are_noticed(finished, tmp_path):
    source = finished[0] / "out/runs/rope-seed0"
    shutil.copy(source / "config.json", tmp_path)
    (tmp_path / "weights.safetensors").write_bytes((source / "weights.safetensors").read_bytes()[:-9])
    with pytest.raises(lg.InputError, match="is damaged"):
        lg.load(tmp_path)


def test_load_applies_the_chosen_methods_evaluation(finished):
    plain, windowed = (lg.load(finished[0] / "out/runs/rope-seed0", method=name) for name in (None, "rope-window"))
    tokens, ids = plain.encode("653+49")
    assert plain(tokens).shape == (1, 13, 13)
    torch.testing.assert_close(plain(tokens, ids)[:, :4], windowed(tokens)[:, :4])
    assert not torch.allclose(plain(tokens)[:, 4:], windowed(tokens)[:, 4:])


def test_the_example_study_with_a_users_encoding(tmp_path):
    for name in ("addition.toml", "my_encoding.py"):
        shutil.copy(EXAMPLES / name, tmp_path)
    arguments = [
        "run",
        tmp_path / "addition.toml",
        "seeds=1",
        "train.steps=3",
        "eval.examples=2",
        "--out",
        tmp_path / "out",
    ]
    assert command(*arguments).code == 0
    run = tmp_path / "out/runs/mine-seed0"
    code, _, err = command("solve", run, "1+1")
    assert code == 2
    assert "--trust-code" in err
    wanted = lg.load(run, trust_code=True)(torch.arange(9)[None])

    source = tmp_path / "my_encoding.py"
    source.write_text(source.read_text().replace("distance.sqrt()", "distance"))
    assert "an earlier version of my_encoding.py" in command(*arguments).err
    torch.testing.assert_close(lg.load(run, trust_code=True)(torch.arange(9)[None]), wanted)


def test_python_values_for_sizes(finished):
    model = lg.load(finished[0] / "out/runs/rope-seed0")
    assert model.evaluate("20") == model.evaluate(np.int64(20), np.int32(6)) == model.evaluate(20)
    assert model.diagnose("4", np.int64(2)).examples == 2
    encoding = lg.encoding("t5", heads=np.int64(2), head_dim=np.int32(4), buckets=np.int64(8))
    pattern, cache = lg.pattern("window", size=np.int64(3)), lg.Cache(np.int64(5))
    assert lg.attend(*torch.ones(3, 1, 2, 5, 4), encoding, pattern, cache=cache, scale=np.float32(1)).mean() == 1
    assert lg.score_curve(encoding, np.int64(9)).scores.shape == (2, 9)


def test_a_model_left_in_training_mode_is_tested_without_dropout(tmp_path):
    lg.run(STORED / "format-1/study.toml", ["model.dropout=0.5", "train.steps=2"], out=tmp_path, methods="text")
    model = lg.load(tmp_path / "runs/text-seed0")
    assert (model.evaluate(8) == model.train().evaluate(8), model.training) == (True, True)


def test_autocast_and_inference_mode_change_no_result():
    model = lg.load(STORED / "format-1/out/runs/parity-seed0")
    wanted = model.certify(), model.diagnose(8, 2).resolution
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        assert (model.certify(), model.diagnose(8, 2).resolution) == wanted


def test_edited_weights_are_loaded_with_a_warning(finished, tmp_path, recwarn):
    run = RunFolder(shutil.copytree(finished[0] / "out/runs/rope-seed0", tmp_path / "run"))
    lg.load(run.path)
    assert [str(each.message) for each in recwarn if each.category is UserWarning] == []
    shutil.copy(finished[0] / "out/runs/rope-seed1" / run.weights.name, run.weights)
    with pytest.warns(UserWarning, match="not the file that this run's training made"):
        lg.load(run.path)


def test_a_wrong_answer_fails_and_warns(finished):
    run = finished[0] / "out/runs/rope-seed0"
    code, out, _ = command("solve", run, "987654+876543")
    assert (code, out == "1864197\n") == (1, False)
    with pytest.warns(UserWarning, match="the right answer is 1864197"):
        lg.load(run).solve("987654+876543")
