"""Each task against an oracle that reads only the text of its prompts."""

import math
import re
import sys
from collections import Counter, defaultdict
from itertools import accumulate, product
from operator import xor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lengthgen as lg
from lengthgen.ids import IDS
from lengthgen.tasks import TASKS, Size, numbers
from lengthgen.theory.nope_bound import nope_bound

sys.set_int_max_str_digits(0)
FORMATS = [
    {"zero_pad": pad, "reverse": reverse, "index_hints": hints}
    for pad, reverse, hints in product([True, False], ["answer", "all", "none"], [False, True])
]


def make(kind, **options):
    return TASKS.choose({"kind": kind, **options}).build()


def texts(task, sequences):
    return ["".join(task.spell(row[real])) for row, real in zip(sequences.tokens, sequences.real, strict=True)]


def examples(task):
    """The prompts and responses of training, random and hard examples."""
    rng = np.random.default_rng(0)
    batches = [task.training_batch(rng, 60)]
    batches += [task.test_batch(rng, 12, Size(n), hard) for n in (1, 2, 7, 23) for hard in (False, True)]
    for batch in batches:
        for text, target, real in zip(texts(task, batch), batch.target, batch.real, strict=True):
            prompt, response = re.fullmatch(r"\$([^$=]*)=([^$=]*)\$", text).groups()
            assert target[real].tolist() == [False] * (len(prompt) + 2) + [True] * (len(response) + 1)
            yield prompt, response


@pytest.mark.parametrize(
    ("kind", "options", "problem", "tokens", "ids"),
    [
        ("addition", {}, "653+49", "$653+049=2070$", ["04321432123450"]),
        ("addition", {"mirror_ids": True}, "653+49", "$653+049=2070$", ["02345234543210"]),
        ("addition", {"zero_pad": False, "reverse": "all"}, "653+49", "$356+94=207$", ["023412312340"]),
        ("addition", {"index_hints": True, "reverse": "all"}, "42+39", "$a2b4+a9b3=a1b8c0$", ["022331223312233440"]),
        ("multiplication", {}, "7595*79", "$7595*79=500006$", ["0345675676543210"]),
        (
            "multiplication",
            {"multiplier_digits": 1, "multiplier_first": True},
            "653*7",
            "$7*653=1754$",
            ["001432123450"],
        ),
        ("copy", {}, "3817", "$3817=3817$", ["02345123450"]),
        ("reverse", {}, "3817", "$3817=7183$", ["01234543210"]),
        ("parity", {}, "1101", "$1101=1001$", ["02345123450"]),
        ("minesweeper", {"row_marks": True}, "ME/EE", "$MEEE=/M1/11$", ["0232311231230", "0223312223330"]),
        ("minesweeper", {}, "MEE/EEM", "$MEEEEM=M2112M$", ["023423412342340", "022233312223330"]),
        (
            "many-operands",
            {},
            "57+48+96",
            "$057+048+096=000>750>501>102$",
            ["04321432143212341234123412340", "01111222233311112222333344440"],
        ),
    ],
)
def test_the_papers_examples(kind, options, problem, tokens, ids):
    task = make(kind, **options)
    example = task.pose(problem)
    assert texts(task, example) == [tokens]
    assert ["".join(map(str, level)) for level in example.places[0].T] == ids


@pytest.mark.parametrize("options", FORMATS, ids=str)
@pytest.mark.parametrize(("kind", "sign", "operation"), [("addition", "+", sum), ("multiplication", "*", math.prod)])
def test_arithmetic_against_pythons_integers(kind, sign, operation, options):
    task = make(kind, **options)
    for prompt, response in examples(task):
        written = [*prompt.split(sign), response]
        flips = [options["reverse"] == "all"] * 2 + [options["reverse"] != "none"]
        if options["index_hints"]:
            hints = [
                [task.codes[h] for h in text[::2][:: 1 if flip else -1]]
                for text, flip in zip(written, flips, strict=True)
            ]
            assert all(row == list(range(hints[0][0], hints[0][0] + len(row))) for row in hints)
            written = [text[1::2] for text in written]
        a, b, result = (text[::-1] if flip else text for text, flip in zip(written, flips, strict=True))
        assert int(result) == operation([int(a), int(b)])
        assert task.answer(response) == str(int(result))
        if options["zero_pad"]:
            assert len(result) == len(a) + (1 if kind == "addition" else 2)
        else:
            assert [a, result] == [str(int(a)), str(int(result))]


@pytest.mark.parametrize(
    ("kind", "oracle"),
    [
        ("copy", lambda text: text),
        ("reverse", lambda text: text[::-1]),
        ("parity", lambda text: "".join(map(str, accumulate(map(int, text), xor)))),
    ],
)
def test_strings(kind, oracle):
    for prompt, response in examples(make(kind)):
        assert response == oracle(prompt)


@pytest.mark.parametrize("one_length", [False, True])
def test_many_operands(one_length):
    for prompt, response in examples(make("many-operands", train_operands=12, one_length=one_length)):
        operands = prompt.split("+")
        width = len(str(len(operands) * (10 ** max(len(str(int(x))) for x in operands) - 1)))
        assert response.split(">") == [str(total).zfill(width)[::-1] for total in accumulate([0, *map(int, operands)])]
        assert {len(operand) for operand in operands} == {width}


def test_minesweeper():
    task, rng = make("minesweeper", min_length=5, train_length=9), np.random.default_rng(0)
    batch, shapes = task.training_batch(rng, 200), set()
    for text, places in zip(texts(task, batch), batch.places, strict=True):
        board, solved = text.strip("$").split("=")
        width = places[:, 0].max() - 1
        mines = {divmod(n, width) for n, cell in enumerate(board) if cell == "M"}
        for n, cell in enumerate(solved):
            y, x = divmod(n, width)
            assert cell == ("M" if (y, x) in mines else str(sum(abs(y - a) < 2 and abs(x - b) < 2 for a, b in mines)))
        shapes.add((width, len(board) // width))
    assert shapes == set(product(range(5, 10), repeat=2))


def test_operand_lengths_follow_the_paper():
    task, rng = make("addition", zero_pad=False, train_length=4), np.random.default_rng(0)
    pairs = Counter(
        tuple(map(len, re.findall(r"\d+", text)[:2])) for text in texts(task, task.training_batch(rng, 4000))
    )
    assert set(pairs) == set(product(range(1, 5), repeat=2))
    assert min(pairs.values()) > 190
    for text in texts(task, task.test_batch(rng, 50, Size(6, 3), False)):
        assert re.match(r"\$[1-9]\d{5}\+[1-9]\d\d=", text)


@pytest.mark.parametrize("options", [{"kind": "addition"}, {"kind": "multiplication"}, {"kind": "many-operands"}])
def test_one_length_needs_no_padding(options):
    task, rng = make(**options, one_length=True), np.random.default_rng(0)
    assert all(task.training_batch(rng, 20).real.all() for _ in range(10))


def test_hard_sums_carry_far():
    task = make("addition")
    found = texts(task, task.test_batch(np.random.default_rng(0), 100, Size(40), True))
    assert f"${'9' * 40}+{'0' * 39}1={'0' * 40}1$" in found
    for text in found:
        a, b = map(int, re.findall(r"\d+", text)[:2])
        carries = "".join(str(int(a % 10**n + b % 10**n >= 10**n)) for n in range(1, 41))
        assert "1" * 20 in carries
        assert len(str(a)) == 40


def test_hard_products_carry_far():
    task = make("multiplication", multiplier_digits=1)
    for text in texts(task, task.test_batch(np.random.default_rng(0), 30, Size(150), True)):
        assert "0" * 148 in text.partition("=")[2]


def test_spaces_come_in_training_only_and_are_never_targets():
    plain, spaced = make("addition"), make("addition", spaces=0.3)
    wanted, batch = (task.training_batch(np.random.default_rng(0), 100) for task in (plain, spaced))
    assert [text.replace(" ", "") for text in texts(spaced, batch)] == texts(plain, wanted)
    spaces = batch.tokens == spaced.codes[" "]
    assert spaces.sum() / (wanted.real.sum() - 100) == pytest.approx(0.3, abs=0.03)
    assert not batch.target[spaces].any()
    assert " " not in "".join(texts(spaced, spaced.test_batch(np.random.default_rng(0), 20, Size(9), False)))


@given(st.lists(st.sampled_from([0, 8, 9, 9, 9, 10, 18, 891]), min_size=1, max_size=60))
def test_carrying(columns):
    digits = numbers.carried(np.array([[*columns, 0, 0, 0]]))[0]
    assert int("".join(map(str, digits[::-1]))) == sum(total * 10**n for n, total in enumerate(columns))


@pytest.mark.parametrize(
    "typed",
    [
        "1234567+89", " 1234567 + 89 = \n", "1,234,567+89", "1 234 567 + 89", "1_234_567+0089", "1'234'567+89=",
        "12,34,567+89", "\ufeff1\u202f234\u202f567\t+\r\n89\r\n",
    ],
)  # fmt: skip
def test_numbers_as_people_type_them(typed):
    task = make("addition")
    assert texts(task, task.pose(typed)) == ["$1234567+0000089=65643210$"]


@pytest.mark.parametrize(
    "typed",
    [
        "",
        "12",
        "12+",
        "+3",
        "1+2+3",
        "-1+2",
        "1.5+2",
        "1.234+2",
        "1,23+4",
        "12 34+5",
        "1,,234+1",
        "1,234 567+1",
        "2²+1",
        "1e3+1",
        "1+2=3",
    ],
)
def test_anything_else_is_refused(typed):
    with pytest.raises(lg.InputError):
        make("addition").pose(typed)


def assigned(options, task, sequences, training, seed=0):
    scheme = IDS.choose(options).build()
    scheme.config = scheme.settle(task.footprint(None), task.footprint(Size(20)))
    return sequences.batch(scheme, np.random.default_rng(seed), training)


def test_coupled_training_reaches_every_row_and_keeps_offsets():
    task = make("addition")
    sequences = task.training_batch(np.random.default_rng(0), 500)
    moved, lowest = (assigned("coupled", task, sequences, training).ids[..., 0] for training in (True, False))
    assert moved.unique().tolist() == list(range(23))
    assert ((moved == 0) == (lowest == 0)).all()
    assert all(len((a - b)[b > 0].unique()) == 1 for a, b in zip(moved, lowest, strict=True))


def test_random_start_and_randomized_ids():
    task = make("copy")
    sequences = task.training_batch(np.random.default_rng(0), 500)
    batch = assigned("random-start", task, sequences, True)
    assert batch.ids[batch.real].unique().tolist() == list(range(42))
    assert (batch.ids[..., 0].diff()[batch.real[:, 1:]] == 1).all()
    assert assigned("random-start", task, sequences, False).ids[0, :3, 0].tolist() == [0, 1, 2]
    draws = [assigned({"kind": "randomized", "max_id": 99}, task, sequences, False, seed).ids for seed in (0, 1)]
    assert all(len(ids) == 1 and (ids.flatten().diff() > 0).all() and ids.max() <= 99 for ids in draws)
    assert (draws[0] != draws[1]).any()


def test_abacus_ids():
    task = make("addition", zero_pad=False, reverse="all")
    example = task.pose("653+49")
    assert assigned("abacus", task, example, False).ids.flatten().tolist() == [0, 1, 2, 3, 0, 1, 2, 0, 1, 2, 3]
    firsts = {
        int(assigned({"kind": "abacus", "max_offset": 3}, task, example, True, seed).ids[0, 1]) for seed in range(40)
    }
    assert firsts == {1, 2, 3, 4}


def test_the_nope_bound():
    groups = defaultdict(Counter)
    for a, b in product(range(10, 100), repeat=2):
        groups[tuple(sorted(f"{a}{b}"))][a + b] += 1
    assert nope_bound(2) == (sum(max(sums.values()) for sums in groups.values()), 8100) == (2668, 8100)
    assert nope_bound(3) == (50_150, 810_000)
    assert nope_bound(4) == (765_139, 81_000_000)
    assert nope_bound(5) == (10_033_314, 8_100_000_000)
