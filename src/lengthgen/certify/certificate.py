"""Proves that greedy decoding is right at every length, or finds a short problem on which it is not.

The output must be a function of finitely many contexts, and the conditions for that are allow-lists. A new model
option, module, encoding, pattern or ID scheme is refused until somebody has shown that it keeps a context local, and
has added it here or declared it in its class.
"""

import json
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lengthgen.attention import Encoding, Weighting
from lengthgen.certify.contexts import ColumnContexts, ContextSpace, RuleContexts, StencilContexts, StencilReader
from lengthgen.config.registry import built_in_kind
from lengthgen.encodings.offset_table import OffsetTable
from lengthgen.errors import InputError, shorten
from lengthgen.evaluation.predictor import DecoderPredictor, decode
from lengthgen.ids import IdScheme
from lengthgen.ids.coupled import CoupledIds
from lengthgen.model import Decoder
from lengthgen.model.block import TransformerBlock
from lengthgen.model.decoder import TiedHead
from lengthgen.model.norms import RMSNorm
from lengthgen.model.products import Linear
from lengthgen.patterns import IdWindowPattern, StencilPattern
from lengthgen.store.run_records import Certificate, Counterexample
from lengthgen.tasks import DataSource, Sequences, Task
from lengthgen.tasks.rule_task import RuleTask

LEAST_MARGIN = 0.05
MARGIN_OVER_ROUNDING = 1000
_ROWS = 1024
_WIDEST_WINDOW = 8
_TOKENWISE_OPTIONS = {
    *("heads", "width", "head_dim", "feed_forward", "activation", "norm", "norm_at", "scale_scores", "qk_norm"),
    *("bias", "dropout", "embedding_std", "init_gain", "query_gain", "query_noise", "orthogonal"),
    *("tie_head", "scale_head", "init_std", "kv_heads"),
}
"""The `[model]` keys that may have any value. `layers` must be 1, and any other key must have its default."""
_TORCH_MODULES = {nn.ModuleList, nn.Embedding, nn.LayerNorm, nn.Identity}
_KNOWN_MODULES = {Decoder, TransformerBlock, TiedHead, Linear, RMSNorm, *_TORCH_MODULES}
"""The exact classes that a model may consist of, its encodings apart. In these, only attention mixes tokens."""
_KNOWN_CHOICES = {"training", "config", "patterns", "chains"}
"""The attributes of a `Decoder` that the conditions account for."""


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


def check_conditions(decoder: Decoder, scheme: IdScheme, task: DataSource) -> ContextSpace:
    """Return the contexts that a certificate has to cover, or refuse the model with every reason."""
    declared = _declared_stencil(task)
    if type(decoder.patterns[0]) is StencilPattern:  # a subclass may show other keys
        reasons = list(_stencil_faults(decoder, declared))
    elif declared is not None:
        reasons = ['its task needs the "stencil" pattern']
    else:
        reasons = list(_window_faults(decoder, task))
    reasons += [*_model_faults(decoder), *_position_faults(decoder, scheme)]
    if reasons:
        raise InputError(f"this model cannot be certified: {'; '.join(reasons)}")
    if declared is not None:
        return declared
    assert isinstance(task, Task)
    machine = task.columns()
    assert machine is not None
    return ColumnContexts(task, machine, decoder.patterns[0].config)


def _declared_stencil(task: DataSource) -> StencilReader | None:
    """The contexts that a task declares under a stencil of its own, if it has one."""
    if isinstance(task, RuleTask):
        return RuleContexts(task, task.offsets)
    if not isinstance(task, Task):
        return None
    rule = task._stencil_rule()
    return None if rule is None else StencilContexts(task, rule)


def _window_faults(decoder: Decoder, task: DataSource) -> Iterator[str]:
    pattern = decoder.patterns[0]
    if not isinstance(task, Task) or task.columns() is None:
        yield "its task, in this format, declares no state machine of columns"
    if type(pattern) is not IdWindowPattern:
        yield 'its attention is not bounded by ID; use the "id-window" pattern'
    elif pattern.config.behind + pattern.config.ahead >= _WIDEST_WINDOW:
        yield f"its window spans more than {_WIDEST_WINDOW} IDs"
    if decoder.chains[0].shape.levels > 1:
        yield "its IDs have several levels"


def _stencil_faults(decoder: Decoder, declared: StencilReader | None) -> Iterator[str]:
    stencil = decoder.patterns[0].config
    if declared is None:
        yield "its task, in this format, declares no stencil"
    elif set(map(tuple, stencil.offsets)) != set(map(tuple, declared.offsets)) or stencil.sinks != 1:
        yield f"its stencil is not the task's own, which has one sink and the offsets {json.dumps(declared.offsets)}"
    # To be free of length is not enough: on a level that takes any offset, the offset itself has no bound.
    for part in _encodings(decoder):
        offsets = part.config.offsets if type(part) is OffsetTable else None
        within_stencil = offsets and all(offset in stencil.offsets for offset in offsets)
        if part.length_free and not within_stencil and built_in_kind(part) != "none":
            yield f'its encoding ({type(part).__name__}) may tell keys at one offset apart; use a plain "offset-table"'


def _encodings(decoder: Decoder) -> list[Encoding]:
    return [part for chain in decoder.chains for part in chain.parts()] + decoder.positions.on_input


def _model_faults(decoder: Decoder) -> Iterator[str]:
    if len(decoder.blocks) > 1:
        yield f"it has {len(decoder.blocks)} layers, and only one keeps a context local"
    options = decoder.config.model_dump(exclude_defaults=True).keys() - _TOKENWISE_OPTIONS - {"layers"}
    modules = {type(module) for module in set(decoder.modules()) - set(decoder.positions.modules())}
    unknown = [
        *(f"model.{name}" for name in options),
        *(module.__name__ for module in modules - _KNOWN_MODULES),
        *(name for name in vars(decoder).keys() - _KNOWN_CHOICES if not name.startswith("_")),
    ]
    if unknown:
        yield f"it has parts that are not known to keep a context local ({', '.join(sorted(unknown))})"


def _names(parts: list[Encoding]) -> str:
    return ", ".join(dict.fromkeys(type(part).__name__ for part in parts))


def _position_faults(decoder: Decoder, scheme: IdScheme) -> Iterator[str]:
    parts = _encodings(decoder)
    row_readers = [
        part for part in parts if isinstance(part, Weighting) or part.uses("rescore_rows") or part.uses("_products")
    ]
    unbounded = [part for part in parts if not part.length_free and part not in row_readers]
    if unbounded:
        yield f'its encoding ({_names(unbounded)}) sees the position or the distance to BOS; use "offset-table"'
    if row_readers:
        yield f"its scores or weights depend on a whole row of keys ({_names(row_readers)})"
    if type(scheme) is not CoupledIds or scheme.config.test_start != 1:
        yield 'its IDs are not the task\'s own; use ids = "coupled" with test_start = 1'
