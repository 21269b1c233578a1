"""Greedy decoding, and scoring through the cache."""

import numpy as np
import pytest
import torch

import lengthgen as lg
from lengthgen.evaluation import DecoderPredictor, predictor
from lengthgen.evaluation.predictor import decode, decode_each, read_answer
from lengthgen.tasks import Size
from tests.support.tasks import make_task
from tests.support.trainers import VARIED_METHODS, trainer_for


@pytest.mark.parametrize("method", VARIED_METHODS, ids=lambda method: str(method["encoding"]))
def test_decoding_and_scoring_in_pieces_equal_a_full_pass(method, monkeypatch):
    trainer = trainer_for(**method)
    with torch.no_grad():
        trainer.decoder.head.weight[0] = 0  # EOS would end the comparison early
    model = DecoderPredictor(trainer.decoder.eval(), trainer.scheme)
    frame = trainer.task.test_batch(np.random.default_rng(0), 1, Size(6), False)
    whole = model.predict(frame, np.random.default_rng(0))
    monkeypatch.setattr(predictor, "_PIECE", 4)
    np.testing.assert_allclose(model.predict(frame, np.random.default_rng(0)).loss, whole.loss, atol=1e-5)

    written, start = decode(model, frame), int(frame.target[0].argmax())
    frame.tokens[0, start : start + len(written)] = written
    guesses = model.predict(frame, np.random.default_rng(0)).guess[0, start - 1 :]
    assert guesses[: len(written)].tolist() == written.tolist()


@pytest.mark.parametrize("table", VARIED_METHODS[:2] + VARIED_METHODS[3:])
def test_rows_decoded_together_are_as_if_decoded_alone(table):
    trainer = trainer_for(**table)
    predictor = DecoderPredictor(trainer.decoder.double().eval(), trainer.scheme)
    frames = trainer.task.training_batch(np.random.default_rng(0), 24)
    together = decode_each(predictor, frames, np.random.default_rng(0))
    assert [row.tolist() for row in together] == [decode(predictor, frames[n : n + 1]).tolist() for n in range(24)]


def test_an_answer_that_is_not_returned_is_no_match():
    task = make_task("copy")
    task.answer = lambda response: None
    with pytest.raises(lg.InputError, match="returned None"):
        read_answer(task, np.array([1, 0]))


def test_tokens_that_are_not_scored_are_given_while_decoding():
    trainer = trainer_for(task={"kind": "flip-flop", "ignore": 0.3}, encoding="rope")
    with torch.no_grad():
        trainer.decoder.head.weight[0] = 0
    model = DecoderPredictor(trainer.decoder.double().eval(), trainer.scheme)
    frames = trainer.task.test_batch(np.random.default_rng(0), 16, Size(5), False)
    for row, (*written, eos) in enumerate(decode_each(model, frames, np.random.default_rng(0))):
        frame = frames[row : row + 1]
        frame.tokens[frame.target] = written
        assert (model.predict(frame, np.random.default_rng(0)).guess[frame.target[:, 1:]].tolist(), eos) == (written, 0)
