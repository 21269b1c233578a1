"""Says what was found, or why nothing was, so that a person can check it."""

import math
import re
from collections.abc import Sequence

from lengthgen.discovery.evidence import Evidence, Known
from lengthgen.discovery.fitting import Conflict, Fit, Reading
from lengthgen.errors import shorten
from lengthgen.tasks.rule.alignment import ANSWER, BLANK, Alignment, Tap
from lengthgen.tasks.rule.spelling import AnswerForm, Template

LONG = 1000
"""The length for which the chance of a new context is given, and at which an oracle tests."""
_SHOWN_LENGTH, _SHOWN_PLACES = 4, 12

_FORMATTED = re.compile(r"-?[0-9]{1,3}(?:[,.'\s][0-9]{3})+|-?[0-9](?:[.,][0-9]+)?[Ee]\+[0-9]+")


def layout(template: Template, form: AnswerForm) -> str:
    """One sentence on the fields of a prompt, and on how an answer is written."""
    fields = template.spell([f"⟨{_field_name(field)}⟩" for field in range(len(template.between) - 1)])
    writing = "from its last character to its first" if form.backwards else "from its first character to its last"
    if form.prefix or form.suffix:
        writing += (
            f", without the {' and '.join(repr(each) for each in (form.prefix, form.suffix) if each)} of all answers"
        )
    if form.pad:
        writing += f", padded with {form.pad!r} on the {'right' if form.pads_right else 'left'} to the prompt's length"
        writing += f" {form.extra:+}" * bool(form.extra)
    return f"prompts are {fields!r}, and an answer is written {writing}"


def tap_name(tap: Tap) -> str:
    if tap.field == ANSWER:
        return f"the answer, {-tap.offset} back"
    text = f"{_field_name(tap.field)} from the {'right' if tap.from_right else 'left'}, "
    if not tap.moves:
        return text + f"always place {tap.offset + 1}"
    return text + (f"{abs(tap.offset)} {'back' if tap.offset < 0 else 'ahead'}" if tap.offset else "the same place")


def _field_name(field: int) -> str:
    return chr(ord("A") + field)


def _sign(character: str, blank: str = "·") -> str:
    return (
        blank
        if character == BLANK
        else repr(character)
        if character in "· " or not character.isprintable()
        else character
    )


def _quoted(pair: Known) -> str:
    return f"{shorten(pair.prompt)!r} → {shorten(pair.answer)!r}"


def located(pair: Known, most_lines: int | None = 3) -> str:
    named = pair.lines[:most_lines]
    lines = f"line{'s' * (len(named) > 1)} {', '.join(map(str, named))}"
    lines += f" and {len(pair.lines) - len(named):,} more" * (named != pair.lines)
    return f"{lines if named else 'the oracle'}: {_quoted(pair)}"


def _grid(alignment: Alignment, titles: Sequence[str], entries: Sequence[tuple[str, str]]) -> str:
    """A column for each context, with a row for each tap."""
    order = sorted(
        range(len(alignment.taps)), key=lambda n: (alignment.taps[n].field == ANSWER, -alignment.taps[n].offset)
    )
    rows = [["", *titles]]
    rows += [[f"reads {tap_name(alignment.taps[n])}", *(_sign(context[n]) for context, _ in entries)] for n in order]
    rows.append(["and writes", *(_sign(character, "end") for _, character in entries)])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  " + "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)


def worked_example(found: Fit) -> str:
    """A short pair with many different characters, and what each character of its answer reads."""

    def plainness(each: Reading) -> tuple[int, int]:
        return abs(each.case.length - _SHOWN_LENGTH), -len(set(each.case.pair.prompt + each.written))

    reading, alignment = min(found.readings[:2000], key=plainness), found.rule.alignment
    entries = list(reading.entries())[:_SHOWN_PLACES]
    grid = _grid(alignment, [f"#{place}" for place in range(1, len(entries) + 1)], entries)
    return f"In {_quoted(reading.case.pair)}, each character of the answer\n\n{grid}\n\n· is past the end of a text."


def conflict_text(template: Template, alignment: Alignment, conflict: Conflict) -> str:
    entries = [(conflict.context, (reading.written + BLANK)[place]) for reading, place in conflict.sides]
    titles = [f"{side} #{place + 1}" for side, (_, place) in zip(("first", "second"), conflict.sides, strict=True)]
    pairs = "\n".join(f"  {located(reading.case.pair)}" for reading, _ in conflict.sides)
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
    return "under 1%" if chance < 0.01 else "over 99%" if chance > 0.99 else f"about {chance:.0%}"


def notes(found: Fit, evidence: Evidence) -> list[str]:
    """Sentences on the rule, on what it rests on, and on its tests."""
    rule, coverage, taps = found.rule, found.coverage, found.rule.alignment.taps
    shown, inferred = (len(text) // (len(taps) + 1) for text in (rule.shown, rule.inferred))
    asked = [each.case.length for each in found.readings if not each.case.pair.lines]
    source = f", {len(asked):,} of them from the oracle and of length up to {max(asked):,}" if asked else ""
    sentences = [
        layout(rule.template, rule.alignment.form),
        f"each character follows from {len(taps)}: {'; '.join(map(tap_name, taps))}",
        f"the rule rests on {len(found.readings):,} different pairs{source}, which show {shown:,} "
        f"context{'s' * (shown != 1)}",
        f"the chance that an input of length {LONG:,} meets a context that they never showed is "
        + percent(coverage.chance(LONG)),
    ]
    if inferred:
        sentences.append(
            f"inferring {inferred:,} more from those that behave alike leaves a chance of "
            + percent(coverage.chance(LONG, inferring=True))
        )
    if found.exceptions:
        count = sum(pair.copies for pair in found.exceptions)
        sentences.append(
            f"{count:,} {'lines break' if count > 1 else 'line breaks'} the rule. If the answers there are right, the "
            f"rule is wrong, and at that rate it is wrong for {percent(-math.expm1(-LONG * found.fault_rate))} of the "
            f"inputs of length {LONG:,}. Those that are held out count against a model in its tests"
        )
    if len({case.length for case in [*evidence.cases, *evidence.held_out]}) == 1:
        sentences.append("all pairs have one length, so they cannot show how the rule goes on at any other")
    tests = []
    for length, cases in evidence.tests.items():
        low, high = min(case.length for case in cases), max(case.length for case in cases)
        span = f", of length {low:,} to {high:,}" * ((low, high) != (length, length))
        tests.append(f"{len(cases):,} at {length:,}{span}{' from the oracle' * (not cases[0].pair.lines)}")
    return [*sentences, f"a length is that of the longest field, and the held-out tests number {'; '.join(tests)}"]
