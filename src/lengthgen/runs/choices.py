"""Reads the keys of a method that choose its attention and the body of its model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lengthgen.attention import Encoding
from lengthgen.attention.hooks import unsuited
from lengthgen.attention.stencil import require_levels
from lengthgen.config.options import check_keys
from lengthgen.config.registry import Choice, as_table
from lengthgen.config.spec import StudySizes, as_list
from lengthgen.encodings import ENCODINGS, check_list
from lengthgen.encodings.offset_table import OffsetTable
from lengthgen.errors import InputError, shorten, under
from lengthgen.ids import IdScheme
from lengthgen.model import ModelConfig
from lengthgen.model.config import BLOCK_KEYS
from lengthgen.model.custom import BLOCKS, MODELS
from lengthgen.model.layers import AttentionChoices, LayerChoices, acts_on_input
from lengthgen.patterns import PATTERNS, StencilPattern
from lengthgen.weightings import WEIGHTINGS

Files = Mapping[str, Path]
_DEFAULTS = {"encoding": "none", "pattern": "causal", "weighting": "softmax"}
_SIZES = {"layers", "heads", "width", "head_dim"}
"""Of the `[model]` keys that a user's model declares as its own options, these alone hold for the rest of it too."""


def read_encodings(value: Any, origin: Path, files: Files | None = None) -> list[Choice[Encoding]]:
    return [ENCODINGS.choose(entry, origin, files) for entry in as_list(value)]


def read_attention(table: dict[str, Any], origin: Path, files: Files | None = None) -> AttentionChoices:
    """Read a method's `encoding`, `pattern`, `weighting` and `per_layer`."""
    own, entries = _read_layer(_DEFAULTS | table, origin, files), []
    for place, entry in enumerate(as_list(table.get("per_layer", []))):
        with under(f"per_layer.{place}"):
            if not isinstance(entry, dict):
                raise InputError(f'expected a table, such as {{ encoding = "rope" }}, not {shorten(repr(entry))}')
            check_keys(entry, list(_DEFAULTS))
            entries.append(_read_layer(entry, origin, files))
            for choice in filter(acts_on_input, entries[-1].encodings or []):
                raise InputError(
                    f'"{choice.kind}" acts on the input and in no layer, so give it to the method', "encoding"
                )
    assert own.encodings is not None and own.pattern is not None and own.weighting is not None
    return AttentionChoices(own.encodings, own.pattern, own.weighting, entries)


def _read_layer(table: dict[str, Any], origin: Path, files: Files | None) -> LayerChoices:
    found: list[Any] = []
    for key, read in zip(_DEFAULTS, (read_encodings, PATTERNS.choose, WEIGHTINGS.choose), strict=True):
        with under(key):
            found.append(read(table[key], origin, files) if key in table else None)
    return LayerChoices(*found)


def filled(attention: AttentionChoices, sizes: StudySizes) -> AttentionChoices:
    """Settle the options whose defaults depend on the study."""

    def fill(choices: Any) -> Any:
        with under("encoding"):
            encodings = choices.encodings and [choice.fill(sizes) for choice in choices.encodings]
        pattern, weighting = (choice and choice.fill(sizes) for choice in (choices.pattern, choices.weighting))
        if encodings and (shown := pattern or attention.pattern).cls is StencilPattern:
            encodings = [_for_stencil(choice, shown.dump()["offsets"]) for choice in encodings]
        return replace(choices, encodings=encodings, pattern=pattern, weighting=weighting)

    return replace(fill(attention), per_layer=list(map(fill, attention.per_layer)))


def _for_stencil(choice: Choice[Encoding], offsets: list[Any]) -> Choice[Encoding]:
    return replace(choice, config=choice.config.defaults(offsets=offsets)) if choice.cls is OffsetTable else choice


def check_attention(attention: AttentionChoices, ids: Choice[IdScheme], levels: int) -> None:
    """Refuse combinations that make no sense."""
    with under("encoding"):
        check_list(attention.encodings, levels)
    for place, entry in enumerate(attention.entries()):
        encodings = attention.encodings if entry.encodings is None else entry.encodings
        of_encoding, of_pattern = (
            f"per_layer.{place}.{key}" if own is not None else key
            for key, own in (("encoding", entry.encodings), ("pattern", entry.pattern))
        )
        with under(of_pattern):
            pattern = (entry.pattern or attention.pattern).build()
            if isinstance(pattern, StencilPattern):
                require_levels(pattern.config.offsets, levels)
            if pattern.needs_consecutive_ids and not ids.cls.consecutive:
                raise InputError(
                    f'its sinks are moved next to the window by counting tokens, which "{ids.kind}" IDs do not do'
                )
        with under(of_encoding):
            check_list(encodings, levels)
            for choice in encodings:
                if choice.cls.needs_rising_ids and not ids.cls.rising:
                    raise InputError(
                        f'"{choice.kind}" needs IDs that rise, and "{ids.kind}" IDs also fall, '
                        "which would turn its decay into growth"
                    )
                if reason := unsuited(choice.cls, pattern):
                    raise InputError(reason)


def read_model(value: Any, origin: Path, files: Files | None = None) -> tuple[ModelConfig, Choice[Any] | None]:
    """Read `[model]`, and the user's block or model if it names one."""
    table = as_table(value) if isinstance(value, str) else value
    if not isinstance(table, dict) or not (table.get("kind") or table.get("block")):
        return ModelConfig.read(table).settled(), None
    if not table.get("kind"):
        with under("block"):
            inherited = {
                key: table[key] for key in BLOCK_KEYS & BLOCKS.fields(table["block"], origin, files) & table.keys()
            }
            block = BLOCKS.choose(inherited | as_table(table["block"]), origin, files)
        return ModelConfig.read(table | {"block": block.dump()}).settled(), block
    if table.get("block"):
        raise InputError("a model of your own has no blocks of ours to replace", "block")
    with under("kind"):
        declared = MODELS.fields(table["kind"], origin, files)
    ours = ModelConfig.model_fields.keys() - {"kind"}
    model = MODELS.choose({key: table[key] for key in table if key in declared or key not in ours}, origin, files)
    shared = {key: value for key, value in model.dump().items() if key in _SIZES}
    kept = {key: table[key] for key in ours - declared if key in table}
    config = ModelConfig.read(kept | shared | {"kind": model.kind})
    return config.defaults(head_dim=max(config.width // config.heads, 1)).settled(), model


def unread_keys(config: ModelConfig, body: Choice[Any]) -> list[str]:
    """The `[model]` keys that are set, and that do not reach the user's class."""
    usual = ModelConfig(width=config.width, head_dim=config.head_dim).settled()
    return sorted(key for key in BLOCK_KEYS if getattr(config, key) not in (getattr(usual, key), body.dump().get(key)))
