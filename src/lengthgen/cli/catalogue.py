"""Commands that need no trained model."""

import json
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lengthgen import recipes
from lengthgen.errors import InputError, shorten, suggest, under

if TYPE_CHECKING:
    from lengthgen.config.spec import Spec

_CURVES = ("rope", "xpos", "alibi", "sandwich", "smoothed-sandwich")
_MOST_SHOWN = 2000
_MOST_SHOWN_TOKENS = 1_000_000


def families() -> dict[str, dict[str, tuple[str, "type[Spec]"]]]:
    """Each family's kinds, with a summary and their options."""
    from lengthgen.encodings import ENCODINGS
    from lengthgen.encodings.rope_scaling import SCALINGS
    from lengthgen.evaluation import EvalConfig
    from lengthgen.ids import IDS
    from lengthgen.model import ModelConfig
    from lengthgen.patterns import PATTERNS
    from lengthgen.pretrained.methods import EXTENSIONS
    from lengthgen.study.slurm_config import SlurmConfig
    from lengthgen.study.tune_config import TuneConfig
    from lengthgen.tasks import TASKS
    from lengthgen.training.config import CurriculumConfig, SelectConfig, TrainConfig
    from lengthgen.weightings import WEIGHTINGS

    registries: dict[str, Any] = {
        "tasks": TASKS,
        "ids": IDS,
        "encodings": ENCODINGS,
        "scalings": SCALINGS,
        "patterns": PATTERNS,
        "weightings": WEIGHTINGS,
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


def options_of(config: "type[Spec]") -> Iterator[list[str]]:
    """Each option's name, default and meaning."""
    from typing import Literal, get_args, get_origin

    for name, field in config.model_fields.items():
        default = "required" if field.is_required() else "–" if field.default is None else json.dumps(field.default)
        meaning = " ".join((field.description or "").split())
        if get_origin(field.annotation) is Literal:
            meaning += f" One of: {', '.join(get_args(field.annotation))}."
        yield [name, default, meaning]


def list_kinds(what: str | None = None, /) -> None:
    """List the kinds and recipes, or the options of one kind or section.

    Args:
        what: A family such as encodings or recipes, a kind such as rope, or a section such as train.
    """
    from lengthgen.cli.terminal import show_table
    from lengthgen.report.kit.tables import Table

    known = {} if what == "recipes" else families()
    kinds = {kind: entry for family in known.values() for kind, entry in family.items()}
    if what in kinds:
        for name, (summary, config) in ((name, family[what]) for name, family in known.items() if what in family):
            title = f"{what}, in {name}: {summary}"
            if not config.model_fields:
                print(f"{title} It has no options.")
            show_table(Table(title, "", ["option", "default", "meaning"], list(options_of(config)), (0, 1, 2)))
        return
    if what not in (None, "recipes", *known):
        raise InputError(f'nothing is named "{what}". {suggest(str(what), [*known, "recipes", *kinds])}')
    for name, family in known.items():
        if what in (None, name):
            rows = [[kind, summary, ", ".join(config.model_fields)] for kind, (summary, config) in family.items()]
            show_table(Table(name, "", ["kind", "what it is", "options"], rows, (0, 1, 2)))
    if what in (None, "recipes"):
        show_table(
            Table(
                "recipes",
                "",
                ["name", "what it is"],
                [[name, recipes.summary(name)] for name in recipes.names()],
                (0, 1),
            )
        )


def show(
    task: str,
    /,
    *options: str,
    length: int | None = None,
    ids: str | None = None,
    seed: int = 0,
    hard: bool = False,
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
    from lengthgen.tasks import TASKS, Pairs, Size, Task

    if seed < 0 or (length is not None and not 1 <= length <= _MOST_SHOWN):
        raise InputError(f"--length must be from 1 to {_MOST_SHOWN:,}, and --seed 0 or more")
    table, rng = _with_options(task, options), np.random.default_rng(seed)
    table = table | table.pop("task", {})
    source = TASKS.choose(table).build()
    if length is None and isinstance(source, Pairs):
        length, shortest = _MOST_SHOWN, {}
    else:
        length = length or (3 if isinstance(source, Task) else 24)
        shortest = {"min_length": length} if isinstance(source, Task) else {}
    source = TASKS.choose(table | {"train_length": length} | shortest).build()
    with tempfile.TemporaryDirectory(prefix="lengthgen-") as scratch:
        source.prepare(Path(), Path(scratch))
        if (tokens := source.least_tokens(Size(length))) > _MOST_SHOWN_TOKENS:
            raise InputError(
                f"this example has {tokens:,} tokens or more; the most that are shown is {_MOST_SHOWN_TOKENS:,}"
            )
        footprint = source.footprint(None)
        example = source.test_batch(rng, 1, Size(length), True) if hard and isinstance(source, Task) else None
        if hard and example is None:
            raise InputError("this task has no hard examples")
        example = example or source.training_batch(rng, 1)
        names = [repr(name)[1:-1] if name != " " else "␣" for name in source.spell(example.tokens[0])]
    with under("--ids"):
        choice = IDS.choose(ids or ("coupled" if footprint.places else "sequential"))
        scheme = choice.cls(choice.build().settle(footprint, footprint))
    layout = TokenLayout(example.real, example.places, example.digits, example.tokens, example.target)
    numbers = scheme.number(layout, rng, training=False)[0].T
    rows = {"token": names}
    rows |= {"ID" if len(numbers) == 1 else f"ID {n}": list(map(str, level)) for n, level in enumerate(numbers, 1)}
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
    text, path = recipes.read(recipe), out or Path(f"{recipe}.toml")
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
    """Test an encoding, a weighting, a pattern, an ID scheme, a task, a block or a model. A failure exits with 1.

    Args:
        kind: FILE.py:CLASS, or a built-in kind.
        options: Its options as KEY=VALUE.
        pattern: Test under this pattern alone: a kind, FILE.py:CLASS or a TOML table. By default under all built in.
        device: auto, cpu, cuda or cuda:N.
    """
    from lengthgen.checks.kinds import check_kind
    from lengthgen.cli.terminal import say, show_table
    from lengthgen.config.options import read_override
    from lengthgen.devices import find_devices
    from lengthgen.report.kit.tables import Table

    chosen = None if pattern is None else read_override(f"--pattern={pattern}")["--pattern"]
    found = check_kind(_with_options(kind, options) | {"kind": kind}, chosen, find_devices(device)[0])
    rows = []
    for name, required in found.requirements.items():
        failure = found.failure(name)
        rows.append([name, "FAILED" if failure else "ok", shorten(failure or required, 400)])
    show_table(Table(kind, found.note, ["check", "result", ""], rows, (0, 1, 2)))
    for warning in found.warnings:
        say(warning)
    return int(bool(found.faults))


def curves(*encodings: str, length: str = "1024", heads: int = 8, head_dim: int = 64, out: Path | None = None) -> None:
    """Show what encodings do before any training: score against distance, resolution and logarithmic fit.

    Args:
        encodings: Kinds, FILE.py:CLASS, or TOML tables with `kind`. By default all fixed relative ones.
        length: Distances covered.
        heads: Attention heads.
        head_dim: Channels a head.
        out: A folder for the figure, as SVG and PDF.
    """
    from lengthgen.cli.runs import read_eval
    from lengthgen.cli.terminal import show_table
    from lengthgen.config.options import read_override
    from lengthgen.devices import seeded
    from lengthgen.encodings import encoding
    from lengthgen.report.kit.tables import Table
    from lengthgen.theory.curves import score_curve

    if "," in length:
        raise InputError(f"takes one number, written without commas, not {shorten(length)!r}", "--length")
    distances, found, rows = read_eval(length)["lengths"][-1], {}, []
    for text in encodings or _CURVES:
        with seeded(0):
            built = encoding(read_override(f"it={text}")["it"], heads=heads, head_dim=head_dim)
        curve = score_curve(built, distances)
        found[text], (slope, offset) = curve.scores, curve.log_fit[-1]
        sharpness = [f"{value:.3g}" for value in (curve.resolution.mean(), *curve.resolution[[0, -1]])]
        rows.append([text, *sharpness, f"{slope:.3f} ln(1 + t) {'+' if offset >= 0 else '−'} {abs(offset):.3f}"])
    header = ["encoding", "resolution", "first head", "last head", "fit of the last head"]
    show_table(Table(f"Over {distances:,} distances t", "", header, rows))
    if out is not None:
        from lengthgen.report.diagnosis_figures import score_curves
        from lengthgen.report.kit import style
        from lengthgen.report.kit.page import save_figure

        with style.drawing():
            save_figure(rendered := score_curves(found), out)
        print(f"Figure: {out / rendered.name}.svg")


def nope_bound(*digits: int) -> None:
    """Compute the best exact match that one layer without positions can reach on addition.

    Args:
        digits: From 2 to 5. By default all.
    """
    from lengthgen.cli.terminal import show_table
    from lengthgen.report.kit.tables import Table
    from lengthgen.theory import nope_bound as theory

    bounds = {count: theory.nope_bound(count) for count in digits or range(2, 6)}
    rows = [
        [str(count), f"{right:,}", f"{total:,}", f"{right / total:.3%}"] for count, (right, total) in bounds.items()
    ]
    show_table(Table("The NoPE bound", "", ["digits", "at most right", "problems", "share"], rows, ()))


def _with_options(kind: str, options: tuple[str, ...]) -> dict[str, Any]:
    from functools import reduce

    from lengthgen.config.options import merge, read_override

    return reduce(merge, map(read_override, options), {"kind": kind})
