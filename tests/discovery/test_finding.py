"""From pairs to a rule, which is checked on prompts far longer than any pair's."""

import random
import sys

import pytest

from lengthgen.discovery import explanation
from lengthgen.discovery.fitting import find_conflict
from lengthgen.errors import InputError, NoRuleError
from tests.support import rules
from tests.support.rules import draw, find, follow


def assert_generalizes(rule, task):
    rng = random.Random(1)
    pairs = [task(rng, length) for length in (*range(1, 11), *[300] * 10)]
    assert [follow(rule, prompt) for prompt, _ in pairs] == [answer for _, answer in pairs]


@pytest.mark.parametrize(
    ("task", "count", "taps"),
    [
        (rules.ternary_sum, 2500, 5),
        (rules.ternary_difference, 2500, 5),
        (rules.quotient, 2000, 4),
        (rules.reverse, 200, 1),
        (rules.running_parity, 200, 2),
        (rules.shout, 300, 1),
        (rules.drop_the_first, 200, 1),
        (rules.snake_case, 2000, 1),
        (rules.after_a_word, 200, 1),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_found_rule_holds_at_any_length(task, count, taps):
    found = find(draw(task, count))
    assert (len(found.rule.alignment.taps), found.exceptions) == (taps, [])
    assert_generalizes(found.rule, task)


@pytest.mark.parametrize("task", [rules.ligature, rules.half])
def test_a_rare_case_is_not_taken_for_a_mistake(task):
    assert find(draw(task, 4000)).exceptions == []


@pytest.mark.parametrize(("count", "seed"), [(1000, 0), (1000, 4), (3000, 1)])
def test_one_short_answer_is_neither_a_mistake_nor_worth_a_tap(count, seed):
    found = find([*draw(rules.predecessor, count, seed=seed), ("10", "9")])
    assert (len(found.rule.alignment.taps), found.exceptions) == (3, [])
    numbers = [*range(1, 1200), 10**40, 11 * 10**40]
    assert [follow(found.rule, str(number)) for number in numbers] == [str(number - 1) for number in numbers]


def test_a_rule_that_the_longest_pairs_break_is_none():
    pairs = [
        *draw(rules.reverse, 4000, longest=8),
        *((text, text) for text, _ in draw(rules.reverse, 200, seed=1) if len(text) > 8),
    ]
    with pytest.raises(NoRuleError):
        find(pairs)


def test_too_many_wrong_pairs_are_told_from_no_rule():
    pairs = [
        (prompt, prompt if line % 20 == 0 else answer)
        for line, (prompt, answer) in enumerate(draw(rules.reverse, 1500))
    ]
    with pytest.raises(NoRuleError, match=r"It does fit 9\d% of the lines. At most 2% may be wrong"):
        find(pairs)


def of_one_length():
    rng = random.Random(0)
    return [(text := rules.word(rng, 5), rules.swap_ends(text)) for _ in range(600)]


def test_taps_that_span_more_than_any_pair_promise_nothing():
    found = find(of_one_length())
    assert (follow(found.rule, "abcde" * 9), found.chance(1000, inferring=True)) == (None, 1)
    assert any("all pairs have one length" in note for note in explanation.notes(found))


def test_a_field_of_one_size_grows_if_it_is_as_long_as_any():
    rule = find(draw(rules.difference_of_wide_numbers, 5000)).rule
    prompt, answer = rules.difference_of_wide_numbers(random.Random(1), 40)
    assert (rule.limits, follow(rule, prompt)) == ((None, None), answer)


def test_neither_order_nor_copies_change_the_rule():
    pairs = draw(rules.running_parity, 300)
    one, other = find(pairs), find(pairs[::-1] + pairs[:50])
    assert one.rule == other.rule
    assert [case.fields for case in one.evidence.held_out] == [case.fields for case in other.evidence.held_out]


def test_the_longest_pairs_are_kept_from_the_search():
    found = find(draw(rules.reverse, 600))
    used = {reading.case.pair.prompt for reading in found.readings}
    tested = {length: {case.pair.prompt for case in cases} for length, cases in found.evidence.tests.items()}
    assert (max(map(len, used)), {length: set(map(len, own)) for length, own in tested.items()}) == (
        9,
        {9: {9}, 10: {10}},
    )
    assert not used & tested[9]


@pytest.mark.parametrize("wrong", [1, 12])
def test_wrong_pairs_are_named_and_hide_no_rule(wrong):
    pairs, rng = draw(rules.ternary_sum, 2500), random.Random(wrong)
    lines = sorted(rng.sample([line for line, (_, answer) in enumerate(pairs, 1) if len(answer) > 2], wrong))
    for line in lines:
        prompt, answer = pairs[line - 1]
        pairs[line - 1] = prompt, answer[0] + str((int(answer[1]) + 1) % 3) + answer[2:]
    found = find(pairs)
    assert sorted(line for pair in found.exceptions for line in pair.lines) == lines
    assert_generalizes(found.rule, rules.ternary_sum)


def test_a_prompt_of_another_form_is_named_too():
    pairs = draw(rules.quotient, 2000)
    pairs[40] = "what is 12 by 2?", "3"
    assert [pair.lines for pair in find(pairs).exceptions] == [(41,)]


def test_sorting_has_no_rule():
    with pytest.raises(NoRuleError, match=r"(?s)conflict under it.*line \d+: '\d+' → '\d+'\n  line \d+: "):
        find(draw(rules.sort, 1500))


def test_a_conflict_is_one_context_with_two_characters():
    found = find(draw(rules.running_parity, 200))
    alignment = found.rule.alignment
    assert find_conflict(found.evidence.cases, alignment) == []
    blind = type(alignment)(alignment.form, alignment.taps[1:])  # it no longer sees the parity so far
    sides = find_conflict(found.evidence.cases, blind)
    (context,) = {reading.contexts[place] for reading, place in sides}
    assert [reading.case.pair.prompt[place] for reading, place in sides] == [context, context]
    assert {reading.case.pair.answer[place] for reading, place in sides} == {"0", "1"}


@pytest.mark.parametrize(
    "pairs",
    [
        draw(rules.reverse, 12),
        [("ab", "ba")] * 500,
        draw(rules.ternary_sum, 40),
        draw(rules.difference_of_wide_numbers, 150),
    ],
    ids=["a dozen", "copies of one", "a small table", "a large table"],
)
def test_too_few_pairs_are_not_taken_for_no_rule(pairs):
    with pytest.raises(InputError, match="too few pairs") as raised:
        find(pairs)
    assert not isinstance(raised.value, NoRuleError)


@pytest.fixture(scope="module")
def sparse():
    """Enough pairs to find the rule, and too few to show all its contexts."""
    return find(draw(rules.difference_of_wide_numbers, 2500, seed=2))


def test_inferred_contexts_agree_with_arithmetic(sparse):
    alignment, truth = sparse.rule.alignment, {}
    for prompt, answer in draw(rules.difference_of_wide_numbers, 1500, longest=60, seed=3):
        written = alignment.form.write(answer, sparse.rule.length(fields := sparse.rule.fields_of(prompt)))
        truth |= zip(alignment.contexts(fields, written), written + "\0", strict=True)
    inferred = sparse.rule.entries(sparse.rule.inferred)
    checked = inferred.keys() & truth.keys()
    assert len(checked) > 300
    assert {context: inferred[context] for context in checked} == {context: truth[context] for context in checked}


def test_the_chance_of_a_new_context_is_near_its_frequency(sparse):
    rule, rng = sparse.rule, random.Random(4)
    shown, new = rule.entries(rule.shown), []
    for prompt, answer in (rules.difference_of_wide_numbers(rng, 15) for _ in range(1500)):
        written = rule.alignment.form.write(answer, rule.length(fields := rule.fields_of(prompt)))
        new.append(not shown.keys() >= set(rule.alignment.contexts(fields, written)))
    assert 0.2 < sum(new) / len(new) < 0.9
    assert sparse.chance(15) == pytest.approx(sum(new) / len(new), abs=0.06)


@pytest.mark.parametrize(
    ("task", "count", "open_", "words"),
    [(rules.bracket_depth, 20_000, 20, "over 99%"), (rules.ternary_difference, 2500, 0, "under 1%")],
)
def test_the_chance_on_long_inputs_is_what_long_inputs_meet(task, count, open_, words):
    found, rng = find(draw(task, count)), random.Random(1)
    assert [follow(found.rule, task(rng, 1000)[0]) for _ in range(20)].count(None) == open_
    (note,) = [note for note in explanation.notes(found) if "never showed" in note]
    assert note.endswith(words)


@pytest.fixture
def few_questions(monkeypatch):
    monkeypatch.setattr("lengthgen.discovery.finding._ENOUGH_PAIRS", 2500)
    monkeypatch.setattr("lengthgen.discovery.oracle._DRAWN", 3000)
    monkeypatch.setattr("lengthgen.discovery.finding._LONG_TESTS", 5)


def test_an_oracle_corrects_a_rule_that_fits_only_short_prompts(few_questions):
    pairs = of_one_length()
    pairs[7] = pairs[7][0], "aaaaa"
    found = find(pairs, rules.swap_ends)
    assert (follow(found.rule, "abcde" * 9), [pair.lines for pair in found.exceptions]) == (
        rules.swap_ends("abcde" * 9),
        [(8,)],
    )


def test_a_rule_that_the_oracles_long_tests_refute_is_none(few_questions):
    with pytest.raises(NoRuleError, match="the oracle: "):
        find(draw(rules.reverse, 200), lambda prompt: prompt[::-1] if len(prompt) < 50 else prompt)


def test_an_oracle_fills_the_gaps_and_gives_long_tests(few_questions):
    found = find(draw(rules.ternary_sum, 40), rules.add_ternary)
    assert_generalizes(found.rule, rules.ternary_sum)
    long = found.evidence.tests[explanation.LONG]
    assert [(case.length, case.pair.answer) for case in long] == [
        (1000, rules.add_ternary(c.pair.prompt)) for c in long
    ]
    assert len(long) == 5


@pytest.mark.parametrize(
    ("oracle", "words"),
    [
        (str.upper, "returns '[A-E]+', where the pairs have"),
        (int, "raises ValueError"),
        (sys.exit, "raises SystemExit"),
    ],
)
def test_an_oracle_for_another_task_is_refused(oracle, words):
    with pytest.raises(InputError, match=f"the oracle disagrees .* {words}"):
        find(draw(rules.reverse, 200), oracle)


@pytest.mark.parametrize("write", ["{:,}".format, "{:.2E}".format, lambda n: f"{n:,}".replace(",", "\u00a0")])
def test_answers_that_a_spreadsheet_has_formatted_are_named_as_the_likely_cause(write):
    numbers = random.Random(0).sample(range(10**6), 40)
    with pytest.raises(InputError, match="thousands separators or exponents, as in line 1: "):
        find([(str(n), write(n + 1)) for n in numbers])
    with pytest.raises(InputError) as plain:
        find([(str(n), str(n * n)) for n in numbers])
    assert "thousands" not in str(plain.value)
