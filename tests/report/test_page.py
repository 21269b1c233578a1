"""What reaches a study's report."""

from pathlib import Path

import matplotlib
from matplotlib import font_manager

import lengthgen as lg
from lengthgen.report.kit.plots import find_fonts
from tests.support.commands import command, write_study
from tests.support.studies import ADDITION, TEXT, csv_rows, write_books


def test_grids_and_tracking_reach_the_report(tmp_path):
    changes = [
        "seeds={init=2,data=2}",
        "eval.second_lengths=[2,3]",
        "train.track_lengths=[3,5]",
        "eval.final_answer=true",
    ]
    results = lg.run(write_study(tmp_path, ADDITION), changes, out=tmp_path / "out", methods=["rope"])
    assert {(row["length"], row["second_length"]) for row in results.rows} == {
        (n, m) for n in (3, 6) for m in (None, 2, 3)
    }
    assert "answer_match" in {row["metric"] for row in results.rows}
    assert {"length_grid.svg", "seed_grid.svg", "tracking.svg"} <= {
        file.name for file in (tmp_path / "out/figures").iterdir()
    }
    assert (tmp_path / "out/tracking.csv").read_text().count("\n") == 1 + 4 * 12 * 2


def test_method_names_stay_text(tmp_path):
    names = ["<b>x</b>", "=1+1", "../x", "_$\\frac{$", "[red]é"]
    text = '[task]\nkind = "copy"\n' + "".join(
        f"[methods.'{name}']\nmodel.width = {2 + 2 * n}\n" for n, name in enumerate(names)
    )
    code, out, _ = command("run", write_study(tmp_path, text), "seeds=1", "--out", tmp_path / "out")
    assert code == 0
    assert all(name in out for name in names)
    assert list(dict.fromkeys(row["method"] for row in csv_rows(tmp_path / "out"))) == [names[0], "'=1+1", *names[2:]]
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;x&lt;/b&gt;" in page
    assert "<b>x</b>" not in page
    assert len(list((tmp_path / "out/runs").glob("*/config.json"))) == 5


def test_one_table_has_one_set_of_targets(tmp_path, blank_figures):
    write_books(tmp_path)
    file = write_study(
        tmp_path, TEXT.partition("[methods")[0] + '[methods.a]\nencoding = "rope"\n[methods.b]\nencoding = "rope"'
    )
    for changes, tables in (([], 1), (["eval.lengths=[8,64]", "--methods", "a"], 2), (["eval.lengths=[8,64]"], 1)):
        code, out, err = command("run", file, *changes, "--out", tmp_path / "out")
        assert (code, out.count("Perplexity, fixed targets"), "different targets" in err) == (0, tables, tables == 2)
        assert (tmp_path / "out/report.html").read_text().count("Perplexity, fixed targets<") == tables
        assert (tmp_path / "out/figures/perplexity-2.svg").exists() == (tables == 2)


def test_letters_that_no_font_has_are_told_and_others_find_their_font(tmp_path, monkeypatch, blank_figures):
    fonts = Path(matplotlib.get_data_path()) / "fonts/ttf"
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(fonts / "STIXGeneral.ttf")])
    assert find_fonts("a é \u210a 旋") == (["DejaVu Sans", "STIXGeneral"], "旋")
    file = write_study(tmp_path, '[task]\nkind = "copy"\n[methods."旋转"]\nencoding = "rope"')
    assert "No installed font has the letters 旋转" in command("run", file, "--out", tmp_path / "out").err
    assert "No installed font" in (tmp_path / "out/report.html").read_text("utf-8")


def test_the_page_tells_of_few_examples_and_of_a_window_of_ids(tmp_path, blank_figures):
    method = '[task]\nkind = "copy"\n[methods.a]\npattern = { kind = "id-window", behind = 3, sinks = 0 }'
    assert command("run", write_study(tmp_path, method), "eval.token_budget=99", "--out", tmp_path / "out").code == 0
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert ("At length 40, the number of examples is only 1." in page, "only the last 4 tokens" in page) == (True, True)
