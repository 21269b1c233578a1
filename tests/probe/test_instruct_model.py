"""The built-in tasks as a small instruct model from the hub takes them."""

import pytest

from lengthgen.data.tokenizers import HFTokenizer
from lengthgen.errors import InputError
from lengthgen.pretrained.loading import load_pretrained
from lengthgen.pretrained.methods import EXTENSIONS
from lengthgen.pretrained.predictor import ContextReader, Request
from lengthgen.pretrained.self_check import SelfCheck
from lengthgen.probe.passages import select
from lengthgen.probe.quizzes.quiz import PromptWriter
from lengthgen.probe.quizzes.tasks import task_quizzes
from lengthgen.probe.quizzes.whole_text import WholeText

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def loaded():
    try:
        model, tokenizer = load_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu", "fp32", False)
    except InputError as error:
        if "hub" not in str(error):
            raise
        pytest.skip(str(error))
    whole = WholeText(tokenizer, True)
    return model, PromptWriter(HFTokenizer(tokenizer.backend_tokenizer), whole.frame(), whole)


def test_it_answers_keys_with_a_code_and_not_in_prose(loaded):
    model, writer = loaded
    filler = select("sample", "text", writer.tokenizer, 1025, 8).documents[4][0].tokens.tolist()
    _, quiz, _ = task_quizzes(writer, filler, 1024, 505, quick=False)
    asked, decode = quiz.questions[:8:2], writer.tokenizer.decode
    context, endings = writer.prompts(quiz.context(1024 - writer.overhead(quiz.questions)), asked)
    requests = [Request(ending, len(writer.encode(" 12345")), lambda _: False) for ending in endings]
    stock = EXTENSIONS.choose({"kind": "stock"}).build(8192, 8192)
    outputs = ContextReader(SelfCheck(model), []).ask(stock, context, requests, False).outputs
    assert [decode(output).strip().isdigit() for output in outputs] == [True] * 4
    assert sum(one.score(decode(output)) for one, output in zip(asked, outputs, strict=True)) >= 3


@pytest.mark.parametrize("trial", range(5))
def test_an_answer_has_room_to_list_whole_lines(loaded, trial):
    _, writer = loaded
    quiz = next(task_quizzes(writer, writer.encode(" so") * 1024, 1024, trial, quick=True))
    lines = writer.tokenizer.decode(quiz.context(1024)).split("\n")
    lists = [question for question in quiz.questions if len(question.references) > 1]
    assert [question.task for question in lists] == ["queries", "values", "variables"]
    for question in lists:
        copied = [next(line for line in lines if reference in line) for reference in question.references]
        answer = ":\n" + "".join(f"\n{number}. {line}" for number, line in enumerate(copied, 1))
        assert len(writer.encode(answer)) <= writer.budget(question), answer
