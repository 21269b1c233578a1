"""Proves that greedy decoding is right at every length, or finds a short problem on which it is not."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lengthgen.certify.conditions import check_conditions
from lengthgen.certify.contexts import ContextSpace, RuleContexts
from lengthgen.errors import InputError, shorten
from lengthgen.evaluation.predictor import DecoderPredictor, decode
from lengthgen.ids import IdScheme
from lengthgen.model import Decoder
from lengthgen.store.run_records import Certificate, Counterexample
from lengthgen.tasks import DataSource, Sequences

LEAST_MARGIN = 0.05
MARGIN_OVER_ROUNDING = 1000
_ROWS = 1024


def certify(decoder: Decoder, scheme: IdScheme, task: DataSource) -> Certificate:
    """Certify a model or find a counterexample, by running it on a real example of every context."""
    space = check_conditions(decoder, scheme, task)
    model = DecoderPredictor(deepcopy(decoder).cpu().to(torch.float32).eval(), scheme)
    exact = DecoderPredictor(deepcopy(decoder).cpu().to(torch.float64).eval(), scheme)
    logits, problems, rounding = _run_witnesses(space, model, exact)
    required = max(LEAST_MARGIN, MARGIN_OVER_ROUNDING * rounding)
    margins = _margins(torch.stack(list(logits.values())), [space.task.codes[context.expected] for context in logits])
    # Each comparison is negated, so that a margin of NaN fails.
    failing = [problems[context] for context, margin in zip(logits, margins, strict=True) if not margin >= required]
    wrong = [problems[context] for context, margin in zip(logits, margins, strict=True) if not margin > 0]
    certificate = Certificate(
        certified=not failing,
        contexts=len(logits),
        failing_contexts=len(failing),
        smallest_margin=float(np.min(margins)),
        required_margin=required,
        rounding=rounding,
        window=space.window,
        of_found_rule=isinstance(space, RuleContexts),
    )
    if failing:
        return replace(certificate, counterexample=_counterexample(model, space, (wrong or failing)[0]))
    _cross_check(model, space, logits, required)
    return replace(certificate, claim=space.claim, assumptions=_assumptions(space))


def _run_witnesses(
    space: ContextSpace, model: DecoderPredictor, exact: DecoderPredictor
) -> tuple[dict[Any, Tensor], dict[Any, str], float]:
    """Return the logits in each context, the problem that holds each context, and the largest error of rounding.

    The contexts of the shortest problems come first.
    """
    witnesses = space.witnesses()
    shortest_first = sorted(witnesses, key=len)
    examples = [space.example(problem) for problem in shortest_first]
    if not all(example.target[0, -1] for example in examples):
        raise InputError("a task that scores only some tokens of its responses cannot be certified")
    logits = {}
    problems = {}
    rounding = 0.0
    rows = zip(shortest_first, examples, _logits(model, examples), _logits(exact, examples), strict=True)
    for problem, example, in_float32, in_float64 in rows:
        rounding = max(rounding, float((in_float32 - in_float64).abs().max()))
        real = space.read(example)
        for place, context in witnesses[problem].items():
            if place >= len(real) or real[place] != context:
                raise InputError(f"the task's {space.source} disagrees with its own example for {problem!r}")
            logits[context] = in_float32[place]
            problems[context] = problem
    return logits, problems, rounding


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


def _counterexample(model: DecoderPredictor, space: ContextSpace, problem: str) -> Counterexample:
    example = space.example(problem)
    expected = "".join(space.task.spell(example.tokens[example.target]))
    return Counterexample(problem, expected, "".join(space.task.spell(decode(model, example))))


def _assumptions(space: ContextSpace) -> list[str]:
    given = "The problem is tokenized and given its IDs by the task, as `solve` does. The IDs are given, not learned."
    coverage = (
        f"The task's {space.source} covers every such problem. It was compared with the task's own "
        "examples on every witness, and on random and hard long ones."
    )
    precision = (
        "The model runs in float32 or wider. Its logits in one context then differ between lengths, batches and "
        "devices by rounding alone, which is taken to stay below the required margin."
    )
    if isinstance(space, RuleContexts):  # its table is the rule, and is assumed to cover nothing else
        return [given, precision]
    return [given, coverage, precision]


def _cross_check(model: DecoderPredictor, space: ContextSpace, logits: dict[Any, Tensor], required: float) -> None:
    """Test what a user's task and encoding declare. This is a guard, and no part of the proof."""
    examples = list(space.checked_examples(np.random.default_rng(0)))
    for example, found in zip(examples, _logits(model, examples), strict=True):
        contexts = space.read(example)
        text = shorten("".join(space.task.spell(example.tokens[0])))
        if not all(context in logits for context in contexts):
            raise InputError(f"the task's {space.source} has no path for its own example {text}")
        if not (torch.stack([logits[context] for context in contexts]) - found).abs().max() < required / 10:
            raise InputError(f"the encoding is declared free of length, but its logits change with it on {text}")
