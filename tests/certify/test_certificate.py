"""The certifier, on really trained models."""

import hashlib
import json
import random
import shutil

import pytest
from safetensors.torch import load_file, save_file

import lengthgen as lg
from tests.support.commands import EXAMPLES, command, write_study
from tests.support.pinned import STORED

pytestmark = [pytest.mark.xdist_group("adder"), pytest.mark.usefixtures("blank_figures")]


@pytest.fixture(scope="module")
def adder(tmp_path_factory):
    """One seed of the certified-addition recipe, really trained."""
    out = tmp_path_factory.mktemp("adder")
    lg.run("certified-addition", ["seeds=[0]", "eval.lengths=[10,100]"], out=out, device="cpu")
    return out / "runs" / "local-coupling-seed0"


def test_the_adder_is_certified(adder):
    code, out, _ = command("certify", adder)
    certificate = json.loads((adder / "certificate.json").read_text())
    assert (code, certificate["certified"]) == (0, True)
    assert out.startswith("Certified.")
    assert certificate["weights_sha256"] == hashlib.sha256((adder / "weights.safetensors").read_bytes()).hexdigest()
    assert certificate["smallest_margin"] > certificate["required_margin"] >= 1000 * certificate["rounding"] > 0
    assert "certified for every length" in (adder.parent.parent / "report.html").read_text()


def test_solve_against_pythons_integers(adder):
    rng = random.Random(0)
    a, b = rng.getrandbits(15_000), rng.getrandbits(9_000)  # past Python's limit of 4,300 digits
    assert command("solve", adder, "-", stdin=f"{a:,} + {b} =\r\n".encode("utf-8-sig")) == (0, f"{a + b}\n", "")
    model = lg.load(adder)
    for a, b in [(0, 0), (653, 49), (10**300 - 1, 1), (5, 10**50)]:
        assert model.solve(f"{a}+{b}") == str(a + b)
    assert command("solve", adder, "653", "+", "49").out == "702\n"
    code, out, err = command("solve", adder, "-5+3")
    assert (code, out) == (2, "")
    assert "whole numbers of 0 or more" in err


def test_teacher_forcing_on_a_long_sum(adder):
    assert lg.load(adder).evaluate(30_000, examples=1) == {"exact_match": 1, "token_accuracy": 1, "exact_match_hard": 1}


def counterexample(run):
    code, out, _ = command("certify", run)
    assert code == 1
    found = dict(line.replace(" ", "").split(":") for line in out.splitlines()[1:4])
    assert found["expected"] != found["decoded"]
    return found


def test_an_undertrained_model_is_rejected_with_a_real_counterexample(tmp_path):
    results = lg.run("certified-addition", ["seeds=[0]", "train.steps=150", "eval.lengths=[10]"], out=tmp_path)
    assert [row["value"] for row in results.rows if row["metric"] == "certified"] == [0]
    run = tmp_path / "runs/local-coupling-seed0"
    found = counterexample(run)
    total = sum(map(int, found["problem"].split("+")))
    assert int(found["expected"][-2::-1]) == total
    assert len(found["problem"]) < 10
    assert "not certified" in (tmp_path / "report.html").read_text()
    assert lg.load(run).certify()["counterexample"] == found


def test_a_model_without_the_bos_sink_is_rejected(tmp_path):
    changes = ["seeds=[0]", "methods.local-coupling.pattern.sinks=0", "eval.lengths=[10]", "train.steps=1200"]
    changes.append("eval.certify=false")  # the command below certifies
    results = lg.run("certified-addition", changes, out=tmp_path)
    assert next(row["value"] for row in results.rows if row["metric"] == "exact_match") > 0.8
    counterexample(tmp_path / "runs/local-coupling-seed0")


def test_a_margin_near_rounding_is_not_enough(adder, tmp_path):
    run = shutil.copytree(adder, tmp_path / "run")
    weights = load_file(adder / "weights.safetensors")
    weights["head.weight"] *= 1e-4
    save_file(weights, run / "weights.safetensors")
    code, out, _ = command("certify", run)
    assert code == 1
    assert "by too little" in out


@pytest.mark.parametrize("kind", ["copy", "reverse", "parity", "multiplication"])
def test_the_other_recipes_are_certified(tmp_path, kind):
    results = lg.run(f"certified-{kind}", ["seeds=[0]", "eval.lengths=[100]"], out=tmp_path, device="cpu")
    assert {row["value"] for row in results.rows} == {1}
    problem, answer = {"copy": ("0071", "0071"), "reverse": ("0071", "1700"), "parity": ("1 1 1 0", "1")}.get(
        kind, ("7 × 1,653", "11571")
    )
    assert lg.load(tmp_path / "runs/local-coupling-seed0").solve(problem) == answer


def test_a_users_task_opts_in_and_a_false_machine_is_caught(tmp_path):
    source = (EXAMPLES / "my_task.py").read_text()
    source += """

class Partial(Highest):
    def columns(self):
        machine = HighestColumns()
        machine.after = lambda state: [c for c in HighestColumns().after(state) if c.given != "7"]
        return machine

class Wrong(Highest):
    def columns(self):
        machine = HighestColumns()
        machine.after = lambda state: [lg.Column(digit, digit, digit) for digit in "0123456789"]
        return machine

class Unscored(Highest):
    def parse(self, problem):
        example = super().parse(problem)
        return lg.Example(example.prompt, example.response, example.ids, [True] * len(example.response))
"""
    (tmp_path / "my_task.py").write_text(source)
    text = """seeds = [0]
ids = "coupled"
encoding = "offset-table"
pattern = "id-window"
model = { layers = 1, width = 32 }
train = { steps = 400, batch_size = 32, learning_rate = 1e-2 }
eval = { certify = true, examples = 5 }
"""
    text += "".join(f'[methods.{name}]\ntask = "my_task.py:{name}"\n' for name in ("Highest", "Partial", "Wrong"))
    text += "train.steps = 1\n"  # Wrong is caught before the model matters
    text += '[methods.Unscored]\ntask = "my_task.py:Unscored"\ntrain.steps = 1'
    results = lg.run(write_study(tmp_path, text, base=""), out=tmp_path / "out")
    assert [(row["method"], row["value"]) for row in results.rows if row["metric"] == "certified"] == [("Highest", 1)]
    causes = sorted(results.failures.values())
    assert "scores only some tokens" in causes[0]
    assert "disagrees with its own example" in causes[1]
    assert "has no path for its own example" in causes[2]


def test_more_rounding_raises_the_required_margin(tmp_path):
    run = shutil.copytree(STORED / "format-1/out/runs/parity-seed0", tmp_path / "run")
    weights = load_file(run / "weights.safetensors")
    save_file(weights | {"head.weight": weights["head.weight"] * 1e4}, run / "weights.safetensors")
    certificate = lg.load(run).certify()
    assert certificate["required_margin"] == 1000 * certificate["rounding"] > 1
