"""Exact match, under models whose mistakes are known."""

import pytest

from lengthgen.evaluation import DecoderPredictor, EvalConfig, exact_match
from lengthgen.evaluation.exact_match import ExactMatchEvaluator
from lengthgen.evaluation.predictor import Prediction
from lengthgen.tasks import Size
from tests.support.predictors import RightOn
from tests.support.tasks import make_task


class WrongAt(DecoderPredictor):
    """Predicts every token right but one, which is counted from the end."""

    def __init__(self, place):
        self.place = place

    def predict(self, sequences, rng):
        guess = sequences.tokens[:, 1:].copy()
        guess[:, self.place] = (guess[:, self.place] + 1) % 3
        return Prediction(0 * guess, guess)


@pytest.mark.parametrize("place", range(-8, 0))
def test_each_token_of_the_response_counts_and_for_exact_match_so_does_eos(place):
    """Three bits give a response of three tokens and EOS. What comes before is the prompt."""
    evaluator = ExactMatchEvaluator(make_task("parity"), EvalConfig(examples=5))
    cell = evaluator.score(WrongAt(place), Size(3))
    tokens = {"token_accuracy": 2 / 3 if -4 <= place < -1 else 1}
    assert cell.metrics == dict.fromkeys(["exact_match", "exact_match_hard"], place < -4) | tokens
    assert {mistake.place for mistake in cell.mistakes} == ({5 + place} if place >= -4 else set())


@pytest.mark.parametrize(("flipped", "share"), [(0, 1), (2, 0)])
def test_a_final_answer_can_be_right_after_a_wrong_scratchpad(flipped, share, monkeypatch):
    def decode_each(model, frames, rng):
        responses = frames.tokens[frames.target].reshape(len(frames), -1)
        responses[:, flipped] = 3 - responses[:, flipped]  # the bits are tokens 1 and 2
        return responses

    monkeypatch.setattr(exact_match, "decode_each", decode_each)
    evaluator = ExactMatchEvaluator(make_task("parity"), EvalConfig(examples=5, final_answer=True))
    metrics = evaluator.score(WrongAt(flipped - 4), Size(3)).metrics
    assert (metrics["exact_match"], metrics["answer_match"]) == (0, share)


@pytest.mark.parametrize("place", range(-9, 0))
def test_only_scored_tokens_count(place):
    """Two pairs are asked for: a key, its value, a key, its value, and EOS."""
    cell = ExactMatchEvaluator(make_task("mqar"), EvalConfig(examples=5)).score(WrongAt(place), Size(2))
    wrong = place in (-4, -2)
    assert cell.metrics == {"exact_match": not wrong, "token_accuracy": 0.5 if wrong else 1}
    for mistake in cell.mistakes:
        pairs, asked = mistake.prompt.split()[:4], (mistake.prompt + " " + mistake.agreed).split()[-1]
        assert (mistake.place, mistake.of) == (3 + place // 2, 2) and pairs[pairs.index(asked) + 1] == mistake.expected


def test_diagnostics_examine_the_last_scored_token():
    task = make_task("mqar", slots=9)
    inputs = ExactMatchEvaluator(task, EvalConfig()).diagnosis_inputs(3, 20)
    assert inputs.target.sum(1).tolist() == [3] * 20
    assert inputs.target[range(20), inputs.real.sum(1) - 1].all()


def test_token_accuracy_leaves_out_the_end_token():
    cell = ExactMatchEvaluator(make_task("majority"), EvalConfig()).score(RightOn(0.27), Size(9))
    assert cell.metrics["token_accuracy"] == cell.metrics["exact_match"] == pytest.approx(0.27, abs=0.07)


@pytest.mark.parametrize(
    ("kind", "options"), [("addition", {}), ("addition", {"index_hints": True}), ("multiplication", {}), ("copy", {})]
)
def test_no_hard_problem_counts_twice(kind, options):
    task, model = make_task(kind, **options), RightOn(1)
    cell = ExactMatchEvaluator(task, EvalConfig()).score(model, Size(12))
    written = [task.spell(tokens) for sequences in model.seen for tokens in sequences.tokens]
    hard = ["".join(symbol for symbol in symbols if symbol in set("0123456789")) for symbols in written[200:]]
    assert len(set(hard)) == len(hard) == cell.examples["exact_match_hard"] > 100
