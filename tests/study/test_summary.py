"""`lg.read`, swept keys, and the flags of `report`."""

import shutil

import pytest

import lengthgen as lg
from tests.support.commands import command, snapshot, write_study
from tests.support.pinned import STORED
from tests.support.studies import csv_rows

pytestmark = pytest.mark.xdist_group("summary")

STUDY = """lengths = [3, 6]
[task]
kind = "copy"
train_length = 3
[methods.deep]
sweep = { model.layers = [1, 2], train.clip = [1], encoding = ["rope", { kind = "t5", limit = 20 }] }
[methods.plain]
model.layers = 3
"""


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    return lg.run(write_study(folder, STUDY), out=folder / "out")


def test_reading_gives_what_running_gave_and_writes_nothing(swept):
    before = snapshot(swept.folder)
    assert lg.read(swept.folder) == swept
    assert snapshot(swept.folder) == before
    with pytest.raises(lg.InputError, match="not a study"):
        lg.read(swept.folder / "runs")


def test_a_released_folder_is_read():
    rows = lg.read(STORED / "format-1/out").rows
    assert [row["value"] for row in rows] == pytest.approx(
        [float(row["value"]) for row in csv_rows(STORED / "format-1/out")]
    )


def test_each_swept_key_is_a_column_of_its_own_type(swept):
    found = {repr([row[key] for key in ("model.layers", "train.clip", "encoding")]) for row in swept.rows}
    wanted = [[layers, 1.0, encoding] for layers in (1, 2) for encoding in ("rope", "t5,limit:20")] + [[3, 1.0, "none"]]
    assert found == set(map(repr, wanted))


def test_a_swept_number_is_plotted(swept):
    assert [file.name for file in swept.folder.glob("figures/sweep*.pdf")] == ["sweep-model-layers.pdf"]


def test_a_report_on_some_methods_against_a_baseline(swept, tmp_path, blank_figures):
    out, one = shutil.copytree(swept.folder, tmp_path / "out"), "deep layers=2 clip=1 encoding=rope"
    code, printed, _ = command("report", out, "--methods", one, "--baseline", "plain")
    assert (code, f"{one} against plain" in printed, "layers=1" in printed) == (0, True, False)
    assert csv_rows(out) == csv_rows(swept.folder)
    assert "layers=1" not in (out / "tables/verdict.tex").read_text()
    assert "other methods are left out: deep layers=1" in (out / "report.html").read_text()
    assert command("report", out, "--methods", "deep", "--baseline", "plain").out.count("against plain") == 4
    for flags, words in ((["--methods", "plane"], '"plain"'), (["--baseline", "deep"], "is a sweep")):
        code, _, err = command("report", out, *flags)
        assert (code, words in err) == (2, True)
