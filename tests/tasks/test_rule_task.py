"""Any alignment's contexts, against indexing by hand, and against what a stencil shows of a whole example."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from lengthgen.certify.contexts import RuleContexts
from lengthgen.tasks.rule import ANSWER, BLANK, Alignment, AnswerForm, Cutter, Rule, RuleFile, Tap, Template
from lengthgen.tasks.rule_task import RuleTask
from tests.support.tasks import make_task

LETTERS = "$ab→"
texts = st.text(LETTERS, max_size=9)
fields = st.integers(0, 1)
taps = st.sets(
    st.builds(Tap, fields, st.integers(-4, 4), st.booleans())
    | st.builds(Tap, fields, st.integers(0, 3), st.booleans(), st.just(False))
    | st.builds(Tap, st.just(ANSWER), st.integers(-4, -1)),
    min_size=1,
    max_size=8,
).map(lambda found: tuple(sorted(found)))


def by_hand(tap, prompt, written, place):
    text = written if tap.field == ANSWER else prompt[tap.field]
    at = tap.offset + place if tap.moves else tap.offset
    return text[-1 - at if tap.from_right else at] if 0 <= at < len(text) else BLANK


@given(taps, st.tuples(texts, texts), texts)
def test_a_whole_example_and_its_fragments_show_the_model_the_same(taps, prompt, written):
    alignment = Alignment(AnswerForm(), taps)
    contexts = ["".join(by_hand(tap, prompt, written, place) for tap in taps) for place in range(len(written) + 1)]
    assert alignment.contexts(prompt, written) == contexts

    shown = "".join(map("".join, zip(contexts, written + BLANK, strict=True)))
    template = Template(Cutter(",", trims=True), (None, ",", None), ("", ",", ""))
    task = RuleTask(RuleTask.Config(path="rule.json"))
    task.symbols, task.rule = LETTERS, Rule(template, alignment, (LETTERS,) * 2, (None,) * 2, 0, shown, "")
    space = RuleContexts(task, task.offsets)
    whole = space.read(task.example_of(prompt, written))
    assert ["".join(seen or BLANK for seen in context.seen) for context in whole] == contexts
    assert [context.expected for context in whole] == [*written, "<s>"]
    assert [space.read(task.fragments(entry[None]))[0] for entry in task.entries] == whole == task.contexts()


@given(st.integers(0, 10**9), st.integers(0, 12), st.integers(0, 2), st.booleans())
def test_a_padded_number_is_read_back(number, length, extra, backwards):
    form = AnswerForm("= ", ".", backwards, pad="0", extra=extra)
    written = form.write(f"= {number}.", length)
    assert written[:: -1 if backwards else 1] == str(number).zfill(length + extra)
    assert form.read(written) == f"= {number}."


def test_a_rule_keeps_its_folder_in_a_later_format(tmp_path):
    stored = Path(__file__).parents[1] / "stored/discovered-format-1/out"
    rule = RuleFile.read(stored / "rule.json")
    rule.write(tmp_path / "rule.json")
    for origin in (stored, tmp_path):
        task = make_task("rule", path="rule.json", train_length=min(rule.tests))
        assert task.prepare(origin, tmp_path / "cache")["digest"] == "061940cf716717ce"
