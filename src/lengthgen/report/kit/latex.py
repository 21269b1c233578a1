"""Writes a report's tables as LaTeX, in which users' text stays text."""

import re
from collections.abc import Sequence
from pathlib import Path

from pylatexenc import latexencode

from lengthgen.report.kit.tables import Table
from lengthgen.store.outputs import Outputs

_TABLE = r"""% Written by lengthgen, which replaces it unless you change it. It needs \usepackage{{booktabs}}.
\begin{{table}}
\centering
\small
\caption{{{caption}}}
\label{{tab:{name}}}
\begin{{tabular}}{{{columns}}}
\toprule
{header}
\midrule
{rows}
\bottomrule
\end{{tabular}}
\end{{table}}
"""
# LaTeX's own signs, and those of formulas, at which pdfLaTeX stops. All else stays as typed, since pylatexenc's macros
# for other scripts and symbols need further packages, and would stop a file that XeLaTeX can set.
_ESCAPED = "#$%&_{}\\^~<>…−∞≤≥≈≠√₀₁₂₃₄₅₆₇₈₉αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
_MACROS = {ord(sign): latexencode.get_builtin_uni2latex_dict()[ord(sign)] for sign in _ESCAPED}
_MACROS |= {ord(sign): f"{{{sign}}}" for sign in "[]*"}  # after \\, they would be read as its options
_MACROS |= {ord("|"): r"\textbar", ord("`"): r"\textasciigrave", ord("×"): r"$\times$", ord("÷"): r"$\div$"}
_ENCODER = latexencode.UnicodeToLatexEncoder(
    conversion_rules=[latexencode.UnicodeToLatexConversionRule(latexencode.RULE_DICT, _MACROS)],
    replacement_latex_protection="braces-after-macro",
    unknown_char_warning=False,
)


def escape(text: str) -> str:
    """Write any text as one line of LaTeX that prints it."""
    text = _ENCODER.unicode_to_latex(" ".join(text.split()))
    text = re.sub(r"-(?=-)", "-{}", text)  # two hyphens would be joined into a dash
    text = text.replace("–", "--")
    return re.sub(r'"([^"]*)"', r"``\1''", text)


def to_latex(table: Table, name: str) -> str:
    """A `table` environment, with the title and the note as its caption."""
    columns = "".join("l" if place in table.words else "r" for place in range(len(table.header)))
    header, *rows = (" & ".join(map(escape, row)) + r" \\" for row in [table.header, *table.rows])
    caption = escape(f"{table.title}. {table.note}")
    return _TABLE.format(caption=caption, name=name, columns=columns, header=header, rows="\n".join(rows))


def write_tables(tables: Sequence[Table], folder: Path) -> None:
    """Write a file for each table in place of those of an earlier report, and note its name in `Table.file`.

    A name that a file of the user's has is passed over.
    """
    outputs = Outputs(folder.parent)
    written: list[Path] = []
    for table in tables:
        stem = "-".join(re.findall(r"[a-z0-9]+", table.title.lower()))
        file = outputs.free_name(folder / f"{stem}.tex", written)
        table.file = file.stem
        outputs.write(file, to_latex(table, table.file).encode(), durable=False)
        written.append(file)
    outputs.remove_others(folder, written)
