"""Every file of the user's that a run imports or reads is named, stored, and noticed when it changes."""

import importlib
import shutil
import sys

import pytest
import torch

import lengthgen as lg
from lengthgen.plugins import loading
from tests.support.commands import command, snapshot, write_study

pytestmark = pytest.mark.usefixtures("blank_figures")

FILES = {
    "mine.py": """
import importlib, pathlib
import lengthgen as lg
from helper import slope
from kit.parts import Base

HERE = pathlib.Path(__file__).parent
CHOSEN = importlib.import_module("chosen")

class Slope(Base):
    def bias(self, distance):
        import lab_library
        return -slope() * CHOSEN.GAIN * lab_library.GAIN * distance

class Spell(lg.Task):
    symbols = "abc="
    def __init__(self, config):
        super().__init__(config)
        self.letters = "".join(file.read_text() for file in sorted(HERE.glob("letters/*.txt")))
    def example(self, rng, length):
        (HERE / "drawn.log").write_text(str(length))
        assert (HERE / "drawn.log").read_text()
        late = (HERE / "late.txt").read_text() if length == 4 else ""
        text = "".join(rng.choice(list(self.letters + late), length))
        return lg.Example(text + "=", text)
""",
    "helper.py": "import deeper\ndef slope():\n    return deeper.SLOPE * 1\n",
    "deeper.py": "SLOPE = 1\n",
    "chosen.py": "GAIN = 1\n",
    "kit/__init__.py": "",
    "kit/parts.py": "import lengthgen as lg\nfrom . import numbers\nclass Base(lg.Encoding):\n    pass\n",
    "kit/numbers.py": "ONE = 1\n",
    "letters/1.txt": "ab",
    "late.txt": "a",
    "../library/lab_library.py": "GAIN = 1\n",
    "unused.py": "ONE = 1\n",
}
STUDY = """lengths = [3, 4, 6]
[task]
kind = "mine.py:Spell"
train_length = 3
[methods.a]
encoding = "mine.py:Slope"
"""


def write_project(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    write_study(folder, STUDY)


def run(project, *changes):
    return command("run", project / "study.toml", *changes, "--out", project / "out")


def edit(file):
    """Change one character, so that neither its size nor its second tells."""
    file.write_text(file.read_text().replace("1", "2") if file.suffix == ".py" else file.read_text().replace("a", "c"))


def logits(project):
    return lg.load(project / "out/runs/a-seed0", trust_code=True)(torch.arange(4)[None])


@pytest.fixture
def project(tmp_path, monkeypatch):
    write_project(tmp_path / "project")
    monkeypatch.syspath_prepend(tmp_path / "library")
    assert run(tmp_path / "project", "seeds=1").code == 0
    yield tmp_path / "project"
    sys.modules.pop("lab_library", None)


@pytest.mark.parametrize(
    "name", [name for name in FILES if name not in ("mine.py", "kit/__init__.py", "kit/parts.py", "unused.py")]
)
def test_a_changed_file_makes_it_a_different_study(project, name):
    edit(project / name)
    before = snapshot(project / "out")
    code, _, err = run(project, "seeds=2")
    assert (code, "different study" in err, name.removeprefix("../") in err) == (2, True, True)
    assert snapshot(project / "out") == before
    (project / name).write_text(FILES[name])
    assert run(project, "seeds=2").code == 0


def test_so_does_a_new_file_in_a_folder_that_it_lists(project):
    (project / "letters/2.txt").write_text("c")
    assert "trained with no letters/2.txt" in run(project).err


def test_other_changes_do_not(project, tmp_path):
    edit(project / "unused.py")
    (project / "helper.py").write_bytes(FILES["helper.py"].replace("\n", "\r\n").encode())
    assert "every run is complete" in run(project, "seeds=1").err
    assert "every run is complete" in run(shutil.move(project, tmp_path / "moved"), "seeds=1").err


def test_a_run_loads_from_its_own_copy(project):
    wanted, scores = logits(project), lg.load(project / "out/runs/a-seed0", trust_code=True).evaluate(4)
    copies = {file.read_text() for file in (project / "out/runs/a-seed0/code").rglob("*") if file.is_file()}
    assert copies == {text for name, text in FILES.items() if name != "unused.py"} | {FILES["kit/numbers.py"]}
    edit(project / "deeper.py")
    torch.testing.assert_close(logits(project), wanted)
    for entry in project.iterdir():
        if entry.name != "out":
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    assert lg.load(project / "out/runs/a-seed0", trust_code=True).evaluate(4) == scores
    edit(project / "../library/lab_library.py")
    with pytest.raises(lg.InputError, match=r"lab_library\.py, which mine\.py uses, has changed"):
        logits(project)


def test_a_loaded_model_never_reads_a_changed_file(project):
    model = lg.load(project / "out/runs/a-seed0", trust_code=True)
    edit(project / "late.txt")
    with pytest.raises(lg.InputError, match=r"late\.txt has changed"):
        model.evaluate(4)


def test_one_process_keeps_two_projects_and_two_versions_apart(project, tmp_path):
    def slope(folder):
        return -lg.encoding(f"{folder}/mine.py:Slope", heads=1, head_dim=2).bias(torch.tensor([1])).item()

    write_project(other := tmp_path / "other")
    edit(other / "deeper.py")
    assert [slope(project), slope(other), slope(project)] == [1, 2, 1]
    edit(project / "chosen.py")
    assert slope(project) == 2


def test_an_encoding_for_evaluation_alone_is_scored_again(tmp_path):
    (tmp_path / "rate.py").write_text("RATE = 1")
    (tmp_path / "later.py").write_text(
        "import lengthgen as lg\nfrom rate import RATE\n"
        "class Later(lg.Encoding):\n    def bias(self, distance):\n        return -RATE * distance\n"
    )
    (tmp_path / "text.txt").write_text("".join(map(str, range(999))))
    task = {"kind": "text", "path": tmp_path / "text.txt", "train_length": 8}
    method = {"encoding": "rope", "eval": {"encoding": f"{tmp_path}/later.py:Later", "examples": 4}}
    study = {"seeds": 1, "task": task, "model": {"width": 8}, "train": {"steps": 2}, "methods": {"a": method}}
    first = lg.run(study, out=tmp_path / "out").rows
    edit(tmp_path / "rate.py")
    assert first != lg.run(study, out=tmp_path / "out").rows == lg.run(study, out=tmp_path / "fresh").rows


def test_a_namesake_in_the_working_folder_never_stands_in(project, tmp_path, monkeypatch):
    wanted = logits(project)
    write_project(other := tmp_path / "other")
    edit(other / "deeper.py")
    lg.encoding(f"{other}/mine.py:Slope", heads=1, head_dim=2)
    monkeypatch.syspath_prepend(other)
    edit(project / "chosen.py")  # so that the run's copy is imported
    torch.testing.assert_close(logits(project), wanted)


def test_a_namesake_that_is_imported_already_is_refused(tmp_path, monkeypatch):
    for folder, rate in (("theirs", 1), ("ours", 2)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "my_rate.py").write_text(f"RATE = {rate}")
    (tmp_path / "ours/it.py").write_text("import lengthgen as lg, my_rate\nclass It(lg.Encoding):\n    pass\n")
    monkeypatch.syspath_prepend(tmp_path / "theirs")
    monkeypatch.setitem(sys.modules, "my_rate", importlib.import_module("my_rate"))
    with pytest.raises(lg.InputError, match=r"theirs.my_rate\.py in place of .*ours.my_rate\.py"):
        lg.encoding(f"{tmp_path}/ours/it.py:It", heads=1, head_dim=2)


READER = """
import pathlib, numpy as np
import lengthgen as lg
HERE = pathlib.Path(__file__).parent
RATE = int(np.memmap(HERE / "rate.bin")[0]) + sum(len(file.read_text()) for file in HERE.glob("data/**/*.txt"))
RATE += len((HERE / "optional.txt").read_text()) if (HERE / "optional.txt").exists() else 0
class Slope(lg.Encoding):
    def bias(self, distance):
        return -(RATE + self.more) * distance
    def __init__(self, config, shape):
        super().__init__(config, shape)
        self.more = len((HERE / "late.txt").read_text()) if (HERE / "late.txt").exists() else 0
"""


def write_reader(folder, rate="1"):
    (folder / "data").mkdir(parents=True)
    for name, text in (("mine.py", READER), ("rate.bin", rate), ("data/1.txt", "a")):
        (folder / name).write_text(text)
    write_study(
        folder, 'lengths = [3]\n[task]\nkind = "copy"\ntrain_length = 3\n[methods.a]\nencoding = "mine.py:Slope"'
    )
    assert run(folder, "seeds=1").code == 0


@pytest.mark.parametrize("name", ["rate.bin", "data/more/2.txt", "optional.txt"])
def test_other_ways_to_read_a_file(tmp_path, name):
    write_reader(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("2")
    if name == "optional.txt":  # only a new process looks for it again
        del loading._PLUGINS[tmp_path / "mine.py"]
    code, _, err = run(tmp_path)
    assert (code, name in err) == (2, True)


def test_a_run_that_differs_by_a_data_file_alone_is_not_adopted(tmp_path):
    write_reader(tmp_path / "own")
    write_reader(tmp_path / "other", rate="2")
    shutil.rmtree(tmp_path / "own/out/runs")
    shutil.copytree(tmp_path / "other/out/runs", tmp_path / "own/out/runs")
    code, _, err = command("report", tmp_path / "own/out")
    assert (code, "another version of rate.bin" in err) == (2, True)


def test_a_file_that_only_later_runs_read_is_named(tmp_path):
    write_reader(tmp_path)
    (tmp_path / "late.txt").write_text("2")
    assert "now reads late.txt" in run(tmp_path).err
