"""Greedy decoding, one token at a time through the cache."""

from collections.abc import Callable

import numpy as np
import torch

from lengthgen.errors import InputError, OutOfRangeError
from lengthgen.evaluation.predictor import DecoderPredictor, pieces
from lengthgen.model import Decoder
from lengthgen.tasks import Batch, Pairs, Sequences, Task, join_tokens

Progress = Callable[[int, int], None]
"""Is called with the tokens written so far, and the most that will be written."""
_EOS = 0


def decode(predictor: DecoderPredictor, frame: Sequences, progress: Progress | None = None) -> np.ndarray:
    """Decode the response to the prompt of a one-row `frame`, with EOS if the model writes it in time.

    The frame's response gives only the IDs and the cap on the length; the model never sees its scored tokens.
    Tokens that are not scored are given to the model in their places, and are left out of the result.
    """
    return _decode_alike(predictor.decoder, predictor.batch(frame, np.random.default_rng(0)), progress)[0]


def decode_prompt(
    predictor: DecoderPredictor, task: Pairs, prompt: str, progress: Progress | None = None
) -> np.ndarray:
    """Decode the response to a prompt whose right response is unknown. A draft response supplies the IDs."""

    def ids_of(response: list[int]) -> torch.Tensor:
        return predictor.batch(task.frame(prompt, response), np.random.default_rng(0)).ids

    draft = [1] * (task.answer_room(len(prompt)) + 1)
    while True:  # a scheme may have too few IDs for all that room
        try:
            ids = ids_of(draft)
            break
        except OutOfRangeError:
            if not draft:
                raise
            draft = draft[: len(draft) * 15 // 16]
    while True:  # where IDs follow the tokens, as Abacus's do, each round settles at least one more
        response = decode(predictor, task.frame(prompt, draft), progress)
        draft = [*response[:-1].tolist(), *draft[len(response) - 1 :]]
        settled = ids_of(draft)
        if settled.equal(ids):
            return response
        ids = settled


def decode_each(predictor: DecoderPredictor, frames: Sequences, rng: np.random.Generator) -> list[np.ndarray]:
    """Decode the response of every row. Rows with equally long prompts and responses are decoded together."""
    batch = predictor.batch(frames, rng)
    responses: dict[int, np.ndarray] = {}
    shapes = np.stack([frames.target.argmax(1), frames.real.sum(1)], 1)
    for shape in np.unique(shapes, axis=0):
        rows = np.flatnonzero((shapes == shape).all(1)).tolist()
        decoded = _decode_alike(predictor.decoder, batch.rows(torch.tensor(rows)))
        responses.update(zip(rows, decoded, strict=True))
    return [responses[row] for row in range(len(frames))]


@torch.inference_mode()
def _decode_alike(decoder: Decoder, batch: Batch, progress: Progress | None = None) -> list[np.ndarray]:
    """Decode rows whose responses all start at one place and end at another."""
    start = int(batch.scored[0].int().argmax()) + 1
    width = batch.tokens.shape[1]
    caches = decoder.new_caches(width)
    last = (torch.arange(start, device=batch.tokens.device) == start - 1).expand(len(batch), -1)
    for part in pieces(start):
        ids = batch.ids[:, part]
        features = decoder.features(decoder.embed(batch.tokens[:, part], ids), ids, None, last[:, part], caches)
    responses: list[list[int]] = [[] for _ in range(len(batch))]
    for place in range(start, width + 1):
        scored = batch.scored[:, place - 1 : place]
        tokens = decoder.head(features).argmax(-1, keepdim=True).where(scored, batch.following[:, place - 1 : place])
        for response, (token,), (is_scored,) in zip(responses, tokens.tolist(), scored.tolist(), strict=True):
            # The last token is the frame's EOS, which belongs to a response even if it is not scored.
            if (is_scored or place == width) and response[-1:] != [_EOS]:
                response.append(token)
        if place == width or all(response[-1] == _EOS for response in responses):
            break
        ids = batch.ids[:, place : place + 1]
        features = decoder.features(decoder.embed(tokens, ids), ids, None, None, caches)
        if progress is not None and (place + 1 - start) % 1000 == 0:
            progress(place + 1 - start, width + 1 - start)
    return [np.array(response) for response in responses]


def read_answer(task: Task, response: np.ndarray) -> str:
    """Write a response as a person would. A response without EOS is given as it is, with an ellipsis."""
    if response[-1] != _EOS:
        return join_tokens(task, response) + "…"
    answer = task.answer(join_tokens(task, response[:-1]))
    if answer is None:  # then any two answers would agree
        raise InputError(f"{type(task).__name__}.answer must return the answer, and returned None")
    return answer
