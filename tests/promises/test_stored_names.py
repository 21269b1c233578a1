"""A study gives its runs and corpora the names that a released version did, by which users' scripts find them."""

import pytest

from lengthgen.study.file import read_study
from tests.support.pinned import STORED, pinned
from tests.support.studies import plan_of

pytestmark = pytest.mark.usefixtures("blank_figures")

ENCODINGS = """none learned sinusoidal rope xpos alibi t5 kerple-log kerple-power sandwich smoothed-sandwich fire
    offset-table forgetting log-n""".split()  # noqa: SIM905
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


def folder_names(folder):
    """Each method's runs, as paths in the study's folder."""
    for source in ("half-finished-format-1/plugins.py", "format-1/corpus.txt"):
        (folder / (STORED / source).name).write_bytes((STORED / source).read_bytes())
    (folder / "study.toml").write_text(STUDY, "utf-8")
    plan = plan_of(read_study(folder / "study.toml"), folder / "out")
    found = {name: [f"runs/{entry.run}" for entry in record.runs] for name, record in plan.records().items()}
    return found | {"the corpus": [path.name for path in (folder / "out/corpus").iterdir() if path.is_dir()]}


def test_runs_and_corpora(tmp_path):
    released = pinned("score_files")
    assert folder_names(tmp_path) == {
        name: [path.partition("/scores/")[0] for path in paths] for name, paths in released.items()
    }
