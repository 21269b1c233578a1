"""Takes pairs to a rule, or to the reason that there is none."""

from collections.abc import Sequence
from itertools import islice

from lengthgen.discovery import explanation
from lengthgen.discovery.evidence import NOISE, Evidence, Known, count_lines, tolerated
from lengthgen.discovery.fitting import MOST_CONTEXTS, Fit, find_conflict, fit, read
from lengthgen.discovery.forms import templates
from lengthgen.discovery.oracle import Function, Oracle
from lengthgen.discovery.search import MOST_TAPS, REACH, Search, share_that_fits
from lengthgen.errors import InputError, NoRuleError
from lengthgen.tasks.rule import Alignment

FEWEST_PAIRS = 20
_MOST_OPEN = 0.1
"""The most that a prompt like those of the pairs may risk a context that the rule leaves open."""

# What an oracle is asked for.
_ENOUGH_PAIRS = 30_000
_ROUNDS = 4
_LONG_TESTS = 100


class _TooFewError(InputError):
    """An error for pairs that some rule fits, and that show too little of it."""


def find_rule(pairs: Sequence[Known], function: Function | None) -> Fit:
    """Try each way to cut the prompts, until no pair breaks the rule. If there is none, raise the likeliest error."""
    if len(pairs) < FEWEST_PAIRS:
        raise InputError(f"too few pairs: {len(pairs)} are different, and the least is {FEWEST_PAIRS}")
    errors: list[InputError] = []
    best = None
    for template in templates(pairs):
        evidence = Evidence(pairs, template)
        if not evidence.cases:
            continue
        try:
            found = _fit_rule(evidence) if function is None else _fit_with_oracle(evidence, function)
        except (NoRuleError, _TooFewError) as error:
            errors.append(error)
            continue
        # A later template is less likely, so it must do much better.
        if best is None or 2 * len(found.exceptions) < len(best.exceptions):
            best = found
        if not found.exceptions:
            break
    if best is None:
        first = errors[0] if errors else InputError("too few pairs: nearly all of them have the same prompt")
        raise type(first)(f"{first}{explanation.formatting_doubt(pairs)}")
    return best


def _fit_rule(evidence: Evidence) -> Fit:
    """Search for a rule that nearly all pairs follow."""
    fitting, nearest, fewest_exact = Search(evidence).run(evidence.strict)
    found = None if fitting is None else fit(evidence, fitting)
    if found is None:
        raise _no_rule(evidence, nearest)
    alignment = found.rule.alignment
    pairs = [case.pair for case in evidence.all_cases] + evidence.misfits
    chance_open = found.chance(inferring=True)
    if chance_open > _MOST_OPEN:
        # With enough taps, a table that is mostly unseen fits anything, and more pairs would not bear it out.
        many_taps = len(alignment.taps) > 4 and fewest_exact > 6
        repeats = sum(count - 1 for count in found.inner_counts)
        if many_taps and repeats < max(100, 50 * count_lines(found.exceptions)):
            raise _no_rule(evidence, nearest)
        raise _TooFewError(
            f"too few pairs: a rule that reads {len(alignment.taps)} characters may fit these {len(pairs):,}, but "
            f"{explanation.percent(chance_open)} of new prompts like them would meet a context that they neither show "
            "nor imply. Give several times as many pairs, or an oracle."
        )
    if count_lines(found.exceptions) > tolerated(pairs) and not evidence.strict:
        raise _no_rule(evidence, alignment)
    # Mistakes in the pairs are spread evenly. Those of a wrong rule gather in the longest.
    longest = {case.pair for case in evidence.held_out}
    if count_lines(longest.intersection(found.exceptions)) > 2 * tolerated(longest) + 2:
        raise _no_rule(evidence, alignment)
    if len(found.rule.table) > MOST_CONTEXTS:
        raise InputError(f"the rule has {len(found.rule.table):,} contexts; the most is {MOST_CONTEXTS:,}")
    return found


def _no_rule(evidence: Evidence, best: Alignment) -> InputError:
    """The error that shows how the best alignment fails."""
    cases = evidence.all_cases
    conflict = find_conflict(cases, best)
    if not conflict:
        return _TooFewError(f"too few pairs: {len(cases):,} of them have one form, and cannot tell rules apart")
    text = (
        f"No rule fits these pairs in which at most {MOST_TAPS} characters, at most {REACH} places away, decide each "
        f"character of an answer. {explanation.conflict_text(evidence.template, best, conflict)}"
    )
    share = share_that_fits(cases, best)
    if 0.8 < share < 1 - NOISE:
        text += f"\n\nIt does fit {share:.0%} of the lines. At most {NOISE:.0%} may be wrong."
    if len(cases) < 5000 and all(case.pair.lines for case in cases):
        text += "\n\nWith so few pairs, a rule with many contexts could also have been missed."
    return NoRuleError(text)


def _fit_with_oracle(evidence: Evidence, function: Function) -> Fit:
    """As `_fit_rule`, with the oracle's answers where the pairs lack some, and with its tests on long prompts."""
    oracle = Oracle(function, evidence)
    try:
        found = _fit_rule(evidence)
    except (NoRuleError, _TooFewError):
        if not oracle.add_pairs(_ENOUGH_PAIRS - len(evidence.cases)):
            raise
        found = _fit_rule(evidence)
    for _ in range(_ROUNDS):
        added = oracle.fill_gaps(found.rule)
        if oracle.refutes(found):
            missing = _ENOUGH_PAIRS - len(evidence.cases)
            oracle.vet_pairs(found)
            oracle.add_pairs(missing)
        elif not added:
            break
        # The alignment is kept if no pair that the oracle gave or confirmed breaks it.
        refitted = fit(evidence, found.rule.alignment)
        if refitted is not None and all(map(oracle.may_be_wrong, refitted.exceptions)):
            found = refitted
        else:
            found = _fit_rule(evidence)
    if max(evidence.tests) < explanation.LONG:
        long = list(islice(oracle.ask(oracle.prompts.draw(10 * _LONG_TESTS, explanation.LONG)), _LONG_TESTS))
        if not long:
            raise InputError(f"the oracle answered none of the prompts of length {explanation.LONG:,}")
        evidence.tests[explanation.LONG] = long
    asked = read([case for case in evidence.held_out if not case.pair.lines], found.rule.alignment)
    if oracle.refutes(found) or any(reading.breaks(found.rule.table) for reading in asked):
        raise _no_rule(evidence, found.rule.alignment)
    return found
