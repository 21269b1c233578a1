"""What an adaptation trains on."""

from itertools import combinations

import numpy as np
import pytest

from lengthgen.adaptation.chats import Chat
from lengthgen.adaptation.lessons import LessonMix, LessonWriter
from lengthgen.adaptation.records import draw_records
from lengthgen.adaptation.texts import split_texts
from lengthgen.probe.loading import prompt_writer
from lengthgen.probe.passages import select
from tests.adaptation.conftest import WORDS, sentences
from tests.support.probes import BYTE_TOKENS, random_document
from tests.support.tiny_models import CHAT, byte_tokenizer


def lessons(size, length, template=None, text_size=400, count=150, trained=None):
    writer = prompt_writer(byte_tokenizer(template=template), True)
    text = np.array(writer.encode(sentences(0, text_size)))
    chats = [Chat(text[: size // 3].tolist(), [1, 2, 3], [4, 5]), Chat([], [1, 2], [3])] if template else []
    lessons = LessonWriter(
        writer, writer.without_template([]), text, WORDS, chats, size, trained or min(4 * size, length), length
    )
    mix = LessonMix(chats=0.15, plain=0.25)
    return [lesson for seed in range(count) for lesson in lessons.write(np.random.default_rng(seed), mix)]


@pytest.mark.parametrize("template", [None, CHAT])
@pytest.mark.parametrize(("size", "length"), [(40, 41), (64, 300), (200, 10**6), (512, 513), (512, 8192)])
def test_a_lesson_is_short_and_stands_for_every_token_of_its_input_once(size, length, template):
    ends = set()
    for lesson in lessons(size, length, template, text_size=size // 4):
        positions, counts, _ = lesson.layout
        assert len(lesson.tokens) == len(positions) <= size
        assert positions[0] == 0
        assert (np.diff(positions) > 0).all()
        assert counts.sum() + (counts == 0).sum() == pytest.approx(positions[-1] + 1)
        assert lesson.imitated.min() > 0
        ends.add(positions[-1] + 1)
    assert max(ends) == length
    assert min(ends) < size


@pytest.mark.parametrize("template", [None, CHAT])
def test_each_answer_stands_earlier_where_its_question_can_see_it(template):
    farthest = 0
    for lesson in lessons(512, 8192, template):
        layout = lesson.layout
        seen = BYTE_TOKENS.decode(lesson.tokens[layout.stands_for > 0].tolist())
        assert "Code for" not in BYTE_TOKENS.decode(lesson.tokens.tolist())
        for stretch in set(layout.stretch[lesson.recalled]):
            slots = layout.slots_of(stretch)
            assert (layout.stands_for[slots] == 0).all()
            lead = BYTE_TOKENS.decode(lesson.tokens[slots].tolist()).split(
                "A:" if 257 in lesson.tokens[slots] else "\n", 1
            )[1]
            assert seen.count(f"\n{lead}") == 1
            farthest = max(farthest, layout.positions[slots[0]] - layout.positions[seen.index(lead)])
    assert farthest > 8000


def test_text_alone_reaches_up_to_the_trained_length_and_no_further():
    ends = [lesson.layout.positions[-1] + 1 for lesson in lessons(512, 8192, count=400) if not len(lesson.recalled)]
    assert 1900 < max(ends) <= 2048
    assert np.mean(np.array(ends) <= 512) == pytest.approx(0.5, abs=0.15)


def test_the_source_answers_about_a_far_text_as_if_it_were_near():
    far = [lesson for lesson in lessons(512, 8192, CHAT) if lesson.layout.positions[-1] > 2048]
    assert {(len(lesson.recalled) > 0, lesson.source_length) for lesson in far} == {(True, 2048), (False, 512)}


def test_values_often_start_alike_so_that_a_first_token_does_not_give_the_rest_away():
    alike = []
    for seed in range(100):
        values = [record.question.references[0] for record in draw_records(WORDS, 8, np.random.default_rng(seed))]
        if values[0].isdigit():
            alike += [one[0] == other[0] for one, other in combinations(values, 2)]
    assert np.mean(alike) > 0.16  # of all ten digits, 0.1 would


def test_the_test_and_a_probe_read_text_that_is_not_trained_on(tmp_path):
    for number in range(30):
        (tmp_path / f"{number}.txt").write_text(random_document(number // 2 * 2))  # each comes twice
    texts = split_texts(str(tmp_path), "text", BYTE_TOKENS, 64, 1000)
    training, test = (BYTE_TOKENS.decode(part.tolist()) for part in texts[:2])
    assert len(training) == pytest.approx(2 * len(test), abs=3)
    assert not any(test[start : start + 40] in training for start in range(0, len(test) - 40, 20))
    for passage in select(str(tmp_path), "text", BYTE_TOKENS, 1000, 2).split(2, screening=False)[0]:
        assert BYTE_TOKENS.decode(passage.tokens.tolist()) in test
