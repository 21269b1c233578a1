"""The certifier, and the adders that it and the construction promise."""

import hashlib
import json
import random
import shutil
import sys
from itertools import product

import formulas
import numpy as np
import pytest
import torch
from conftest import EXAMPLES, command, write_study

import lengthgen as lg
from lengthgen.tasks import TASKS, Size
from lengthgen.verify.contexts import Context, ContextWindow, contexts_of, enumerate_contexts

sys.set_int_max_str_digits(0)
pytestmark = pytest.mark.xdist_group("adder")
TASK_OPTIONS = {
    "addition": {},
    "copy": {},
    "reverse": {},
    "parity": {},
    "multiplication": {"multiplier_digits": 1, "multiplier_first": True},
}


def make(kind):
    return TASKS.choose({"kind": kind, **TASK_OPTIONS[kind]}).build()


def masked_contexts(task, example, window):
    """Contexts read off the dense mask, with no help from the library."""
    names, ids = task.spell(example.tokens[0]), example.places[0, :, 0].tolist()
    mask = formulas.mask({"kind": "id-window", **vars(window)}, torch.tensor(ids))
    for i in np.flatnonzero(example.target[0]) - 1:
        seen = [j for j in mask[i].nonzero().flatten().tolist() if j >= window.sinks]
        steps = range(-window.behind, window.ahead + 1)
        near = tuple("".join(sorted(names[j] for j in seen if ids[j] == ids[i] + step)) for step in steps)
        yield Context(names[i], "".join(sorted(names[: window.sinks])), near, names[i + 1])


def adversarial(kind, rng):
    for _ in range(60):
        alphabet = "01" if kind == "parity" else rng.choice(["09", "019", "45", "0", "9", "0123456789"])
        a, b = ("".join(rng.choices(alphabet, k=rng.choice([1, 2, 3, 4, 30]))) for _ in range(2))
        yield {"addition": f"{a}+{b}", "multiplication": f"{a}*{b[0]}"}.get(kind, a)


@pytest.mark.parametrize(
    ("kind", "window"),
    [
        ("addition", ContextWindow(0, 1, 1)),
        ("addition", ContextWindow(1, 0, 0)),
        ("multiplication", ContextWindow(0, 1, 2)),
        ("multiplication", ContextWindow(1, 1, 1)),
        ("copy", ContextWindow(0, 1, 1)),
        ("copy", ContextWindow(0, 0, 1)),
        ("reverse", ContextWindow(1, 0, 1)),
        ("reverse", ContextWindow(2, 1, 0)),
        ("parity", ContextWindow(0, 1, 1)),
        ("parity", ContextWindow(3, 3, 0)),
    ],
    ids=str,
)
def test_the_enumeration_holds_every_context_met(kind, window):
    task, rng = make(kind), np.random.default_rng(0)
    known = set(enumerate_contexts(task.columns(), window))
    for example in map(task.pose, adversarial(kind, random.Random(0))):
        contexts = list(masked_contexts(task, example, window))
        assert set(contexts) <= known
        assert contexts == list(contexts_of(task, example, window))
    for hard in (False, True):
        batch = task.test_batch(rng, 4, Size(5000), hard)
        assert {context for row in range(4) for context in contexts_of(task, batch[row : row + 1], window)} <= known


def test_the_enumeration_holds_nothing_else():
    task, window = make("parity"), ContextWindow(1, 2, 0)
    problems = ["".join(bits) for n in range(1, 9) for bits in product("01", repeat=n)]
    met = {context for problem in problems for context in masked_contexts(task, task.pose(problem), window)}
    assert met == set(enumerate_contexts(task.columns(), window))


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
    assert lg.load(adder).evaluate(30_000, examples=1) == {"exact_match": 1, "exact_match_hard": 1}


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
    results = lg.run("certified-addition", changes, out=tmp_path)
    assert next(row["value"] for row in results.rows if row["metric"] == "exact_match") > 0.8
    counterexample(tmp_path / "runs/local-coupling-seed0")


def test_a_margin_near_rounding_is_not_enough(adder, tmp_path):
    from safetensors.torch import load_file, save_file

    run = shutil.copytree(adder, tmp_path / "run")
    weights = load_file(adder / "weights.safetensors")
    weights["head.weight"] *= 1e-4
    save_file(weights, run / "weights.safetensors")
    code, out, _ = command("certify", run)
    assert code == 1
    assert "by too little" in out


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("methods.local-coupling.encoding=learned", "Learned"),
        ("methods.local-coupling.encoding=rope", "RoPE"),
        ("model.layers=2", "2 layers"),
        ("methods.local-coupling.pattern=causal", "not bounded"),
        ("methods.local-coupling.ids=sequential", "IDs are not the task's own"),
        ("task.reverse=none", "no state machine"),
    ],
)
def test_other_kinds_of_model_are_refused(tmp_path, change, reason):
    code, _, err = command("run", "certified-addition", change, "--out", tmp_path / "out")
    assert code == 2
    assert reason in err


def test_certify_refuses_a_stored_run_of_another_kind(tmp_path):
    command("construct", "--out", tmp_path / "run")
    code, _, err = command("certify", tmp_path / "run")
    assert code == 2
    assert "cannot be certified" in err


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
    results = lg.run(write_study(tmp_path, text, base=""), out=tmp_path / "out")
    assert [(row["method"], row["value"]) for row in results.rows if row["metric"] == "certified"] == [("Highest", 1)]
    causes = sorted(results.failures.values())
    assert "disagrees with its own example" in causes[0]
    assert "has no path for its own example" in causes[1]


@pytest.mark.parametrize(("width", "bound"), [(21, 2), (24, 6), (33, 254)])
def test_the_constructed_adder_is_exact_up_to_its_bound(tmp_path, width, bound):
    assert command("construct", "--width", width, "--out", tmp_path / "run").code == 0
    model = lg.load(tmp_path / "run")
    for length in {1, 2, bound // 2, bound}:
        assert model.evaluate(length, examples=60) == {"exact_match": 1, "exact_match_hard": 1}
    assert command("solve", tmp_path / "run", f"{10**bound - 1}+1").out == f"{10**bound}\n"
    assert command("solve", tmp_path / "run", f"{10**bound}+1").code == 2
    assert "out of range" in command("eval", tmp_path / "run", "--lengths", bound + 1).out
    assert command("construct", "--out", tmp_path / "run").code == 2
