"""The manual's tables of results agree with results/*.csv, and a study's folder leads to such a file."""

import re

import pytest

from scripts import keep_results, tables
from tests.support.commands import ROOT

PAGES = sorted((ROOT / "docs").glob("*.md"))


@pytest.fixture(scope="module")
def scores():
    return tables.read_scores(ROOT / "results")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_table_is_current(page, scores):
    text = page.read_text("utf-8")
    assert tables.with_current_tables(text, scores) == text, "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_links_the_files_of_its_tables(page):
    text = page.read_text("utf-8")
    for name, _ in tables.MARKED_TABLE.findall(text):
        for fields in tables.TABLES[name].rows.values():
            assert f"(../results/{fields['study']}.csv)" in text


def test_each_layout_is_shown_once_and_each_file_is_used():
    shown = [name for page in PAGES for name, _ in tables.MARKED_TABLE.findall(page.read_text("utf-8"))]
    assert sorted(shown) == sorted(tables.TABLES)
    used = {fields["study"] for table in tables.TABLES.values() for fields in table.rows.values()}
    assert used == {file.stem for file in (ROOT / "results").glob("*.csv")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_cell_lists_seeds(page):
    assert re.findall(r"\| (?:[\d.]+ ){3,}\|", page.read_text("utf-8")) == []


@pytest.mark.parametrize(
    ("shares", "cell"),
    [
        (["1", "0", "0.998", "1"], "99.9 (0–100)"),
        (["0.98", "0.98"], "98"),
        (["0.9995", "1", "0.9995"], "99.95 (99.95–100)"),
        ([], "–"),
    ],
)
def test_a_cell_is_the_median_and_the_range(shares, cell):
    assert tables.summary("exact_match")([{"metric": "exact_match", "value": share} for share in shares]) == cell


def test_a_study_leads_to_a_table(tmp_path):
    folder = ROOT / "tests/stored/format-1/out"
    keep_results.keep(folder, tmp_path / "mine.csv")
    kept = tables.read_scores(tmp_path)
    for row in keep_results.read_csv(folder / "results.csv"):
        fields = {name: row[name] for name in ("method", "length", "metric", "value")}
        assert tables.select(kept, study="mine", seed=row["init_seed"], **fields)

    (margin,) = tables.select(kept, metric="smallest_margin")
    layout = tables.Table(
        "Title",
        {"row": {"method": margin["method"]}},
        {"Certified": tables.seeds_above(0, "certified"), "Note": tables.BY_HAND},
    )
    written = tables.render(layout, kept, "| | Note |\n|---|---|\n| row | kept |\n")
    assert written.splitlines()[-1] == "| row | 1 of 1 | kept |"


def test_huangs_rule_stops_a_run_where_it_is_first_perfect_on_the_training_lengths(tmp_path):
    (tmp_path / "results.csv").write_text(
        "method,init_seed,data_seed,run,length,second_length,metric,value\n"
        "a,0,0,run,75,,exact_match,1\n"
        "a,0,0,run,103,,exact_match,0.5\n"
        "a,0,0,run,148,,exact_match,0.25\n"
        "a,0,0,run,148,,token_accuracy,0.9\n"
    )
    checks = {(0, 3000): (1, 0.9, 0.1), (0, 6000): (1, 1, 0.2), (0, 12000): (1, 1, 0.3), (1, 3000): (0.9, 1, 0.4)}
    lines = ["method,init_seed,step,length,value"]
    for (seed, step), shares in checks.items():
        lines += [f"a,{seed},{step},{length},{share}" for length, share in zip((25, 50, 125), shares, strict=True)]
    (tmp_path / "tracking.csv").write_text("\n".join(lines))

    keep_results.keep(tmp_path, tmp_path / "huang.csv")
    assert (tmp_path / "huang.csv").read_text().splitlines()[-3:] == [
        "a,0,,exact_match_101_to_150,0.375",
        "a,0,125,exact_match_when_stopped,0.2",
        "a,1,125,exact_match_when_stopped,",
    ]
