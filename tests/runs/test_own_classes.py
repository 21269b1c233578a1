"""A pattern, an ID scheme, a weighting, a block and a model of the user's: in a study, and under `check`."""

import shutil

import pytest
import torch

import lengthgen as lg
from tests.support.commands import EXAMPLES, command, write_study

KINDS = {
    "pattern": "my_pattern.py:Dilated",
    "ids": "my_ids.py:Cyclic",
    "weighting": "my_weighting.py:Sigmoid",
    "model.block": "my_block.py:Parallel",
    "model": "my_model.py:Recurrent",
}
TASK = 'lengths = [4, 8]\ndiagnostics = true\ndiagnostic_examples = 2\n[task]\nkind = "parity"\ntrain_length = 4\n'
FAULTY = """
import numpy as np
import torch
import lengthgen as lg

class Strict(lg.Pattern):
    def allows(self, tile):
        return tile.distance > 0

class LastKeys(lg.Pattern):
    def allows(self, tile):
        return tile.is_own | (tile.keys.index[:, None] >= tile.keys.index.max() - 3)

class OverAllKeys(lg.Weighting):
    def weigh(self, scores, visible, tile):
        return scores.relu() / scores.shape[-1]

class NextToken(lg.IdScheme):
    def assign(self, layout, rng, training):
        return np.roll(layout.tokens, -1, 1)
    def highest(self, bounds, training):
        return 50

class NotRising(lg.IdScheme):
    rising = True
    def assign(self, layout, rng, training):
        return np.arange(layout.real.shape[1])[None] // 2

class Countdown(lg.IdScheme):
    def assign(self, layout, rng, training):
        return layout.real[:, ::-1].cumsum(1)[:, ::-1]

class Centred(lg.Block):
    def __init__(self, config, shape):
        super().__init__(config, shape)
        self.gate = torch.nn.Parameter(torch.zeros(()))
    def forward(self, x, attend):
        return x + self.gate * x.roll(-1, 1)

class AcrossRows(lg.Model):
    def forward(self, x, ids, attend):
        return x + x.mean(0)

class Shuffled(lg.IdScheme):
    def __init__(self, config):
        super().__init__(config)
        self.order = np.random.permutation(500)
    def assign(self, layout, rng, training):
        return self.order[None, : layout.real.shape[1]]

class ByLayer(lg.Pattern):
    def allows(self, tile):
        return tile.distance < 2 + tile.layer

class Temperature(lg.Weighting):
    def __init__(self, config, shape):
        super().__init__(config, shape)
        self.gain = torch.nn.Parameter(torch.ones(()))
    def weigh(self, scores, visible, tile):
        return (scores * self.gain).softmax(-1)

class Patches(lg.Block):
    def forward(self, x, attend):
        ends = (torch.arange(x.shape[1]) % 32 == 31)[:, None]
        return x + ends * torch.nn.functional.pad(x[:, 1:], (0, 0, 0, 1))

class FirstLayerOnly(lg.Model):
    def forward(self, x, ids, attend):
        return attend(*[x.unflatten(-1, (self.shape.heads, -1)).transpose(1, 2)] * 3).transpose(1, 2).flatten(2)

class NumpyStart(lg.Block):
    def __init__(self, config, shape):
        super().__init__(config, shape)
        self.gain = torch.nn.Parameter(torch.tensor(np.random.rand()))

class Hybrid(lg.Block):
    "It is sound: a causal convolution by Fourier transform with a complex weight, and attention in the third layer."
    def __init__(self, config, shape):
        super().__init__(config, shape)
        self.depth = torch.linspace(0, 1, shape.layers)[shape.layer].item()
        self.decay = torch.nn.Parameter(torch.tensor(-0.1 + 1j))
    def forward(self, x, attend):
        n = x.shape[1]
        if self.depth == 1:
            return x + FirstLayerOnly.forward(self, x, None, attend)
        kernel = torch.fft.rfft((self.decay * torch.arange(n)).exp().real, 2 * n)
        return x + torch.fft.irfft(torch.fft.rfft(x, 2 * n, 1) * kernel[:, None], 2 * n, 1)[:, :n]

class Looped(lg.Model):
    class Config(lg.Spec):
        loops: int = 3
    def forward(self, x, ids, attend):
        return x

class Unseeded(lg.Task):
    symbols = "01"
    def example(self, rng, length):
        return lg.Example("".join(np.random.default_rng().choice(list("01"), length)), "1")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    (tmp_path / "faulty.py").write_text(FAULTY)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_study_of_all_of_them(folder, blank_figures):
    """The recurrent model learns, each is loaded from its run's own copy, and a change to any file is noticed."""
    methods = "".join(f'[methods.{key.split(".")[-1]}]\n{key} = "{kind}"\n' for key, kind in KINDS.items())
    study = write_study(folder, TASK + methods + "train = { steps = 300, batch_size = 32, learning_rate = 2e-2 }")
    changes = ["seeds=1", "task.kind=majority", "task.alphabet=2", "methods.ids.encoding=learned"]
    results = lg.run(study, changes, out=folder / "out")
    found = {(row["method"], row["length"], row["metric"]): row["value"] for row in results.rows}
    assert not results.failures and found["model", 4, "exact_match"] == 1 and found["model", 8, "receptive_field"] > 1
    assert ("model", 8, "resolution") not in found and ("block", 8, "resolution") in found
    for key, kind in KINDS.items():
        name, file = key.split(".")[-1], folder / kind.partition(":")[0]
        with pytest.raises(lg.InputError, match=f"uses code from {file.name}"):
            lg.load(run := folder / f"out/runs/{name}-seed0")
        file.write_text(file.read_text() + "CHANGED = True\n")
        with pytest.raises(lg.InputError, match=f"an earlier version of {file.name}"):
            lg.run(study, changes, out=folder / "out", methods=[name])
        file.unlink()
        model = lg.load(run, trust_code=True)
        assert model.evaluate(8)["token_accuracy"] == found[name, 8, "token_accuracy"]
        assert name != "model" or [model.solve(bits) for bits in ("011", "100")] == ["1", "0"]
        shutil.copy(EXAMPLES / file.name, file)


def test_the_report_of_a_model_without_attention(folder):
    study = write_study(folder, TASK + '[methods.gru]\nmodel = { kind = "my_model.py:Recurrent", qk_norm = true }')
    outcome = command("run", study, "seeds=1", "model.init_std=0.1", "--out", "out")
    assert outcome.code == 0 and "does not take feed_forward, qk_norm" in (said := " ".join(outcome.err.split()))
    assert "model.init_std reaches only the output head" in said
    figures = {file.stem for file in (folder / "out/figures").iterdir()}
    assert "receptive_field" in figures and "entropy" not in figures
    assert command("diagnose", "out/runs/gru-seed0", "--trust-code").code == 0


def test_a_hybrid_that_is_sound_runs_under_a_scaling_that_follows_the_length(folder, blank_figures):
    method = '[methods.a]\nencoding = "rope"\neval.encoding.scaling = "linear"\nmodel.block = "faulty.py:Hybrid"\n'
    study = write_study(folder, TASK + method + '[methods.b]\nmodel = { kind = "faulty.py:Looped", width = 25 }')
    assert not lg.run(study, ["seeds=1", "model.layers=3", "eval.lengths=[4,100]"], out="out").failures
    hybrid, looped = (lg.load(f"out/runs/{name}-seed0", trust_code=True) for name in "ab")
    assert hybrid.diagnose(8, 2).layers == (3,) and looped._decoder.config.loops == 1


def test_a_block_gets_the_methods_attention_and_the_keys_that_it_declares(folder, blank_figures):
    method = '[methods.a]\nencoding = "alibi"\npattern = { kind = "window", size = 2 }\n'
    lg.run(write_study(folder, TASK + method + 'model.block = "my_block.py:Parallel"'), ["seeds=1"], out="out")
    model = lg.load("out/runs/a-seed0", trust_code=True)
    decoder, (tokens, _) = model._decoder, model.encode("01101")
    alibi, window = lg.encoding("alibi", heads=2, head_dim=8), lg.pattern("window", size=2)
    wanted = decoder.blocks[0](decoder.tokens(tokens), lambda q, k, v, hidden: lg.attend(q, k, v, alibi, window))
    torch.testing.assert_close(model(tokens), decoder.head(decoder.final_norm(wanted)))
    assert decoder.blocks[0].feed[0].out_features == 16


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["pattern=faulty.py:Strict"], "a query sees no key"),
        (["pattern=faulty.py:LastKeys"], 'fails the check "cache"'),
        (["per_layer=[{weighting = 'faulty.py:OverAllKeys'}]"], 'fails the check "cache"'),
        (["ids=faulty.py:NextToken"], 'fails the check "causality"'),
        (["model.block=faulty.py:Centred"], 'fails the check "causality"'),
        (["model=faulty.py:AcrossRows"], 'fails the check "padding"'),
        (["ids=faulty.py:Shuffled"], 'fails the check "state"'),
        (["weighting=faulty.py:Temperature"], 'fails the check "gradients"'),
        (["model.block=faulty.py:Patches", "eval.lengths=[50]"], 'fails the check "every token"'),
        (["model.block=faulty.py:NumpyStart"], "starts at other values for the same seed"),
        (["model={kind='faulty.py:FirstLayerOnly', layers=2}", "per_layer=[{}, {encoding='t5'}]"], "for layer 1"),
        (["model=my_model.py:Recurrent", "methods.a.encoding=rope"], "it never calls attend"),
        (["model=my_model.py:Recurrent", "model.dropuot=0.1"], 'model.dropuot: unknown key. Did you mean "dropout"'),
        (["model=my_model.py:Recurrent", "train.stack=2"], "train.stack: cannot be used"),
        (["model.block=gru"], "model.block: expected a class of your own"),
        (["methods.a.encoding=my_weighting.py:Sigmoid"], "is a weighting"),
    ],
)
def test_a_study_refuses_faults(changes, message, folder):
    outcome = command("run", write_study(folder, TASK + "[methods.a]\n"), *changes, "--out", "out")
    assert outcome.code == 2 and message in " ".join(outcome.err.split()) and not (folder / "out").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        *([kind] for kind in KINDS.values() if "weighting" not in kind),
        ["my_task.py:Highest"],
        ["my_weighting.py:Sigmoid", "--pattern", "my_pattern.py:Dilated"],
        ["my_block.py:Parallel", "feed_forward=8", "--pattern", "{kind = 'window', sinks = 1}"],
        ["coupled"],
    ],
    ids=" ".join,
)
def test_check_passes_the_examples(arguments, folder):
    code, out, err = command("check", *arguments)
    assert (code, err) == (0, "") and " ok " in out
    assert all(len(file.read_text().splitlines()) < 30 for file in folder.glob("my_[pimwb]*.py"))


@pytest.mark.parametrize(
    ("arguments", "failed"),
    [
        (["LastKeys"], "tiling"),
        (["OverAllKeys", "--pattern", "causal"], "tiling"),
        (["NextToken"], "causality"),
        (["NotRising"], "declarations"),
        (["Centred"], "causality"),
        (["Patches"], "every token"),
        (["ByLayer"], "causality"),
        (["AcrossRows"], "padding"),
        (["Unseeded"], "examples"),
    ],
)
def test_check_catches_faults(arguments, failed, folder):
    code, out, _ = command("check", f"faulty.py:{arguments[0]}", *arguments[1:])
    assert code == 1 and "FAILED" in next(line for line in out.splitlines() if line.startswith(failed))


def test_ids_that_tell_where_the_response_ends_get_a_warning(folder):
    assert "depend on the length of the response" in " ".join(command("check", "faulty.py:Countdown").err.split())
