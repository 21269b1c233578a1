"""The prompts that hide numbers."""

import pytest

from lengthgen.errors import InputError
from lengthgen.probe.retrieval import retrieval_prompts, write_prompt
from tests.support.probes import BYTE_TOKENS
from tests.support.tiny_models import byte_tokenizer


def test_prompts_have_their_size_and_their_needles_whole():
    filler = BYTE_TOKENS.encode("x" * 600)[0]
    for prompt in (prompt for some in retrieval_prompts(3).values() for prompt in some):
        tokens, answers = write_prompt(prompt, filler, BYTE_TOKENS, 500)
        text = byte_tokenizer().decode(tokens)
        assert len(tokens) == 500
        for needle, answer in zip(prompt.asked, answers, strict=True):
            assert byte_tokenizer().decode(tokens[answer]) == f" {needle.value}"
            assert text.count(needle.answer) == 2
            assert text[: text.index(needle.answer)].count("x") == text.count("x") * needle.depth // 100
            control = byte_tokenizer().decode(write_prompt(prompt.without_needles(), filler, BYTE_TOKENS, 500)[0])
            assert control.count(needle.answer) == 1
            assert control.count(needle.question) == 1 + (len(prompt.hidden) > 1)
        with pytest.raises(InputError):
            write_prompt(prompt, filler, BYTE_TOKENS, 8)
