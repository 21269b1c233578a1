"""Reads a study file or a built-in recipe into one table for each method."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import product, takewhile
from pathlib import Path
from typing import Any, Self

from lengthgen import recipes
from lengthgen.config.options import Key, OptionTable, check_keys, has, merge, nest, parse_toml, plain, read_override
from lengthgen.config.sweeps import MOST_METHODS, Point, changed, expand_sweep
from lengthgen.data.textfiles import is_utf8, open_text
from lengthgen.errors import InputError, shorten, suggest, under
from lengthgen.store.method_names import MethodNames, name_on
from lengthgen.store.study_records import TuningRecord
from lengthgen.study.seeds import read_seeds
from lengthgen.study.slurm_config import SlurmConfig
from lengthgen.study.suite import NO_SUITE, SuiteEntry, check_named_table, read_suite
from lengthgen.study.tune_config import VARIABLE, TuneConfig

MOST_RUNS = 10_000
_MOST_CHARACTERS = 1_000_000
_OF_THE_STUDY = ("name", "methods", "suite", "slurm")
_CHOICES = ("ids", "encoding", "pattern", "weighting", "per_layer")
_SECTIONS = ("task", "model", "train", "eval", "seeds", "sweep", "tune", "caption")

Overrides = Sequence[str] | Mapping[str, Any]


@dataclass
class MethodDraft:
    """One method as the study file gives it, before its keys are checked."""

    table: OptionTable
    """The study's sections with the method's changes."""
    seeds: list[tuple[int, int]]
    written_as: str
    own: OptionTable
    swept: Point = field(default_factory=dict)
    tune: TuneConfig | None = None
    tuned: Point = field(default_factory=dict)
    """The values of `tune.space` that are in `table`."""
    validation: OptionTable | None = None
    """For a trial, the `[eval]` keys that take the place of its method's."""
    tuning: TuningRecord | None = None
    """How `tuned` was chosen, once it has been."""
    entry: SuiteEntry = NO_SUITE
    """The task of the suite that it runs on."""

    def at(self, point: Point, **fields: Any) -> Self:
        """A copy with these values of `tune.space`."""
        return replace(self, table=changed(self.table, point), tuned=point, **fields)

    def setter_of(self, key: Key) -> Key:
        """The method or the suite's entry that sets a key, or nothing if neither does."""
        places = {("methods", self.written_as): self.own, ("suite", self.entry.name): self.entry.table}
        return next((place for place, table in places.items() if has(table, key)), ())


@dataclass
class StudyFile:
    """A study file as read: its methods with sweeps expanded, and where their keys came from."""

    label: str
    origin: Path
    """The folder that paths are relative to."""
    name: str
    methods: dict[str, MethodDraft]
    overrides: OptionTable
    slurm: SlurmConfig = field(default_factory=SlurmConfig)
    notices: list[str] = field(default_factory=list)
    """What the user should know about how the file was read."""
    table: OptionTable = field(default_factory=dict)
    """All its keys with the overrides applied, from which it can be read again."""

    def names(self, method: str) -> MethodNames:
        draft = self.methods[method]
        return MethodNames(method, draft.written_as, draft.entry.name)

    def before(self, method: str) -> dict[str, str]:
        """The methods that this one may start from, by their names within its entry of the suite."""
        earlier = map(self.names, takewhile(lambda name: name != method, self.methods))
        return {each.within_entry: each.full for each in earlier if each.entry == self.methods[method].entry.name}

    @contextmanager
    def blame(self, draft: MethodDraft | None = None) -> Iterator[None]:
        """Reword an error to name the file, or the override, and the key as the user wrote it."""
        try:
            yield
        except InputError as error:
            key = tuple(error.key.split(".")) if error.key else ()
            tuned = [name for name in (draft.tuned if draft else ()) if f"{error.key}.".startswith(f"{name}.")]
            if draft is not None and tuned:
                key = ("tune", "space", *key)
                key = (*draft.setter_of(key[: 3 + tuned[0].count(".")]), *key)
            elif draft is not None and key and (setter := draft.setter_of(key[:2]))[:1] == ("suite",):
                key = (*setter, *key)
            elif draft is not None:
                inherited = key and has(draft.table, key[:2]) and not has(draft.own, key[:2])
                shared = key and key[0] in _SECTIONS and key[0] not in draft.own and (key[1:] or key[0] == "task")
                if not (shared or (inherited and key[0] in _SECTIONS)):
                    key = ("methods", draft.written_as, *key)
            place = "override" if key and has(self.overrides, key) else self.label
            entry = f" (on {draft.entry.name})" if draft and draft.entry.name and key[:1] != ("suite",) else ""
            message = ": ".join(filter(None, [place + entry, ".".join(key), error.reason]))
            raise InputError(message) from error.__cause__


def read_study(source: str | Path | Mapping[str, Any], overrides: Overrides = ()) -> StudyFile:
    """Read a study from its file, from a recipe's name, or from a table with the keys of a file."""
    if isinstance(overrides, Mapping):
        changes = [nest(tuple(key.split(".")), value) for key, value in plain(overrides).items()]
    else:
        changes = [read_override(text) for text in ([overrides] if isinstance(overrides, str) else overrides)]
    study = StudyFile("the study", Path.cwd(), "study", {}, reduce(merge, changes, {}))
    text = "" if isinstance(source, Mapping) else _read_source(source, study)
    with study.blame():
        written = plain(source) if isinstance(source, Mapping) else _parse(text)
        _read_methods(study, written, reduce(merge, changes, written))
    return study


def read_again(table: OptionTable, label: str, name: str, origin: Path) -> StudyFile:
    """Read a study from the `table` that an earlier reading has made."""
    study = StudyFile(label, origin, name, {}, {})
    with study.blame():
        _read_methods(study, table, table)
    return study


def _read_source(source: str | Path, study: StudyFile) -> str:
    """Return the text of a file or a recipe, and give the study its name and its origin."""
    path = Path(source).expanduser()
    study.label, study.name = str(source), path.stem
    if not path.exists() and (path.suffix or len(path.parts) > 1):
        raise InputError(f"{source} does not exist")
    if not path.exists() or (path.is_dir() and str(source) in recipes.names()):
        return recipes.read(str(source))
    if path.is_dir():
        raise InputError(f"{source} is a folder. Name a study file, or a recipe from `lengthgen list recipes`.")
    study.origin, too_long = path.absolute().parent, f"{path} has more than {_MOST_CHARACTERS:,} characters, the limit"
    if path.stat().st_size > 4 * _MOST_CHARACTERS + 4:
        raise InputError(too_long)
    with open_text(path) as stream:
        if len(text := stream.read(_MOST_CHARACTERS + 1)) > _MOST_CHARACTERS:
            raise InputError(too_long)
        study.notices += [] if is_utf8(stream) else [f"read {path.name} as {stream.encoding}"]
    return text


def _parse(text: str) -> OptionTable:
    try:
        return parse_toml(text.rstrip("\x1a"))
    except InputError:
        raise
    except ValueError as error:
        hint = ""
        if any(mark in text for mark in "“”‘’\u00a0"):
            hint = " The file has curly quotes or no-break spaces, which TOML takes only inside strings."
        elif "\\" in text:
            hint = " Write a Windows path in 'single quotes', or with forward slashes."
        raise InputError(f"not valid TOML: {error}.{hint}") from None


def _read_methods(study: StudyFile, written: OptionTable, table: OptionTable) -> None:
    check_keys(table, (*_OF_THE_STUDY, *_SECTIONS, *_CHOICES))
    study.table = table
    with under("slurm"):
        study.slurm = SlurmConfig.read(table.get("slurm", {}))
    study.name = table.get("name", study.name)
    if not isinstance(study.name, str) or not study.name.strip():
        raise InputError(f"should be some text, not {shorten(repr(study.name))}", "name")
    methods = table.get("methods")
    if not isinstance(methods, dict) or not methods:
        raise InputError('a study needs at least one, such as [methods.rope] with encoding = "rope"', "methods")
    shared = {key: value for key, value in table.items() if key not in _OF_THE_STUDY}
    seeds = read_seeds(table.get("seeds", 3))
    suite, runs = read_suite(table, written), 0
    for entry in (entry for entry in suite if entry.name and "suite" in written and entry.name not in written["suite"]):
        study.notices.append(f'an override adds the entry "{entry.name}" to the suite')
    for entry, (name, own) in product(suite, methods.items()):
        with under(f"methods.{name}"):
            check_named_table(name, own, '{ encoding = "rope" }')
            if not has(written, ("methods", name)) and "encoding" not in own:
                raise InputError(f"the study has no such method. {suggest(name, written.get('methods', {}))}")
            check_keys(own, (*_SECTIONS, *_CHOICES))
            own_seeds = read_seeds(own["seeds"]) if "seeds" in own else seeds
            if "seeds" in study.overrides and not has(study.overrides, ("methods", name, "seeds")):
                own_seeds = seeds
        whole = MethodDraft(reduce(merge, [shared, entry.table, own]), own_seeds, name, own, entry=entry)
        for variant, draft in _expand(whole).items():
            if variant in study.methods:
                raise InputError(f'two methods are named "{variant}"', "methods")
            study.methods[variant] = draft
            runs += len(own_seeds) + (len(draft.tune.points()) * len(read_seeds(draft.tune.seeds)) if draft.tune else 0)
            if len(study.methods) > MOST_METHODS or runs > MOST_RUNS:
                raise InputError(f"a study holds at most {MOST_METHODS:,} methods and {MOST_RUNS:,} runs", "methods")
    if table.get("tune") and not any(draft.tune or draft.own.get("tune") is False for draft in study.methods.values()):
        raise InputError("no key has values to try, as in space.train.learning_rate = [1e-3, 3e-3]", "tune.space")


def _expand(draft: MethodDraft) -> dict[str, MethodDraft]:
    """Make a draft for each method that a sweep makes of this one, and check its `tune`."""
    with under("sweep"):
        points = expand_sweep(name_on(draft.written_as, draft.entry.name), draft.table.get("sweep", {}))
        swept = next(iter(points.values()))
        check_keys((key.partition(".")[0] for key in swept), VARIABLE)
    if not isinstance(caption := draft.table.get("caption", ""), str):
        raise InputError(f"should be some text, not {shorten(repr(caption))}", "caption")
    tune = None
    if draft.table.get("tune", False) is not False:
        with under(".".join([*draft.setter_of(("tune",)), "tune"])):
            tune = TuneConfig.read(draft.table["tune"])
            tune.check(draft.seeds, swept)
            tune = tune if any(tune.points()) else None
    return {
        name: replace(draft, table=changed(draft.table, point), swept=point, tune=tune)
        for name, point in points.items()
    }
