"""The choices that may differ from layer to layer, and the modules that they become."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any

from torch import nn

from lengthgen.attention import Encoding, EncodingChain, Pattern, Shape, Weighting
from lengthgen.config.registry import Choice
from lengthgen.errors import under


@dataclass(frozen=True)
class LayerChoices:
    """One entry of `per_layer`. A field that is None leaves the method's own choice in place."""

    encodings: list[Choice[Encoding]] | None = None
    pattern: Choice[Pattern] | None = None
    weighting: Choice[Weighting] | None = None

    def choices(self) -> list[Choice[Any]]:
        given = [*(self.encodings or []), self.pattern, self.weighting]
        return [choice for choice in given if choice is not None]

    def dump(self) -> dict[str, Any]:
        table: dict[str, Any] = {}
        if self.encodings:
            table["encoding"] = [choice.dump() for choice in self.encodings]
        if self.pattern:
            table["pattern"] = self.pattern.dump()
        if self.weighting:
            table["weighting"] = self.weighting.dump()
        return table


@dataclass(frozen=True)
class AttentionChoices:
    """A method's encodings, pattern and weighting, and the entries that replace them in some layers."""

    encodings: list[Choice[Encoding]]
    pattern: Choice[Pattern]
    weighting: Choice[Weighting]
    per_layer: Sequence[LayerChoices] = field(default_factory=list)
    """The entries are repeated over the layers."""

    def choices(self) -> list[Choice[Any]]:
        own = [choice for entry in self.per_layer for choice in entry.choices()]
        return [*self.encodings, self.pattern, self.weighting, *own]

    def entries(self) -> Sequence[LayerChoices]:
        return self.per_layer or [LayerChoices()]

    def patterns(self, layers: int) -> list[Pattern]:
        """Build each layer's pattern. Equal patterns are one object, so that their layers share a plan."""
        chosen = [entry.pattern or self.pattern for entry in self.entries()]
        built = [choice.build() for choice in chosen]
        return [built[chosen.index(chosen[layer % len(chosen)])] for layer in range(layers)]


def acts_on_input(choice: Choice[Encoding]) -> bool:
    return choice.cls.embed is not Encoding.embed


class Positions(nn.ModuleDict):
    """Holds a model's encodings and weightings by kind, so that its weights still load when evaluation adds one."""

    def __init__(self, choices: AttentionChoices, shape: Shape) -> None:
        super().__init__()
        self._shape = shape
        self._parts: list[list[Encoding]] = [[] for _ in range(shape.layers)]
        self.on_input: list[Encoding] = []
        entries = choices.entries()
        all_layers = range(shape.layers)

        # The order of these three steps fixes a seed's first weights, and puts each weighting last in its chain.
        layers = [layer for layer in all_layers if entries[layer % len(entries)].encodings is None]
        with under("encoding"):
            for choice in choices.encodings:
                if layers or acts_on_input(choice):
                    self.on_input.append(self._add(choice, layers))

        for place, entry in enumerate(entries):
            with under(f"per_layer.{place}"):
                for choice in entry.choices():
                    if issubclass(choice.cls, Encoding) and choice.kind != "softmax":
                        self._add(choice, all_layers[place :: len(entries)], f"entry_{place}_")

        layers = [layer for layer in all_layers if entries[layer % len(entries)].weighting is None]
        if layers and choices.weighting.kind != "softmax":
            with under("weighting"):
                self._add(choices.weighting, layers)
        self.chains = [EncodingChain(parts, shape) for parts in self._parts]

    def _add(self, choice: Choice[Any], layers: Sequence[int], prefix: str = "") -> Encoding:
        """Build a choice, once or for each layer, and add it to the layers' chains. Return the first copy."""
        if choice.cls.per_layer:
            prefix = ""  # named by their layer alone, so that a run with other entries can start from these weights
        name = "by_" + prefix + re.sub(r"\W", "_", choice.kind)
        numbers = layers if choice.cls.per_layer and layers else [0]
        copies = {str(number): choice.build(replace(self._shape, layer=number)) for number in numbers}
        earlier = dict(self[name].named_children()) if name in self else {}
        self[name] = nn.ModuleDict(earlier | copies)
        for layer, encoding in zip(layers, cycle(copies.values())):
            self._parts[layer].append(encoding)
        return copies[str(numbers[0])]
