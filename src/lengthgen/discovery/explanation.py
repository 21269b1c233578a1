"""Says what was found, or why nothing was, so that a person can check it."""

import math
import re
from collections.abc import Sequence

from lengthgen.discovery.evidence import Case, Known, count_lines
from lengthgen.discovery.fitting import Fit, Reading
from lengthgen.errors import shorten
from lengthgen.tasks.rule import ANSWER, BLANK, Alignment, AnswerForm, Tap, Template

LONG = 1000
"""The length for which the chance of a new context is given, and at which an oracle tests."""
_SHOWN_LENGTH = 4
_SHOWN_PLACES = 12
_FORMATTED = re.compile(r"-?[0-9]{1,3}(?:[,.'\s][0-9]{3})+|-?[0-9](?:[.,][0-9]+)?[Ee]\+[0-9]+")


def layout(template: Template, form: AnswerForm) -> str:
    """One sentence on the fields of a prompt, and on how an answer is written."""
    fields = template.spell([f"⟨{_field_name(field)}⟩" for field in range(len(template.between) - 1)])
    writing = "from its last character to its first" if form.backwards else "from its first character to its last"
    affixes = [repr(affix) for affix in (form.prefix, form.suffix) if affix]
    if affixes:
        writing += f", without the {' and '.join(affixes)} of all answers"
    if form.pad:
        writing += f", padded with {form.pad!r} on the {'right' if form.pads_right else 'left'} to the prompt's length"
        if form.extra:
            writing += f" {form.extra:+}"
    return f"prompts are {fields!r}, and an answer is written {writing}"


def _tap_name(tap: Tap) -> str:
    if tap.field == ANSWER:
        return f"the answer, {-tap.offset} back"
    field = f"{_field_name(tap.field)} from the {'right' if tap.from_right else 'left'}"
    if not tap.moves:
        return f"{field}, always place {tap.offset + 1}"
    if tap.offset == 0:
        return f"{field}, the same place"
    return f"{field}, {abs(tap.offset)} {'back' if tap.offset < 0 else 'ahead'}"


def _field_name(field: int) -> str:
    return chr(ord("A") + field)


def _visible(character: str, blank: str = "·") -> str:
    """Write a character so that it can be seen, and cannot be taken for a blank."""
    if character == BLANK:
        return blank
    return repr(character) if character in "· " or not character.isprintable() else character


def _quoted(pair: Known) -> str:
    return f"{shorten(pair.prompt)!r} → {shorten(pair.answer)!r}"


def located(pair: Known, most_lines: int | None = 3) -> str:
    """Quote a pair, after the lines that hold it."""
    if not pair.lines:
        return f"the oracle: {_quoted(pair)}"
    named = pair.lines[:most_lines]
    where = f"{'lines' if len(named) > 1 else 'line'} {', '.join(map(str, named))}"
    if len(named) < len(pair.lines):
        where += f" and {len(pair.lines) - len(named):,} more"
    return f"{where}: {_quoted(pair)}"


def _grid(alignment: Alignment, titles: Sequence[str], entries: Sequence[tuple[str, str]]) -> str:
    """Draw a table with a column for each context and a row for each tap."""
    rows = [["", *titles]]
    for index, tap in sorted(enumerate(alignment.taps), key=lambda item: (item[1].field == ANSWER, -item[1].offset)):
        rows.append([f"reads {_tap_name(tap)}", *(_visible(context[index]) for context, _ in entries)])
    rows.append(["and writes", *(_visible(character, "end") for _, character in entries)])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  " + "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)


def worked_example(found: Fit) -> str:
    """Show a short pair with many different characters, and what each character of its answer reads."""

    def unsuitability(each: Reading) -> tuple[int, int]:
        return abs(each.case.length - _SHOWN_LENGTH), -len(set(each.case.pair.prompt + each.written))

    reading = min(found.readings[:2000], key=unsuitability)
    entries = list(reading.entries())[:_SHOWN_PLACES]
    grid = _grid(found.rule.alignment, [f"#{place}" for place in range(1, len(entries) + 1)], entries)
    return f"In {_quoted(reading.case.pair)}, each character of the answer\n\n{grid}\n\n· is past the end of a text."


def conflict_text(template: Template, alignment: Alignment, conflict: list[tuple[Reading, int]]) -> str:
    """Show two pairs that have different characters in one context of the best alignment."""
    entries = [list(reading.entries())[place] for reading, place in conflict]
    titles = [f"{side} #{place + 1}" for side, (_, place) in zip(("first", "second"), conflict, strict=True)]
    pairs = "\n".join(f"  {located(reading.case.pair)}" for reading, _ in conflict)
    return (
        f"Under the best one, {layout(template, alignment.form)}. These two pairs conflict under it:\n\n{pairs}\n\n"
        f"{_grid(alignment, titles, entries)}"
    )


def formatting_doubt(pairs: Sequence[Known]) -> str:
    """A paragraph for pairs without a rule, if their long answers look as a spreadsheet formats numbers."""
    long = [pair for pair in pairs if len(pair.answer) > 4]
    formatted = [pair for pair in long if _FORMATTED.fullmatch(pair.answer)]
    if 2 * len(formatted) <= len(long):
        return ""
    first = min(formatted, key=lambda pair: pair.lines)
    return (
        f"\n\nThe answers have thousands separators or exponents, as in {located(first)}. These move the digits "
        "out of line, so write the numbers without them."
    )


def percent(chance: float) -> str:
    if chance < 0.01:
        return "under 1%"
    return "over 99%" if chance > 0.99 else f"about {chance:.0%}"


def notes(found: Fit) -> list[str]:
    """Sentences on the rule, on what it rests on, and on its tests."""
    rule = found.rule
    taps = rule.alignment.taps
    basis = f"the rule rests on {len(found.readings):,} different pairs"
    asked = [reading.case.length for reading in found.readings if not reading.case.pair.lines]
    if asked:
        basis += f", {len(asked):,} of them from the oracle and of length up to {max(asked):,}"
    shown = len(rule.entries(rule.shown))
    unshown, unknown = found.long_chances(LONG)
    sentences = [
        layout(rule.template, rule.alignment.form),
        f"each character follows from {len(taps)}: {'; '.join(map(_tap_name, taps))}",
        f"{basis}, which show {shown:,} {'context' if shown == 1 else 'contexts'}",
        f"the chance that an input of length {LONG:,} meets a context that they never showed is " + percent(unshown),
    ]
    if rule.inferred:
        sentences.append(
            f"inferring {len(rule.entries(rule.inferred)):,} more from those that behave alike leaves a chance of "
            + percent(unknown)
        )
    if found.exceptions:
        count = count_lines(found.exceptions)
        sentences.append(
            f"{count:,} {'lines break' if count > 1 else 'line breaks'} the rule. If the answers there are right, the "
            f"rule is wrong, and at that rate it is wrong for {percent(-math.expm1(-LONG * found.fault_rate))} of the "
            f"inputs of length {LONG:,}. Those that are held out count against a model in its tests"
        )
    if len({case.length for case in found.evidence.all_cases}) == 1:
        sentences.append("all pairs have one length, so they cannot show how the rule goes on at any other")
    tests = "; ".join(_test_size(length, cases) for length, cases in found.evidence.tests.items())
    return [*sentences, f"a length is that of the longest field, and the held-out tests number {tests}"]


def _test_size(length: int, cases: list[Case]) -> str:
    text = f"{len(cases):,} at {length:,}"
    lengths = {case.length for case in cases}
    if lengths != {length}:
        text += f", of length {min(lengths):,} to {max(lengths):,}"
    return text if cases[0].pair.lines else f"{text} from the oracle"
