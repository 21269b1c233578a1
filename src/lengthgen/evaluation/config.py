"""The `[eval]` section."""

from typing import Annotated, Any, Literal

from pydantic import Field

from lengthgen.config.spec import Count, Fraction, Length, Lengths, Natural, Spec, TestName


class EvalConfig(Spec):
    """The options of testing."""

    lengths: Lengths | None = None
    """Test lengths, in the task's unit. By default 1, 2 and 4 times the training length."""
    second_lengths: Lengths | None = None
    """For a task with two lengths: test every pair of a length and one of these, for a heat map."""
    examples: Length = 200
    """Examples for each length; for text, windows, several a document if need be."""
    token_budget: Count = 10_000_000
    """Exact match: where `examples` would have more tokens than this in all, fewer are used, and at least one."""
    seed: Natural = 0
    """Draws the test examples, which all methods and seeds share."""
    split: Literal["test", "validation"] = "test"
    """Validation examples are drawn apart from the tests, to choose settings on. On text they need task.validation."""
    threshold: Fraction = 0.95
    """Exact match: a run passes at a length where it scores above this."""
    final_answer: bool = False
    """Exact match: also score the final answer alone, by real decoding, as `answer_match`."""
    shifts: dict[TestName, dict[str, Any]] | None = None
    """Exact match: further tests by name, each with the `[task]` options that it changes. By default the task's own."""
    tolerance: Annotated[float, Field(ge=0)] = 0.1
    """Text: a run passes where its perplexity is at most this share above that at the training length."""
    targets: Length | None = None
    """Text: the last tokens of a window that are scored. By default a quarter of the training length."""
    context: Length | None = None
    """Text: every window has this many tokens before its end. By default the longest test."""
    certify: bool = False
    """Try to certify each run for all lengths."""
    diagnostics: bool = False
    """Measure the receptive field and attention resolution, from the training length up."""
    diagnostic_examples: Length = 64
    """Examples for the receptive field. Attention is averaged over fewer where they are long."""
    encoding: Any = None
    """Options to change, or weightless encodings to add, at evaluation only."""
    pattern: Any = None
    """The pattern at evaluation, if it is not the trained one."""
