"""Takes pairs to a rule, or to the reason that there is none."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from lengthgen.discovery import explanation
from lengthgen.discovery.completion import MOST_CONTEXTS
from lengthgen.discovery.evidence import NOISE, Evidence, Known, count_lines, read_evidence, tolerated
from lengthgen.discovery.fitting import Fit, find_conflict, fit, read
from lengthgen.discovery.forms import templates
from lengthgen.discovery.oracle import Function, Oracle
from lengthgen.discovery.search import MOST_TAPS, REACH, search, share_that_fits
from lengthgen.errors import InputError, NoRuleError
from lengthgen.tasks.rule import Alignment, Fields, Rule

FEWEST_PAIRS = 20
_MOST_OPEN = 0.1
"""The most that a prompt like those of the pairs may risk a context that the rule leaves open."""

# What an oracle is asked for.
_ENOUGH_PAIRS = 30_000
_ROUNDS = 4
_DRAWN = 100_000
"""The prompts of length 10 that a round looks through for new contexts."""
_LONGER = 200
"""The prompts past the pairs' lengths in a round."""
_LONG_TESTS = 100


class Finding(NamedTuple):
    fit: Fit
    evidence: Evidence


class _TooFewError(InputError):
    """An error for pairs that some rule fits, and that show too little of it."""


def find_rule(pairs: Sequence[Known], function: Function | None) -> Finding:
    """Try each way to cut the prompts, until no pair breaks the rule. If there is none, raise the likeliest error."""
    if len(pairs) < FEWEST_PAIRS:
        raise InputError(f"too few pairs: {len(pairs)} are different, and the least is {FEWEST_PAIRS}")
    errors: list[InputError] = []
    best = None
    for template in templates(pairs):
        evidence = read_evidence(pairs, template)
        if not evidence.cases:
            continue
        try:
            found = _fit_rule(evidence) if function is None else _fit_with_oracle(Oracle(function, evidence), evidence)
        except (NoRuleError, _TooFewError) as error:
            errors.append(error)
            continue
        # A later template is less likely, so it must do much better.
        if best is None or 2 * len(found.exceptions) < len(best.fit.exceptions):
            best = Finding(found, evidence)
        if not found.exceptions:
            break
    if best is None:
        first = errors[0] if errors else InputError("too few pairs: nearly all of them have the same prompt")
        raise type(first)(f"{first}{explanation.formatting_doubt(pairs)}")
    return best


def _fit_rule(evidence: Evidence) -> Fit:
    """Search for a rule that nearly all pairs follow."""
    fitting, nearest, fewest_exact = search(evidence.cases, evidence.grows, evidence.strict)
    found = None if fitting is None else fit(evidence, fitting)
    if found is None:
        raise _no_rule(evidence, nearest)
    alignment = found.rule.alignment
    pairs = [case.pair for case in evidence.all_cases] + evidence.misfits
    chance_open = found.coverage.chance(inferring=True)
    if chance_open > _MOST_OPEN:
        if not _is_plausible(found, fewest_exact):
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


def _is_plausible(found: Fit, fewest_exact: int) -> bool:
    """Whether more pairs could bear out a table that is mostly unseen. With enough taps, such a table fits anything."""
    few_taps = len(found.rule.alignment.taps) <= 4 or fewest_exact <= 6
    return few_taps or found.repeats >= max(100, 50 * count_lines(found.exceptions))


def _no_rule(evidence: Evidence, best: Alignment) -> InputError:
    """The error that shows how the best alignment fails."""
    cases = evidence.all_cases
    conflict = find_conflict(cases, best)
    if conflict is None:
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


def _fit_with_oracle(oracle: Oracle, evidence: Evidence) -> Fit:
    """As `_fit_rule`, with the oracle's answers where the pairs lack some, and with its tests on long prompts."""
    try:
        found = _fit_rule(evidence)
    except (NoRuleError, _TooFewError):
        more = list(oracle.ask(oracle.prompts(max(_ENOUGH_PAIRS - len(evidence.cases), 0))))
        if not more:
            raise
        evidence.cases += more
        found = _fit_rule(evidence)
    for _ in range(_ROUNDS):
        added = _ask_for_gaps(oracle, found.rule, evidence)
        if _is_refuted(oracle, found, evidence):
            _trust_the_oracle(oracle, found, evidence)
        elif not added:
            break
        found = _refit(evidence, found.rule.alignment)
    if max(evidence.tests) < explanation.LONG:
        long = list(islice(oracle.ask(oracle.prompts(10 * _LONG_TESTS, explanation.LONG)), _LONG_TESTS))
        if not long:
            raise InputError(f"the oracle answered none of the prompts of length {explanation.LONG:,}")
        evidence.tests[explanation.LONG] = long
    asked = read([case for case in evidence.held_out if not case.pair.lines], found.rule.alignment)
    if _is_refuted(oracle, found, evidence) or any(reading.breaks(found.rule.table) for reading in asked):
        raise _no_rule(evidence, found.rule.alignment)
    return found


def _refit(evidence: Evidence, alignment: Alignment) -> Fit:
    """Keep an alignment if no pair that the oracle gave or confirmed breaks it, or else search again."""

    def may_be_wrong(pair: Known) -> bool:
        return bool(pair.lines) and (not evidence.strict or pair in evidence.misfits)

    found = fit(evidence, alignment)
    if found is not None and all(map(may_be_wrong, found.exceptions)):
        return found
    return _fit_rule(evidence)


def _is_refuted(oracle: Oracle, found: Fit, evidence: Evidence) -> bool:
    """Whether a pair breaks the rule although the oracle has its answer too."""
    misfits = set(evidence.misfits)
    return any(oracle.confirms(pair) for pair in found.exceptions if pair not in misfits)


def _trust_the_oracle(oracle: Oracle, found: Fit, evidence: Evidence) -> None:
    """Set aside the pairs that the oracle refutes, and bind the search to all the others."""
    exceptions = set(found.exceptions)
    cases = sorted(evidence.cases, key=lambda case: case.pair not in exceptions)  # the search reads the first ones
    evidence.cases = []
    for case in cases:
        if oracle.confirms(case.pair):
            evidence.cases.append(case)
        else:
            evidence.misfits.append(case.pair)
    evidence.cases += oracle.ask(oracle.prompts(max(_ENOUGH_PAIRS - len(cases), 0)))
    evidence.strict = True


def _ask_for_gaps(oracle: Oracle, rule: Rule, evidence: Evidence) -> bool:
    """Add a pair for each drawn prompt that meets a context that no pair has shown. Say whether any was added.

    Some longer prompts are asked for in any case, and added if the rule has another answer.
    """
    alignment = rule.alignment
    shown = set(rule.entries(rule.shown))
    before = len(evidence.cases)

    def is_new(fields: Fields) -> bool:
        return not shown.issuperset(alignment.contexts(fields, rule.write(fields).text))

    longest = max(min(evidence.tests), 10)
    for case in oracle.ask(filter(is_new, oracle.prompts(_DRAWN * 10 // longest))):
        evidence.cases.append(case)
        shown.update(alignment.contexts(case.fields, case.written(alignment.form)))
    for case in oracle.ask(oracle.prompts(_LONGER, 2 * longest + 2 * REACH)):
        text, ended = rule.write(case.fields)
        if not ended or text != case.written(alignment.form):
            evidence.cases.insert(0, case)  # the search reads the first ones
    return len(evidence.cases) > before
