"""Commands that need no trained model."""

import json
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from lengthgen import recipes
from lengthgen.cli.flags import read_eval, with_options
from lengthgen.config.options import read_override
from lengthgen.errors import InputError, shorten, suggest, under

if TYPE_CHECKING:
    from lengthgen.config.spec import Spec

_CURVES = ("rope", "xpos", "alibi", "sandwich", "smoothed-sandwich")
_MAX_SHOWN_LENGTH = 2000
_MAX_SHOWN_TOKENS = 1_000_000


def families() -> dict[str, dict[str, tuple[str, type["Spec"]]]]:
    """Each family's kinds, with a summary and their options."""
    from lengthgen.config.tune import TuneConfig
    from lengthgen.encodings import ENCODINGS
    from lengthgen.encodings.rope_scaling import SCALINGS
    from lengthgen.evaluation import EvalConfig
    from lengthgen.ids import IDS
    from lengthgen.launch.slurm.config import SlurmConfig
    from lengthgen.model import ModelConfig
    from lengthgen.patterns import PATTERNS
    from lengthgen.pretrained.methods import EXTENSIONS
    from lengthgen.tasks import TASKS
    from lengthgen.training.config import CurriculumConfig, SelectConfig, TrainConfig
    from lengthgen.training.optimizers import OPTIMIZERS
    from lengthgen.weightings import WEIGHTINGS

    registries: dict[str, Any] = {
        "tasks": TASKS,
        "ids": IDS,
        "encodings": ENCODINGS,
        "scalings": SCALINGS,
        "patterns": PATTERNS,
        "weightings": WEIGHTINGS,
        "optimizers": OPTIMIZERS,
        "extensions": EXTENSIONS,
    }
    found = {
        family: {kind: (cls.__doc__.partition("\n")[0], cls.Config) for kind, cls in registry.kinds.items()}
        for family, registry in registries.items()
    }
    sections: dict[str, Any] = {
        "model": ("The Transformer.", ModelConfig),
        "train": ("Training.", TrainConfig),
        "eval": ("Tests.", EvalConfig),
        "train.curriculum": ("How the training lengths grow.", CurriculumConfig),
        "train.select": ("Which weights a run keeps.", SelectConfig),
        "tune": ("Trials that choose each method's settings.", TuneConfig),
        "slurm": ("Jobs, for `run --slurm`.", SlurmConfig),
    }
    return found | {"sections": sections}


def options_of(config: type["Spec"]) -> Iterator[list[str]]:
    """Each option's name, default and meaning."""
    for name, field in config.model_fields.items():
        if field.is_required():
            default = "required"
        elif field.default is None:
            default = "–"
        else:
            default = json.dumps(field.default)
        meaning = " ".join((field.description or "").split())
        if get_origin(field.annotation) is Literal:
            meaning += f" One of: {', '.join(get_args(field.annotation))}."
        yield [name, default, meaning]


def list_kinds(what: str | None = None, /) -> None:
    """List the kinds and recipes, or the options of one kind or section.

    Args:
        what: A family such as encodings or recipes, a kind such as rope, or a section such as train.
    """
    known = {} if what == "recipes" else families()  # the recipes need no torch
    kinds = [kind for family in known.values() for kind in family]
    if what in kinds:
        for name, family in known.items():
            if what in family:
                summary, config = family[what]
                title = f"{what}, in {name}: {summary}"
                if not config.model_fields:
                    print(f"{title} It has no options.")
                _show_words(title, ["option", "default", "meaning"], list(options_of(config)))
        return
    if what not in (None, "recipes", *known):
        raise InputError(f'nothing is named "{what}". {suggest(str(what), [*known, "recipes", *kinds])}')
    for name, family in known.items():
        if what in (None, name):
            rows = [[kind, summary, ", ".join(config.model_fields)] for kind, (summary, config) in family.items()]
            _show_words(name, ["kind", "what it is", "options"], rows)
    if what in (None, "recipes"):
        _show_words("recipes", ["name", "what it is"], [[name, recipes.summary(name)] for name in recipes.names()])


def show(
    task: str, /, *options: str, length: int | None = None, ids: str | None = None, seed: int = 0, hard: bool = False
) -> None:
    """Print one example of a task, with its IDs.

    Args:
        task: A kind of task, or FILE.py:CLASS.
        options: The task's options as KEY=VALUE, such as index_hints=true.
        length: In the task's unit. By default 3, 24 for text, or any for pairs.
        ids: A kind of IDs. By default the task's coupled IDs, if it has them.
        seed: Draws another example.
        hard: Show a hard example, such as a long carry chain.
    """
    import numpy as np

    from lengthgen.ids import IDS, TokenLayout
    from lengthgen.tasks import TASKS, Size, Task
    from lengthgen.tasks.pairs import Pairs

    if seed < 0 or (length is not None and not 1 <= length <= _MAX_SHOWN_LENGTH):
        raise InputError(f"--length must be from 1 to {_MAX_SHOWN_LENGTH:,}, and --seed 0 or more")
    rng = np.random.default_rng(seed)
    table = with_options(task, options)
    table |= table.pop("task", {})  # an option may be written as for `run`: task.KEY=VALUE
    source = TASKS.choose(table).build()
    if length is None and isinstance(source, Pairs):
        length = _MAX_SHOWN_LENGTH
    elif isinstance(source, Task):
        length = length or 3
        table["min_length"] = length
    else:
        length = length or 24
    source = TASKS.choose(table | {"train_length": length}).build()
    with tempfile.TemporaryDirectory(prefix="lengthgen-") as scratch:
        source.prepare(Path(), Path(scratch))
        tokens = source.least_tokens(Size(length))
        if tokens > _MAX_SHOWN_TOKENS:
            raise InputError(
                f"this example has {tokens:,} tokens or more; the most that are shown is {_MAX_SHOWN_TOKENS:,}"
            )
        footprint = source.footprint(None)
        if hard:
            example = source.test_batch(rng, 1, Size(length), True) if isinstance(source, Task) else None
        else:
            example = source.training_batch(rng, 1)
        if example is None:
            raise InputError("this task has no hard examples")
        spelled = source.spell(example.tokens[0])
    with under("--ids"):
        choice = IDS.choose(ids or ("coupled" if footprint.places else "sequential"))
        scheme = choice.cls(choice.build().settle(footprint, footprint))
    layout = TokenLayout(example.real, example.places, example.digits, example.tokens, example.target)
    levels = scheme.number(layout, rng, training=False)[0].T
    rows = {"token": ["␣" if token == " " else repr(token)[1:-1] for token in spelled]}
    for number, level in enumerate(levels, 1):
        rows["ID" if len(levels) == 1 else f"ID {number}"] = [str(value) for value in level]
    rows["loss"] = ["^" if target else "" for target in example.target[0]]
    widths = [max(map(len, column)) for column in zip(*rows.values(), strict=True)]
    for title, cells in rows.items():
        print(f"{title:6}", " ".join(cell.rjust(width) for cell, width in zip(cells, widths, strict=True)))


def init(recipe: str, /, *, out: Path | None = None) -> None:
    """Write a built-in recipe as a study file to edit, and print it.

    Args:
        recipe: One from `lengthgen list recipes`.
        out: The file to write. By default RECIPE.toml; an existing file is never overwritten.
    """
    text = recipes.read(recipe)
    path = out or Path(f"{recipe}.toml")
    if path.is_dir():
        path /= f"{recipe}.toml"
    if not _is_standard_output(path):
        if path.exists():
            raise InputError(f"{path} exists already. Choose another --out.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    print(text, end="")
    print(f"Wrote {path}. Edit it, then: lengthgen run {shlex.quote(str(path))}", file=sys.stderr)


def _is_standard_output(path: Path) -> bool:
    """Whether standard output goes to this file, as after `lengthgen init lex > lex.toml`."""
    try:
        return os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    except OSError:
        return False


def check(kind: str, /, *options: str, pattern: str | None = None, device: str = "cpu") -> int:
    """Test an encoding, weighting, pattern, ID scheme, task, block, model or optimizer. A failure exits with 1.

    Args:
        kind: FILE.py:CLASS, or a built-in kind.
        options: Its options as KEY=VALUE.
        pattern: Test under this pattern alone: a kind, FILE.py:CLASS or a TOML table. By default under all built in.
        device: auto, cpu, cuda or cuda:N.
    """
    from lengthgen.checks.kinds import check_kind
    from lengthgen.cli.terminal import say
    from lengthgen.devices import find_devices

    chosen = None if pattern is None else read_override(f"--pattern={pattern}")["--pattern"]
    found = check_kind(with_options(kind, options) | {"kind": kind}, chosen, find_devices(device)[0])
    rows = []
    for name, required in found.requirements.items():
        failure = found.faults.get(name)
        rows.append([name, "FAILED" if failure else "ok", shorten(failure or required, 400)])
    _show_words(kind, ["check", "result", ""], rows, found.note)
    for warning in found.warnings:
        say(warning)
    return 1 if found.faults else 0


def curves(*encodings: str, length: str = "1024", heads: int = 8, head_dim: int = 64, out: Path | None = None) -> None:
    """Show what encodings do before any training: score against distance, resolution and logarithmic fit.

    Args:
        encodings: Kinds, FILE.py:CLASS, or TOML tables with `kind`. By default all fixed relative ones.
        length: Distances covered.
        heads: Attention heads.
        head_dim: Channels per head.
        out: A folder for the figure, as SVG and PDF.
    """
    from lengthgen.cli.terminal import show_table
    from lengthgen.devices import seeded
    from lengthgen.encodings import encoding
    from lengthgen.report.kit.tables import Table
    from lengthgen.theory.curves import score_curve

    if "," in length:
        raise InputError(f"takes one number, written without commas, not {shorten(length)!r}", "--length")
    distances = read_eval(length)["lengths"][-1]
    scores = {}
    rows = []
    for text in encodings or _CURVES:
        with seeded(0):
            built = encoding(read_override(f"it={text}")["it"], heads=heads, head_dim=head_dim)
        curve = score_curve(built, distances)
        scores[text] = curve.scores
        resolutions = [f"{value:.3g}" for value in (curve.resolution.mean(), curve.resolution[0], curve.resolution[-1])]
        slope, offset = curve.log_fit[-1]
        sign = "+" if offset >= 0 else "−"
        rows.append([text, *resolutions, f"{slope:.3f} ln(1 + t) {sign} {abs(offset):.3f}"])
    header = ["encoding", "resolution", "first head", "last head", "fit of the last head"]
    show_table(Table(f"Over {distances:,} distances t", "", header, rows))
    if out is not None:
        from lengthgen.report.diagnoses import score_curves
        from lengthgen.report.kit import plots
        from lengthgen.report.kit.page import save_figure

        with plots.drawing():
            figure = score_curves(scores)
        save_figure(figure, out)
        print(f"Figure: {out / figure.name}.svg")


def nope_bound(*digits: int) -> None:
    """Compute the best exact match that one layer without positions can reach on addition.

    Args:
        digits: From 2 to 5. By default all.
    """
    from lengthgen.cli.terminal import show_table
    from lengthgen.report.kit.tables import Table
    from lengthgen.theory import nope_bound as theory

    rows = []
    for count in dict.fromkeys(digits or range(2, 6)):
        right, total = theory.nope_bound(count)
        rows.append([str(count), f"{right:,}", f"{total:,}", f"{right / total:.3%}"])
    show_table(Table("The NoPE bound", "", ["digits", "at most right", "problems", "share"], rows, words=()))


def _show_words(title: str, header: list[str], rows: list[list[str]], note: str = "") -> None:
    """Print a table whose columns all hold words."""
    from lengthgen.cli.terminal import show_table
    from lengthgen.report.kit.tables import Table

    show_table(Table(title, note, header, rows, words=tuple(range(len(header)))))
