"""Sort, majority, flip-flop and associative recall, each against an oracle that reads only its tokens."""

from collections import Counter

import numpy as np
import pytest

import lengthgen as lg
from lengthgen.evaluation.predictor import read_answer
from lengthgen.tasks import Size
from tests.support.tasks import make_task


def examples(task, lengths=(2, 7, 24), count=12, hard=(False, True)):
    """Each example's symbols between BOS and EOS, and the places of those that are scored. EOS is at len(symbols)."""
    rng = np.random.default_rng(0)
    batches = [task.test_batch(rng, count, Size(n), kind) for n in lengths for kind in hard]
    for batch in filter(None, batches + [task.training_batch(rng, 60)] * (len(lengths) > 1)):
        for tokens, real, target in zip(batch.tokens, batch.real, batch.target, strict=True):
            first, *symbols, last = task.spell(tokens[real])
            assert first == last == "$"
            yield symbols, (np.flatnonzero(target) - 1).tolist()


@pytest.mark.parametrize("options", [{}, {"alphabet": 24}, {"alphabet": 3, "distinct": False}], ids=str)
def test_sort(options):
    seen = set()
    for symbols, scored in examples(make_task("sort", **options)):
        middle = symbols.index("=")
        given, written = (list(map(int, part)) for part in (symbols[:middle], symbols[middle + 1 :]))
        assert written == sorted(given) and scored == list(range(middle + 1, len(symbols) + 1))
        assert len(set(given)) == len(given) or "distinct" in options
        seen |= set(given)
    assert seen == set(range(options.get("alphabet", 150)))


def test_hard_sorts_have_no_gaps():
    for symbols, _ in examples(make_task("sort"), [9], hard=[True]):
        assert np.diff(list(map(int, symbols[10:]))).tolist() == [1] * 8


@pytest.mark.parametrize("alphabet", [2, 3, 26])
def test_majority(alphabet):
    for (*given, sign, winner), scored in examples(make_task("majority", alphabet=alphabet)):
        assert all(given.count(winner) > given.count(other) for other in set(given) - {winner}) and winner in given
        assert (sign, scored) == ("=", [len(given) + 1, len(given) + 2])


def test_every_count_of_zeros_but_a_tie_is_equally_likely_and_hard_votes_are_close():
    task = make_task("majority", alphabet=2)
    zeros = Counter(symbols[:6].count("0") for symbols, _ in examples(task, [6], 1200, hard=[False]))
    assert sorted(zeros) == [0, 1, 2, 4, 5, 6] and all(150 < count < 250 for count in zeros.values())
    for length, votes in ((6, [2, 4]), (7, [3, 4])):
        for symbols, _ in examples(make_task("majority"), [length], hard=[True]):
            assert sorted(Counter(symbols[:length]).values()) == votes


@pytest.mark.parametrize("ignore", [0.1, 0.8, 0.98])
def test_flip_flop(ignore):
    task = make_task("flip-flop", ignore=ignore)
    for symbols, scored in examples(task):
        assert (symbols[0], symbols[-2]) == ("w", "r")
        assert scored == [place + 1 for place, symbol in enumerate(symbols) if symbol == "r"]
        for place in scored:
            assert symbols[place] == symbols["".join(symbols).rindex("w", 0, place) + 1]
    ((symbols, _),) = examples(task, [20_000], 1)
    shares = [symbols[::2].count(instruction) / 20_000 for instruction in "iwr"]
    assert shares == pytest.approx([ignore, (1 - ignore) / 2, (1 - ignore) / 2], abs=0.01)


@pytest.mark.parametrize(("alphabet", "slots"), [(8192, 1), (49, 3)])
def test_associative_recall(alphabet, slots):
    for symbols, scored in examples(make_task("mqar", alphabet=alphabet, slots=slots)):
        numbers, pairs = list(map(int, symbols)), len(scored)
        table = dict(zip(numbers[: 2 * pairs : 2], numbers[1 : 2 * pairs : 2], strict=True))
        assert len(numbers) == 2 * pairs * (1 + slots) and len(set(table.values())) == pairs
        assert max(table) < alphabet // 2 <= min(table.values())
        assert all(place % 2 and place > 2 * pairs for place in scored)
        assert {numbers[place - 1]: numbers[place] for place in scored} == table


@pytest.mark.parametrize("power", [0.01, 1.0])
def test_a_query_comes_early_by_a_power_law(power):
    places = [scored[0] for _, scored in examples(make_task("mqar", slots=4, power=power), [1], 3000)]
    weights = np.arange(1, 5) ** (power - 1)
    assert [places.count(place) / 3000 for place in (3, 5, 7, 9)] == pytest.approx(weights / weights.sum(), abs=0.03)


@pytest.mark.parametrize(
    ("kind", "problem", "answer"),
    [
        ("sort", "17, 4 120,9 =", "4 9 17 120"),
        ("majority", "cab cc\n", "c"),
        ("flip-flop", "W1 i0 r w0i1r", "10"),
        ("mqar", "2 8, 3 50 ? 3 2", "50 8"),
    ],
)
def test_typed_problems(kind, problem, answer):
    task = make_task(kind)
    assert read_answer(task, task.pose(problem).response()) == answer


@pytest.mark.parametrize(
    ("kind", "problem"),
    [
        *(("sort", problem) for problem in ("", "3 150", "1,000", "3 = 4", "-1")),
        *(("majority", problem) for problem in ("", "abab", "a1")),
        *(("flip-flop", problem) for problem in ("", "r", "w1", "w1 r1", "w1 r i0", "i0 w1 r")),
        *(("mqar", problem) for problem in ("2 8", "2 8 ?", "2 8 ? 3", "2 8 2 9 ? 2", "2 8 3 ? 2", "2 9000 ? 2")),
    ],
)
def test_a_problem_without_one_answer_is_refused(kind, problem):
    with pytest.raises(lg.InputError, match=r"expected|no one symbol"):
        make_task(kind).pose(problem)


@pytest.mark.parametrize(
    ("kind", "length", "message"),
    [("sort", 151, "raise task.alphabet"), ("flip-flop", 1, "at least 2"), ("mqar", 4097, "at least 8,194")],
)
def test_a_length_that_cannot_be_drawn_is_refused(kind, length, message):
    with pytest.raises(lg.InputError, match=message):
        make_task(kind).footprint(Size(length))


@pytest.mark.parametrize("scored", [[True], [False, False], [0, 3], "10", True])
def test_flags_that_do_not_fit_the_response_are_refused(scored):
    class Partial(lg.Task):
        symbols = "ab"

        def example(self, rng, length):
            return lg.Example("a", "ab", scored=scored)

    with pytest.raises(lg.InputError, match="one True or False for each symbol"):
        Partial(Partial.Config()).footprint(None)
