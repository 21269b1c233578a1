"""Takes pairs to a rule, or to the reason that there is none."""

from collections.abc import Sequence
from itertools import compress, islice
from typing import NamedTuple

from lengthgen.discovery import explanation
from lengthgen.discovery.completion import MOST_CONTEXTS
from lengthgen.discovery.evidence import NOISE, Evidence, Known, read_evidence, tolerated
from lengthgen.discovery.fitting import Fit, find_conflict, fit, read
from lengthgen.discovery.forms import templates
from lengthgen.discovery.oracle import Function, Oracle
from lengthgen.discovery.search import MOST_TAPS, REACH, search, share_that_fits
from lengthgen.errors import InputError, NoRuleError
from lengthgen.tasks.rule.alignment import Alignment
from lengthgen.tasks.rule.rule import Rule
from lengthgen.tasks.rule.spelling import Fields

FEWEST_PAIRS = 20
_MOST_OPEN = 0.1
"""The most that a prompt like those of the pairs may risk a context that the rule leaves open."""
_ENOUGH_PAIRS, _DRAWN, _ROUNDS, _LONG_TESTS = 30_000, 100_000, 4, 100
"""With an oracle: the pairs to search in, the prompts to look through in a round, the rounds, and the long tests."""
_LONGER = 200
"""How many prompts past the pairs' lengths it is asked for in a round."""


class Finding(NamedTuple):
    fit: Fit
    evidence: Evidence


class _TooFewError(InputError):
    """An error for pairs that some rule fits, and that show too little of it."""


def find_rule(pairs: Sequence[Known], function: Function | None) -> Finding:
    """Try each way to cut the prompts, until no pair breaks the rule. If there is none, raise the likeliest error."""
    if len(pairs) < FEWEST_PAIRS:
        raise InputError(f"too few pairs: {len(pairs)} are different, and the least is {FEWEST_PAIRS}")
    errors, best = list[InputError](), None
    for evidence in (read_evidence(pairs, template) for template in templates(pairs)):
        try:
            if evidence.cases:
                found = _settle(evidence) if function is None else _settle_with(function, evidence)
                if best is None or 2 * len(found.exceptions) < len(best.fit.exceptions):
                    best = Finding(found, evidence)
                if not found.exceptions:
                    break
        except (NoRuleError, _TooFewError) as error:
            errors.append(error)
    if best is None:
        first = errors[0] if errors else InputError("too few pairs: nearly all of them have the same prompt")
        raise type(first)(f"{first}{explanation.formatting_doubt(pairs)}")
    return best


def _settle(evidence: Evidence, earlier: Fit | None = None) -> Fit:
    """Find a rule that nearly all pairs follow. An earlier alignment is kept if no new pair breaks it."""
    if earlier is not None:
        found = fit(evidence, earlier.rule.alignment)
        if found is not None and all(
            pair.lines and (not evidence.strict or pair in evidence.misfits) for pair in found.exceptions
        ):
            return found
    fitting, nearest, fewest_exact = search(evidence.cases, evidence.grows, evidence.strict)
    if fitting is None or (found := fit(evidence, fitting)) is None:
        raise _no_rule(evidence, nearest)
    everything = [*(case.pair for case in [*evidence.cases, *evidence.held_out]), *evidence.misfits]
    broken, is_open = sum(pair.copies for pair in found.exceptions), found.coverage.chance(inferring=True) > _MOST_OPEN
    if is_open and not _is_plausible(found, broken, fewest_exact):
        raise _no_rule(evidence, nearest)
    if is_open:
        share = explanation.percent(found.coverage.chance(inferring=True))
        raise _TooFewError(
            f"too few pairs: a rule that reads {len(fitting.taps)} characters may fit these {len(everything):,}, but "
            f"{share} of new prompts like them would meet a context that they neither show nor imply. Give several "
            "times as many pairs, or an oracle."
        )
    # Mistakes in the pairs are spread evenly. Those of a wrong rule gather in the longest.
    wrong, longest = {pair[:2] for pair in found.exceptions}, [case.pair for case in evidence.held_out]
    if (broken > tolerated(everything) and not evidence.strict) or sum(
        pair.copies for pair in longest if pair[:2] in wrong
    ) > 2 * tolerated(longest) + 2:
        raise _no_rule(evidence, fitting)
    if len(found.rule.table) > MOST_CONTEXTS:
        raise InputError(f"the rule has {len(found.rule.table):,} contexts; the most is {MOST_CONTEXTS:,}")
    return found


def _is_plausible(found: Fit, broken: int, fewest_exact: int) -> bool:
    """Whether more pairs could bear out a table that is mostly unseen. With enough taps, such a table fits anything."""
    return len(found.rule.alignment.taps) <= 4 or fewest_exact <= 6 or found.repeats >= max(100, 50 * broken)


def _no_rule(evidence: Evidence, best: Alignment) -> InputError:
    cases = [*evidence.cases, *evidence.held_out]
    conflict = find_conflict(cases, best)
    if conflict is None:
        return _TooFewError(f"too few pairs: {len(cases):,} of them have one form, and cannot tell rules apart")
    fitting, is_asked = share_that_fits(cases, best), not all(case.pair.lines for case in cases)
    return NoRuleError(
        f"No rule fits these pairs in which at most {MOST_TAPS} characters, at most {REACH} places away, decide each "
        f"character of an answer. {explanation.conflict_text(evidence.template, best, conflict)}"
        + f"\n\nIt does fit {fitting:.0%} of the lines. At most {NOISE:.0%} may be wrong." * (0.8 < fitting < 1 - NOISE)
        + "\n\nWith so few pairs, a rule with many contexts could also have been missed."
        * (len(cases) < 5000 and not is_asked)
    )


def _settle_with(function: Function, evidence: Evidence) -> Fit:
    """As `_settle`, with the oracle's answers where the pairs lack some, and with its tests on long prompts."""
    oracle = Oracle(function, evidence)
    try:
        found = _settle(evidence)
    except (NoRuleError, _TooFewError):
        if not (more := [*filter(None, map(oracle.ask, oracle.prompts(max(_ENOUGH_PAIRS - len(evidence.cases), 0))))]):
            raise
        evidence.cases += more
        found = _settle(evidence)
    for _ in range(_ROUNDS):
        if not _ask_for_gaps(oracle, found.rule, evidence) | _trust_the_oracle(oracle, found, evidence):
            break
        found = _settle(evidence, found)
    if max(evidence.tests) < explanation.LONG:
        asked = filter(None, map(oracle.ask, oracle.prompts(10 * _LONG_TESTS, explanation.LONG)))
        if not (long := list(islice(asked, _LONG_TESTS))):
            raise InputError(f"the oracle answered none of the prompts of length {explanation.LONG:,}")
        evidence.tests[explanation.LONG] = long
    if _is_refuted(oracle, found, evidence) or any(
        each.breaks(found.rule.table)
        for each in read(evidence.held_out, found.rule.alignment)[0]
        if not each.case.pair.lines
    ):
        raise _no_rule(evidence, found.rule.alignment)
    return found


def _is_refuted(oracle: Oracle, found: Fit, evidence: Evidence) -> bool:
    """Whether a pair breaks the rule although the oracle has its answer too."""
    misfits = {pair[:2] for pair in evidence.misfits}
    return any(oracle.confirms(pair) for pair in found.exceptions if pair[:2] not in misfits)


def _trust_the_oracle(oracle: Oracle, found: Fit, evidence: Evidence) -> bool:
    """If it refutes the rule, set aside the pairs that it refutes too, and bind the search to the rest. Say if so."""
    if not _is_refuted(oracle, found, evidence):
        return False
    broken = {pair[:2] for pair in found.exceptions}
    cases = sorted(evidence.cases, key=lambda case: case.pair[:2] not in broken)  # the search reads the first ones
    confirmed = [oracle.confirms(case.pair) for case in cases]
    evidence.misfits += [case.pair for case, stays in zip(cases, confirmed, strict=True) if not stays]
    evidence.cases, evidence.strict = list(compress(cases, confirmed)), True
    evidence.cases += filter(None, map(oracle.ask, oracle.prompts(max(_ENOUGH_PAIRS - len(cases), 0))))
    return True


def _ask_for_gaps(oracle: Oracle, rule: Rule, evidence: Evidence) -> bool:
    """Add a pair for each drawn prompt that meets a context that no pair has shown. Say whether there was any.

    Some longer prompts are asked for in any case, and added if the rule has another answer.
    """
    shown, alignment, before = set(rule.entries(rule.shown)), rule.alignment, len(evidence.cases)

    def is_new(fields: Fields) -> bool:
        return not shown.issuperset(alignment.contexts(fields, rule.write(fields).text))

    longest = max(min(evidence.tests), 10)
    for case in filter(None, map(oracle.ask, filter(is_new, oracle.prompts(_DRAWN * 10 // longest)))):
        evidence.cases.append(case)
        shown.update(alignment.contexts(case.fields, alignment.form.write(case.pair.answer, case.length)))
    for case in filter(None, map(oracle.ask, oracle.prompts(_LONGER, 2 * longest + 2 * REACH))):
        if rule.write(case.fields) != (alignment.form.write(case.pair.answer, case.length), True):
            evidence.cases.insert(0, case)
    return len(evidence.cases) > before
