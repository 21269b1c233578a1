"""The choices that may differ from layer to layer, and the modules that they become."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from lengthgen.attention import Encoding, EncodingChain, Pattern, Shape, Weighting
from lengthgen.config.registry import Choice
from lengthgen.errors import under


@dataclass(frozen=True)
class LayerChoices:
    """One entry of `per_layer`. Where it has None, its layers take the method's own choice."""

    encodings: list[Choice[Encoding]] | None = None
    pattern: Choice[Pattern] | None = None
    weighting: Choice[Weighting] | None = None

    def choices(self) -> list[Choice[Any]]:
        return [*(self.encodings or []), *(choice for choice in (self.pattern, self.weighting) if choice)]

    def dump(self) -> dict[str, Any]:
        table: dict[str, Any] = {"encoding": [choice.dump() for choice in self.encodings]} if self.encodings else {}
        return table | {key: choice.dump() for key in ("pattern", "weighting") if (choice := getattr(self, key))}


@dataclass(frozen=True)
class AttentionChoices:
    """A method's encodings, pattern and weighting, and the entries that replace them in some layers."""

    encodings: list[Choice[Encoding]]
    pattern: Choice[Pattern]
    weighting: Choice[Weighting]
    per_layer: Sequence[LayerChoices] = field(default_factory=list)
    """They are repeated over the layers."""

    def choices(self) -> list[Choice[Any]]:
        own = [choice for entry in self.per_layer for choice in entry.choices()]
        return [*self.encodings, self.pattern, self.weighting, *own]

    def entries(self) -> Sequence[LayerChoices]:
        return self.per_layer or [LayerChoices()]

    def patterns(self, layers: int) -> list[Pattern]:
        """Build each layer's pattern. Equal ones are one object, so that their layers share a plan."""
        chosen = [entry.pattern or self.pattern for entry in self.entries()]
        built = [choice.build() for choice in chosen]
        return [built[chosen.index(chosen[layer % len(chosen)])] for layer in range(layers)]


def acts_on_input(choice: Choice[Encoding]) -> bool:
    return choice.cls.embed is not Encoding.embed


class Positions(nn.ModuleDict):
    """Holds a model's encodings and weightings by kind, so that its weights still load when evaluation adds one."""

    def __init__(self, choices: AttentionChoices, shape: Shape) -> None:
        super().__init__()
        entries = choices.entries()
        parts: list[list[Encoding]] = [[] for _ in range(shape.layers)]
        self.on_input: list[Encoding] = []

        def add(choice: Choice[Any], places: list[int], prefix: str = "") -> list[Encoding]:
            """Build a choice for the layers of the entries in these places."""
            layers = [layer for layer in range(shape.layers) if layer % len(entries) in places]
            numbers = layers if choice.cls.per_layer and layers else [0]
            copies = [choice.build(replace(shape, layer=number)) for number in numbers]
            # A layer's own weights are named by its number, so that a run with other entries can start from them.
            name = "by_" + prefix * (not choice.cls.per_layer) + re.sub(r"\W", "_", choice.kind)
            held = dict(self[name].named_children()) if name in self else {}
            self[name] = nn.ModuleDict(held | dict(zip(map(str, numbers), copies, strict=True)))
            for count, layer in enumerate(layers):
                parts[layer].append(copies[count % len(copies)])
            return copies

        plain = [place for place, entry in enumerate(entries) if entry.encodings is None]
        for choice in (choice for choice in choices.encodings if plain or acts_on_input(choice)):
            with under("encoding"):
                self.on_input.append(add(choice, plain)[0])
        for place, entry in enumerate(entries):
            with under(f"per_layer.{place}"):
                for choice in entry.choices():
                    if issubclass(choice.cls, Encoding) and choice.kind != "softmax":
                        add(choice, [place], f"entry_{place}_")
        plain = [place for place, entry in enumerate(entries) if entry.weighting is None]
        if plain and choices.weighting.kind != "softmax":
            with under("weighting"):
                add(choices.weighting, plain)
        self.chains = [EncodingChain(own, shape) for own in parts]
        """Each layer's encodings, and last its weighting."""
