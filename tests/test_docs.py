"""The manual's examples run, its links lead somewhere, and its reference matches the code."""

import re
import shutil
import subprocess
import sys

import pytest

from lengthgen.study.file import read_study
from tests.support.commands import EXAMPLES, ROOT
from tests.support.studies import plan_of

pytestmark = pytest.mark.usefixtures("blank_figures")

PAGES = [
    ROOT / "README.md",
    *sorted((ROOT / "docs").glob("*.md")),
    ROOT / "results/README.md",
    ROOT / "benchmarks/probe-smollm2/README.md",
]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {"__name__": __name__})


@pytest.mark.parametrize("text", blocks("toml"))
def test_study_files_are_valid(text, tmp_path):
    (tmp_path / "study.toml").write_text(text, "utf-8")
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    assert plan_of(read_study(tmp_path / "study.toml"), tmp_path / "out").runs()


def anchors(page):
    """The anchors that GitHub gives to the headings of a page."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text("utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_reference_is_current():
    made = subprocess.run(
        [sys.executable, "-X", "utf8", ROOT / "scripts/reference.py"], capture_output=True, check=True
    )
    assert made.stdout.decode() == (ROOT / "docs/reference.md").read_text("utf-8"), "run `make docs`"


def test_the_paths_in_the_architecture_exist():
    paths = re.findall(r"`([\w./]+(?:/|\.pyi?|\.json))`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    in_package = [path.as_posix() + "/" * path.is_dir() for path in (ROOT / "src/lengthgen").rglob("*")]
    known = [path for path in paths if (ROOT / path).exists() or any(own.endswith(f"/{path}") for own in in_package)]
    assert len(paths) > 50 and set(paths) - set(known) <= {"tuning/"}  # that is in a study's folder
