"""How a task declares its structure, by columns or by a stencil, so that a model of it can be certified."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from lengthgen.attention.stencil import Offset


class Column(NamedTuple):
    """All the tokens that share one coupled ID."""

    given: str
    """The prompt's tokens with this ID, in any order, apart from `written`."""
    written: str
    """The response's one token with this ID. In the first column, the prompt's last token."""
    state: Hashable
    """All that later columns depend on, such as a carry."""


class Columns:
    """A finite state machine whose paths are exactly the task's examples.

    Columns come in the order the response is written, and EOS follows the last. Their IDs are 1, 2, 3 …,
    or count down to 1 if `descending`.
    """

    descending: ClassVar[bool] = False
    inputs: ClassVar[str] = "every problem that the task accepts"
    """The inputs that the machine covers, in words, for the certificate."""

    def starts(self) -> Iterable[tuple[str, Column]]:
        """Each header with its first column. A header is the tokens right after BOS that have ID 0."""
        raise NotImplementedError

    def after(self, state: Any) -> Iterable[Column]:
        """Every column that can follow."""
        raise NotImplementedError

    def ends(self, state: Any) -> bool:
        """Whether an example can end here."""
        raise NotImplementedError

    def problem(self, header: str, columns: Sequence[Column]) -> str:
        """A path as the text that `solve` takes."""
        raise NotImplementedError


class StencilContext(NamedTuple):
    """All that one layer sees at a token besides BOS, with the token that must come next."""

    token: str
    seen: tuple[str, ...]
    """The token at each offset, or "" where there is none."""
    expected: str


class StencilRule(Protocol):
    """A task's stencil, with all that can be seen through it. Test examples of one size must share their IDs."""

    offsets: list[Offset]
    """Where the keys lie that a query reads."""
    inputs: str
    """The inputs that the contexts cover, in words, for the certificate."""

    def contexts(self) -> Iterable[StencilContext]:
        """Every context of every right response, and no other."""

    def problem(self, prompt: str) -> str:
        """A prompt as the text that `solve` takes."""
