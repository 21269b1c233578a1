"""Tables as LaTeX."""

from lengthgen.report.kit.latex import escape, to_latex, write_tables
from lengthgen.report.kit.tables import Table


def test_text_stays_text():
    assert escape(r"\input{x} & 50% $a_b^c$ #~ <|>") == (
        r"\textbackslash{}input\{x\} \& 50\% \$a\_b\textasciicircum{}c\$ \#\textasciitilde{} "
        r"\ensuremath{<}\textbar{}\ensuremath{>}"
    )
    assert escape('[1] --x "a" 0.1–0.2\n\na − b') == r"{[}1{]} -{}-x ``a'' 0.1--0.2 a \ensuremath{-} b"
    assert escape("β₂ ≤ Ω, é") == r"\ensuremath{\beta}\ensuremath{_2} \ensuremath{\leq} \ensuremath{\Omega}, é"


def test_letters_whose_macros_need_a_package_stay_as_typed(caplog):
    assert escape("длина ℝ ą 旋转") == "длина ℝ ą 旋转"
    assert not caplog.records


def test_a_table_has_its_note_as_its_caption():
    lines = to_latex(Table("Scores", "A note.", ["method", "10"], [["a", "1.0%*"]]), "scores").splitlines()
    assert {r"\caption{Scores. A note.}", r"\begin{tabular}{lr}", r"a & 1.0\%{*} \\"} <= set(lines)


def test_earlier_tables_go_and_the_users_own_stay(tmp_path):
    tmp_path /= "tables"
    tmp_path.mkdir()
    (tmp_path / "scores.tex").write_text("mine")
    tables = [Table(title, "", ["a"], [["b"]]) for title in ("Scores", "Scores", "Gone")]
    write_tables(tables, tmp_path)
    assert [table.file for table in tables] == ["scores-2", "scores-3", "gone"]
    write_tables(tables[:1], tmp_path)
    assert sorted(file.stem for file in tmp_path.iterdir()) == ["scores", "scores-2"]
    assert (tmp_path / "scores.tex").read_text() == "mine"
