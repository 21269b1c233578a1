"""Stored results are found by name. A name that changed would make a folder measure or train all over again."""

import json
import random

import pytest
import torch

from lengthgen.devices import Hardware
from lengthgen.store.folders import StudyFolder
from lengthgen.study.file import read_study
from lengthgen.study.plan import StudyPlan
from tests.support.commands import command
from tests.support.pinned import STORED, pinned
from tests.support.tiny_models import byte_tokenizer, tiny

pytestmark = pytest.mark.usefixtures("blank_figures")

ENCODINGS = """none learned sinusoidal rope xpos alibi t5 kerple-log kerple-power sandwich smoothed-sandwich fire
    offset-table forgetting log-n""".split()  # noqa: SIM905
EXTENSIONS = "truncate,linear,ntk,dynamic,yarn,window,blockwise,sinks,lm-infinite,self-extend,rerope"
STUDY = f"""
seeds = {{ init = [0], data = [0, 1] }}
task.kind = "addition"
model = {{ layers = 1, heads = 2, width = 8 }}
[methods.each]
sweep.encoding = {ENCODINGS}
[methods.seen]
sweep.eval.pattern = ["window", "blockwise", "id-window"]
[methods.scaled]
encoding = "rope"
sweep.eval.encoding.scaling = ["linear", "ntk", "dynamic", "yarn", "llama3"]
[methods."Tests é"]
model.layers = 2
eval = {{ examples = 7, seed = 3, final_answer = true, token_budget = 500 }}
[methods.own]
task = "plugins.py:Double"
encoding = {{ kind = "plugins.py:Stairs", step = 3 }}
[methods.text]
task = {{ kind = "text", path = "corpus.txt", train_length = 8 }}
"""


def score_files(folder):
    """Each method's score files, as paths in the study's folder."""
    for source in ("half-finished-format-1/plugins.py", "format-1/corpus.txt"):
        (folder / (STORED / source).name).write_bytes((STORED / source).read_bytes())
    (folder / "study.toml").write_text(STUDY, "utf-8")
    out = StudyFolder(folder / "out")
    plan, found = StudyPlan(read_study(folder / "study.toml"), out, None, Hardware("cpu")), {}
    for name, record in plan.records.items():
        files = [out.run(seeds.run).scores_file(record.settings) for seeds in record.runs]
        found[name] = [file.relative_to(out.path).as_posix() for file in files]
    return found | {"the corpus": [path.name for path in (folder / "out/corpus").iterdir() if path.is_dir()]}


def probe_names(folder):
    """What a probe of every method is known by, and its measurements' files."""
    model = tiny("llama", num_hidden_layers=1, max_position_embeddings=96)
    for number, weight in enumerate(model.parameters()):  # exact on any processor
        weight.data = (torch.arange(weight.numel()) ** 2 * (number + 3) % 61 - 30).view_as(weight) / 128
    model.save_pretrained(folder / "model")
    byte_tokenizer(bos=True).save_pretrained(folder / "model")
    (folder / "text.txt").write_text("".join(random.Random(0).choices("abcdefg ", k=800)))
    asked = ["--lengths", 384, "--methods", EXTENSIONS, "--documents", 1, "--device", "cpu"]
    assert command("probe", folder / "model", "--text", folder / "text.txt", "--out", folder / "out", *asked).code == 0
    identity = json.loads((folder / "out/probe.json").read_text())["identity"]
    return {"identity": identity, "measurements": sorted(file.stem for file in (folder / "out/measurements").iterdir())}


def test_runs_and_score_files(tmp_path):
    assert score_files(tmp_path) == pinned("score_files")


def test_a_probes_measurements(tmp_path):
    found, released = probe_names(tmp_path), pinned("probe_names")
    assert found["identity"].items() >= released["identity"].items()
    assert set(found["measurements"]) >= set(released["measurements"])
