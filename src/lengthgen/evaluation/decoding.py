"""Greedy decoding, one token at a time through the cache."""

from collections.abc import Callable

import numpy as np
import torch

from lengthgen.evaluation.predictor import DecoderPredictor, pieces
from lengthgen.tasks import Sequences, Task


@torch.inference_mode()
def decode(
    predictor: DecoderPredictor, frame: Sequences, progress: Callable[[int, int], None] | None = None
) -> np.ndarray:
    """Decode the response to the prompt of a one-row `frame`, with EOS if the model writes it in time.

    The frame's response gives only the IDs and the cap on the length; the model never sees its tokens.
    """
    decoder = predictor.decoder
    batch = predictor.batch(frame, np.random.default_rng(0))
    start, width = int(frame.target[0].argmax()), batch.tokens.shape[1]
    caches = decoder.new_caches(width)
    last = torch.arange(start, device=batch.tokens.device)[None] == start - 1
    for part in pieces(start):
        ids = batch.ids[:, part]
        features = decoder.features(decoder.embed(batch.tokens[:, part], ids), ids, None, last[:, part], caches)
    written: list[int] = []
    for place in range(start, width + 1):
        token = decoder.head(features).argmax(-1, keepdim=True)
        written.append(int(token))
        if written[-1] == 0 or place == width:
            break
        ids = batch.ids[:, place : place + 1]
        features = decoder.features(decoder.embed(token, ids), ids, None, None, caches)
        if progress is not None and len(written) % 1000 == 0:
            progress(len(written), width + 1 - start)
    return np.array(written)


def read_answer(task: Task, response: np.ndarray) -> str:
    """Write a response as a person would. One that did not stop is given as it is, with an ellipsis."""
    if response[-1] != 0:
        return "".join(task.spell(response)) + "…"
    return task.answer("".join(task.spell(response[:-1])))
