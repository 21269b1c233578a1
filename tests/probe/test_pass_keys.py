"""The prompts that hide numbers."""

import pytest

from lengthgen.errors import InputError
from lengthgen.probe.quizzes.pass_keys import pass_key_quizzes
from lengthgen.probe.quizzes.quiz import PromptWriter
from lengthgen.probe.quizzes.whole_text import Frame, WholeText
from tests.support.probes import BYTE_TOKENS
from tests.support.tiny_models import byte_tokenizer


@pytest.mark.parametrize("whole", [None, WholeText(byte_tokenizer(), False)])
def test_prompts_have_their_size_and_their_needles_whole(whole):
    filler = BYTE_TOKENS.encode("x" * 600)[0]
    writer = PromptWriter(BYTE_TOKENS, Frame([], []), whole)
    for quiz in pass_key_quizzes("passkey", 3) + pass_key_quizzes("multikey", 3):
        tokens, answers = quiz.write(writer, filler, 500)
        text = byte_tokenizer().decode(tokens)
        assert len(tokens) == 500
        for needle, answer in zip(quiz.asked, answers, strict=True):
            assert byte_tokenizer().decode(tokens[answer]) == f" {needle.value}"
            assert text.count(needle.answer) == 2
            assert text[: text.index(needle.answer)].count("x") == text.count("x") * needle.depth // 100
            control = byte_tokenizer().decode(quiz.without_needles().write(writer, filler, 500)[0])
            assert control.count(needle.answer) == 1
            assert control.count(needle.question) == 1 + (len(quiz.hidden) > 1)
        with pytest.raises(InputError):
            quiz.write(writer, filler, 8)
