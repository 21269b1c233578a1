"""Proves that greedy decoding is right at every length, or finds a short problem on which it is not."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lengthgen.certify.conditions import ContextSpace, check_conditions
from lengthgen.errors import InputError, shorten
from lengthgen.evaluation.decoding import decode
from lengthgen.evaluation.predictor import DecoderPredictor
from lengthgen.ids import IdScheme
from lengthgen.model import Decoder
from lengthgen.store.run_records import Certificate, Counterexample
from lengthgen.tasks import DataSource, RuleTask, Sequences, Task

LEAST_MARGIN = 0.05
MARGIN_OVER_ROUNDING = 1000
_ROWS = 1024

_ASSUMPTIONS = [
    "The problem is tokenized and given its IDs by the task, as `solve` does. The IDs are given, not learned.",
    "The task's {source} covers every such problem. It was compared with the task's own "
    "examples on every witness, and on random and hard long ones.",
    "The model runs in float32 or wider. Its logits in one context then differ between lengths, batches and "
    "devices by rounding alone, which is taken to stay below the required margin.",
]


def certify(decoder: Decoder, scheme: IdScheme, task: DataSource) -> Certificate:
    """Certify a model or find a counterexample, by running it on a real example of every context."""
    space = check_conditions(decoder, scheme, task)
    assert isinstance(task, Task)
    single, double = (
        DecoderPredictor(deepcopy(decoder).cpu().to(dtype).eval(), scheme) for dtype in (torch.float32, torch.float64)
    )

    problems = space.witnesses()
    examples = {problem: space.example(problem) for problem in sorted(problems, key=len)}
    if not all(example.target[0, -1] for example in examples.values()):
        raise InputError("a task that scores only some tokens of its responses cannot be certified")

    logits: dict[Any, Tensor] = {}
    source: dict[Any, str] = {}
    rounding = 0.0
    rows = zip(
        examples.items(),
        *(_logits(model, list(examples.values())) for model in (single, double)),
        strict=True,
    )
    for (problem, example), narrow, wide in rows:
        real = space.read(example)
        rounding = max(rounding, float((narrow - wide).abs().max()))
        for place, context in problems[problem].items():
            if place >= len(real) or real[place] != context:
                raise InputError(f"the task's {space.source} disagrees with its own example for {problem!r}")
            logits[context], source[context] = narrow[place], problem

    required = max(LEAST_MARGIN, MARGIN_OVER_ROUNDING * rounding)
    margins = _margins(torch.stack(list(logits.values())), [task.codes[context.expected] for context in logits])
    failing = [source[context] for context, margin in zip(logits, margins, strict=True) if not margin >= required]
    wrong = [source[context] for context, margin in zip(logits, margins, strict=True) if not margin > 0]
    certificate = Certificate(
        certified=not failing,
        contexts=len(logits),
        failing_contexts=len(failing),
        smallest_margin=float(np.min(margins)),
        required_margin=required,
        rounding=rounding,
        window=space.window,
        of_found_rule=isinstance(task, RuleTask),
    )
    if failing:
        problem = (wrong or failing)[0]
        example = examples[problem]
        expected, decoded = ("".join(task.spell(x)) for x in (example.tokens[example.target], decode(single, example)))
        return replace(certificate, counterexample=Counterexample(problem, expected, decoded))
    _cross_check(single, task, space, logits, required)
    assumptions = [text.format(source=space.source) for text in _ASSUMPTIONS]
    if certificate.of_found_rule:  # its table is the rule, and is assumed to cover nothing else
        del assumptions[1]
    return replace(certificate, claim=space.claim, assumptions=assumptions)


@torch.inference_mode()
def _logits(model: DecoderPredictor, examples: list[Sequences]) -> Iterator[Tensor]:
    """Yield each example's teacher-forced logits, as (response tokens, vocabulary)."""
    decoder = model.decoder
    for start in range(0, len(examples), _ROWS):
        batch = model.batch(Sequences.stack(examples[start : start + _ROWS]), np.random.default_rng(0))
        features = decoder.features(decoder.embed(batch.tokens, batch.ids), batch.ids, batch.real, batch.scored)
        yield from decoder.head(features).split(batch.scored.sum(1).tolist())


def _margins(logits: Tensor, expected: list[int]) -> list[float]:
    """How far the right token's logit lies above the best other."""
    right = torch.tensor(expected)[:, None]
    return (logits.gather(1, right)[:, 0] - logits.scatter(1, right, -torch.inf).amax(1)).tolist()


def _cross_check(
    model: DecoderPredictor, task: Task, space: ContextSpace, logits: dict[Any, Tensor], required: float
) -> None:
    """Test what a user's task and encoding declare. This is a guard, and no part of the proof."""
    examples = list(space.checked_examples(np.random.default_rng(0)))
    for example, found in zip(examples, _logits(model, examples), strict=True):
        contexts = space.read(example)
        text = shorten("".join(task.spell(example.tokens[0])))
        if not all(context in logits for context in contexts):
            raise InputError(f"the task's {space.source} has no path for its own example {text}")
        if not (torch.stack([logits[context] for context in contexts]) - found).abs().max() < required / 10:
            raise InputError(f"the encoding is declared free of length, but its logits change with it on {text}")
