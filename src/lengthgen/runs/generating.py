"""Lets a trained language model continue a text."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from lengthgen.config.spec import Length, Spec
from lengthgen.errors import InputError
from lengthgen.evaluation import DecoderPredictor
from lengthgen.evaluation.predictor import Solver, decode_alike
from lengthgen.tasks import Sequences
from lengthgen.tasks.text import Text


class GenerateOptions(Spec):
    """How a text is continued."""

    tokens: Length
    temperature: Annotated[float, Field(ge=0)]
    seed: Annotated[int, Field(ge=0, lt=2**32)]


def continuation(solver: Solver, task: Text, prompt: str, options: GenerateOptions) -> str:
    """Draw the tokens that follow a prompt, and return their text."""
    given = task.pose(prompt).tokens[0, :-1].tolist()
    if not given:
        raise InputError("this model has no BOS token, so it needs some text to continue")
    solver.require_room(len(given) + options.tokens)
    drawn = _draw(solver.model, given, options, task.tokenizer.size)
    own = given[1:] if task.config.bos else given
    # A tokenizer may spell a token differently at the start of a text.
    return task.tokenizer.decode(own + drawn).removeprefix(task.tokenizer.decode(own))


def _draw(model: DecoderPredictor, given: list[int], options: GenerateOptions, symbols: int) -> list[int]:
    row = np.array([given + [0] * options.tokens])
    frame = Sequences(row, np.ones_like(row, bool), np.arange(row.size)[None] >= len(given))
    draws = torch.Generator().manual_seed(options.seed)  # on the CPU, so that every device gets the same

    def choose(logits: Tensor) -> Tensor:
        scores = logits[:, :symbols].cpu().double()  # BOS is no text
        if not scores.isfinite().all():
            raise InputError("this model's outputs are not finite")
        gumbel = -torch.empty_like(scores).exponential_(generator=draws).log()
        return (scores + options.temperature * gumbel).argmax(-1).to(logits.device)

    batch = model.batch(frame, np.random.default_rng(options.seed))
    return decode_alike(model.decoder, batch, choose=choose, end=None)[0].tolist()
