"""What an adaptation is asked for."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field

from lengthgen.config.spec import Length, Spec
from lengthgen.data.documents import SAMPLE


class AdaptOptions(Spec):
    """The arguments of `adapt` on which the result depends, checked."""

    length: Length
    text: str = SAMPLE
    field: str = "text"
    train_length: Length | None = None
    template: bool = True
    steps: Annotated[int, Field(ge=1, le=1_000_000)] = 900
    batch: Annotated[int, Field(ge=1, le=1024)] | None = None
    lora: Annotated[int, Field(ge=0, le=1024)] | None = None
    contexts: Annotated[int, Field(ge=2, le=100)] = 2
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @classmethod
    def given(cls, arguments: dict[str, Any]) -> Self:
        """None leaves an option at its default."""
        return cls.read({key: value for key, value in arguments.items() if value is not None})


class AdaptListener(NamedTuple):
    """Is told how an adaptation goes."""

    notice: Callable[[str], None] = lambda _: None
    update: Callable[[str, float, float | None], None] = lambda *_: None
    """Gets what is being done, the share of that which is done, and the seconds that are left of it."""
