"""Starts a run from another run's weights, for `train.start_from`."""

from pathlib import Path
from typing import Any

from torch import Tensor

from lengthgen.errors import InputError, shorten
from lengthgen.methods.method import Method, named_files
from lengthgen.model import Decoder
from lengthgen.store.files import file_digest
from lengthgen.store.run_folder import RunFolder
from lengthgen.store.run_spec import RunSpec
from lengthgen.store.study_records import INHERITED_CHOICE, RunConfig, StartRecord
from lengthgen.tasks import TASKS, DataSource, Task
from lengthgen.training.checkpoints import read_tensors

FREE_KEYS = {"dropout", "query_noise", "embedding_std", "init_gain", "init_std", "query_gain", "orthogonal", "loops"}
"""The `[model]` keys that leave the meaning of trained weights as it is."""
OTHER_DATA = "those weights were trained on another corpus or split, which may hold the text that is scored"
_LEARNED_TABLE = "positions.by_learned.0.table"


def source_run(path: str, origin: Path) -> RunFolder:
    return RunFolder(origin / Path(path).expanduser())


def check_start(method: Method, task: DataSource, path: str, origin: Path) -> StartRecord:
    """Refuse a run whose weights this method cannot go on from. Otherwise return its record."""
    run = RunFolder.open(source_run(path, origin).path)
    if not run.weights.exists():
        raise InputError(f"{run.path} has no final weights: its state is {run.status().state}")
    run.require_own_weights()
    source = run.config()
    require_same_model_and_tokens(source.spec, method, task, path)
    weights, _ = read_tensors(run.weights)
    with method.shapes_only():
        _, changes = _fit(weights, method.build(task.vocabulary))
    steps = source.first_method.steps + (source.start.steps if source.start else 0)
    whose = "all seeds start from the same" if path == method.train.start_from else "each seed starts from its own"
    history = (
        f"{whose} weights, those of {method.train.start_from}, which were trained for {steps:,} steps, "
        f"last on lengths up to {source.first_method.train_length:,}"
    )
    trained_to = source.first_method.train_length
    if source.start is not None and source.start.trained_to > trained_to:
        trained_to = source.start.trained_to
        history += f", and before that up to {trained_to:,}"
    notes = dict.fromkeys([history, *changes, *_caveats(source, method)])
    return StartRecord(path, file_digest(run.weights), steps, list(notes), trained_to)


def _caveats(source: RunConfig, method: Method) -> list[str]:
    """Notes on what the source's weights have seen, which limits the claims on all that starts from them."""
    notes = []
    spec = source.spec
    if spec.data and method.data:
        is_same_data = spec.data["digest"] == method.data["digest"]
        if not is_same_data or method.task.cls.may_overlap(spec.task, method.spec.task):
            notes.append(OTHER_DATA)
    if spec.train["select"]:
        notes.append(f"{INHERITED_CHOICE} validation examples of length {spec.train['select']['length']:,}")
    for record in source.methods.values():
        if record.tuning is not None:
            longest = max(record.tuning.lengths)
            notes.append(f"{INHERITED_CHOICE} validation examples of length {longest:,} at most, by tuning")
    if source.start is not None:
        notes += [note for note in source.start.notes if note.startswith((OTHER_DATA, INHERITED_CHOICE))]
    return notes


def require_fitting(source: Method, method: Method, vocabulary: int) -> None:
    """Refuse a source whose weights, once it has them, will not fit this method's model."""
    with method.shapes_only():
        _fit(source.build(vocabulary).state_dict(), method.build(vocabulary))


def load_start(decoder: Decoder, start: StartRecord, origin: Path) -> None:
    """Give a new model the weights of the run that it starts from."""
    file = source_run(start.run, origin).weights
    if not file.is_file() or file_digest(file) != start.weights_sha256:
        raise InputError(f"{file}, which this run starts from, has changed or is gone. Run the study again.")
    own = decoder.state_dict()
    taken, _ = _fit(read_tensors(file)[0], decoder)
    for name, value in taken.items():
        own[name][tuple(map(slice, value.shape))] = value  # a learned table may have more rows than the source's


def require_same_model_and_tokens(source: RunSpec, method: Method, task: DataSource, name: str) -> None:
    """Refuse the source `name` if more than its positions differ from this method's."""
    for key, value in source.model.items():
        wanted = method.spec.model.get(key)
        if key not in FREE_KEYS and _without_files(value) != _without_files(wanted):
            raise InputError(f"{name} has model.{key} = {value}, not {wanted}. Only its positions may change.")
    if not _has_same_tokens(source, method.spec, task):
        raise InputError(f"{name} was trained on other tokens, those of its {shorten(source.task['kind'])} task")


def _without_files(value: Any) -> Any:
    """An option with each `file.py:Class` cut to its class, since the file may have moved."""
    if isinstance(value, dict):
        return {key: _without_files(item) for key, item in value.items()}
    return value.rpartition(":")[2] if isinstance(value, str) else value


def _has_same_tokens(source: RunSpec, spec: RunSpec, task: DataSource) -> bool:
    if source.data or spec.data:
        recorded = [key for key in ("tokenizer", "symbols") if source.data.get(key) and spec.data.get(key)]
        return bool(recorded) and all(source.data[key] == spec.data[key] for key in recorded)
    if not named_files(source.task):
        trained = TASKS.choose(source.task).build()
        return isinstance(trained, Task) and isinstance(task, Task) and trained.names == task.names
    # The source has a task of the user's, whose code is not run just to find out.
    return list(map(_without_files, _task_kinds(source))) == list(map(_without_files, _task_kinds(spec)))


def _task_kinds(spec: RunSpec) -> list[str]:
    return [task["kind"] for task in (spec.task, *spec.parts().values())]


def _fit(weights: dict[str, Tensor], decoder: Decoder) -> tuple[dict[str, Tensor], list[str]]:
    """Pick the weights that a model takes over, and say which of its positions are new or are lost."""
    own = decoder.state_dict()
    taken = {}
    notes = []
    for name in own.keys() & weights.keys():
        value = weights[name]
        shape = own[name].shape
        if name == _LEARNED_TABLE and value.shape[::2] == shape[::2]:  # only the number of rows may differ
            value = value[:, : shape[1]]
            if value.shape != shape:
                notes.append(f"rows {value.shape[1]} to {shape[1] - 1} of the learned table are new")
        elif value.shape != shape:
            raise InputError(f"its weights {name} are {tuple(value.shape)}, and this model's are {tuple(shape)}")
        taken[name] = value
    for names, fate in ((own.keys() - weights.keys(), "start afresh"), (weights.keys() - own.keys(), "are left out")):
        kinds = sorted({name.split(".")[1].removeprefix("by_") for name in names})
        if kinds:
            notes.append(f"the weights of {', '.join(kinds)} {fate}")
    return taken, notes
