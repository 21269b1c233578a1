"""The built wheel, away from the checkout."""

import ast
import os
import subprocess
import sys
import zipfile
from collections import Counter

import pytest
from hatchling.builders.wheel import WheelBuilder

import lengthgen as lg
from lengthgen import errors
from tests.support.commands import ROOT, command


def test_the_wheel_is_whole_and_runs_a_recipe_from_a_script_with_no_main_guard(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    files = [path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert [path for path in files if not (tmp_path / "site" / path.relative_to(ROOT / "src")).exists()] == []
    (tmp_path / "script.py").write_text(
        "import lengthgen as lg\nprint(lg.__file__)\n"
        "print(lg.run('certified-copy', ['seeds=1', 'train.steps=2', 'eval.lengths=[10]'], out='out').failures)"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{tmp_path}/site/lengthgen/__init__.py\n{{}}\n"), done.stderr
    assert (tmp_path / "out/report.html").exists()


@pytest.mark.parametrize(
    ("extra", "arguments"),
    [
        ("sample", ["demo"]),
        ("hf", ["probe", "EleutherAI/pythia-70m", "--text", ROOT / "LICENSE"]),
        ("datasets", ["run", "demo-text", "task.path=hf:owner/name"]),
        ("slurm", ["run", "certified-copy", "--slurm"]),
        ("tensorboard", ["run", "certified-copy", "train.tensorboard=true"]),
    ],
)
def test_a_missing_extra_says_what_to_install(extra, arguments, tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda module: None)
    code, _, err = command(*arguments, "--out", tmp_path / "out")
    assert (code, f'pip install ".[{extra}]"' in err) == (2, True)


def test_every_public_name_imports_without_the_extras():
    script = (
        "import sys; sys.modules.update(transformers=None, submitit=None, tensorboard=None); from lengthgen import *"
    )
    subprocess.run([sys.executable, "-c", script + f"; {', '.join(lg.__all__)}"], check=True)


def test_one_class_name_means_one_thing():
    trees = [ast.parse(file.read_bytes()) for file in (ROOT / "src").rglob("*.py")]
    names = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == ["Config"]  # each kind's own options
