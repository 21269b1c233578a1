"""Starts a run from another run's weights, for `train.start_from`."""

from pathlib import Path
from typing import Any

from torch import Tensor

from lengthgen.config.registry import as_table
from lengthgen.errors import InputError, shorten, under
from lengthgen.model import Decoder, ModelConfig
from lengthgen.runs.spec import TrainingSpec
from lengthgen.store.files import file_digest
from lengthgen.store.folders import require_own_weights
from lengthgen.store.run_folder import RunFolder
from lengthgen.store.study_records import INHERITED_CHOICE, StartRecord, TrainingRecord
from lengthgen.tasks import TASKS, DataSource, Task
from lengthgen.training.checkpoints import read_tensors

FREE_KEYS = {"dropout", "query_noise", "embedding_std", "init_gain", "init_std", "query_gain", "orthogonal", "loops"}
"""The `[model]` keys that leave the meaning of trained weights as it is."""
OTHER_DATA = "those weights were trained on another corpus or split, which may hold the text that is scored"


def source_name(training: TrainingSpec, init_seed: int) -> str | None:
    """The path of the run that a seed starts from, if any."""
    return training.train.start_from and training.train.start_from.replace("{seed}", str(init_seed))


def source_method(start_from: Any) -> str | None:
    """The method of the same study that `train.start_from` names, if any."""
    named = isinstance(start_from, str) and start_from.startswith("method:")
    return start_from.removeprefix("method:") if named else None


def require_same_kind(source: TrainingRecord, training: TrainingSpec, task: DataSource, name: str) -> None:
    """Refuse a source whose model or tokens are not those of this training."""
    _require_same_model(source, training, name)
    _require_same_tokens(source, training, task, name)


def source_run(name: str, origin: Path) -> RunFolder:
    return RunFolder(origin / Path(name).expanduser())


def check_start(training: TrainingSpec, task: DataSource, name: str, origin: Path) -> StartRecord:
    """Refuse a run whose weights this training cannot go on from. Otherwise return its record."""
    with under("train.start_from"):
        run = RunFolder.open(source_run(name, origin).path)
        if not run.weights.exists():
            raise InputError(f"{run.path} has no final weights: its state is {run.status().state}")
        require_own_weights(run)
        config = run.config()
        require_same_kind(config.setup, training, task, name)
        with training.outlining():
            _, notes = _fit(read_tensors(run.weights)[0], training.build(task.vocabulary))
    source = config.setup
    steps = source.train["steps"] + (config.start.steps if config.start else 0)
    whose = "each seed starts from its own" if name != training.train.start_from else "all seeds start from the same"
    notes.insert(
        0,
        f"{whose} weights, those of {training.train.start_from}, which were trained for {steps:,} steps, "
        f"last on lengths up to {source.task['train_length']:,}",
    )
    if _may_have_seen_tests(source, training.record()):
        notes.append(OTHER_DATA)
    if select := source.train.get("select"):
        notes.append(f"{INHERITED_CHOICE} validation examples of length {select['length']:,}")
    for tuning in filter(None, (record.tuning for record in config.methods.values())):
        notes.append(f"{INHERITED_CHOICE} validation examples of length {max(tuning.lengths):,} at most, by tuning")
    # What limits the claims on a source limits them on all that starts from it.
    earlier = config.start.notes if config.start else []
    notes += [note for note in earlier if note.startswith((OTHER_DATA, INHERITED_CHOICE))]
    return StartRecord(name, file_digest(run.weights), steps, list(dict.fromkeys(notes)))


def require_fitting(source: TrainingSpec, training: TrainingSpec, vocabulary: int) -> None:
    """Refuse a source whose weights, once it has them, will not fit this training's model."""
    with training.outlining():
        _fit(source.build(vocabulary).state_dict(), training.build(vocabulary))


def load_start(decoder: Decoder, start: StartRecord, origin: Path) -> None:
    """Give a new model the weights of the run that it starts from."""
    file = source_run(start.run, origin).weights
    if not file.is_file() or file_digest(file) != start.weights_sha256:
        raise InputError(f"{file}, which this run starts from, has changed or is gone. Run the study again.")
    own = decoder.state_dict()
    for name, value in _fit(read_tensors(file)[0], decoder)[0].items():
        own[name][tuple(map(slice, value.shape))] = value


def _may_have_seen_tests(source: TrainingRecord, training: TrainingRecord) -> bool:
    """Whether the source may have been trained on some of the user's data that this training keeps for tests."""
    if not (source.data and training.data):
        return False
    keys = ["held_out", "validation"]
    if "pairs" in training.data:
        longer = source.task["train_length"] <= training.task["train_length"] and training.task["bin_width"] == 1
        keys += ["min_length", "bin_width", *["train_length"] * (not longer or bool(training.task["test_path"]))]
    same_split = all(source.task.get(key, False) == training.task.get(key, False) for key in keys)
    return source.data["digest"] != training.data["digest"] or not same_split


def _require_same_model(source: TrainingRecord, training: TrainingSpec, name: str) -> None:
    defaults, now = ModelConfig().model_dump(mode="json"), training.record().model
    for key, value in (defaults | source.model).items():
        if key not in FREE_KEYS and _unplaced(value) != _unplaced(wanted := now.get(key)):
            raise InputError(f"{name} has model.{key} = {value}, not {wanted}. Only its positions may change.")


def _unplaced(value: Any) -> Any:
    """An option without the folder or the file of any class that it names."""
    if isinstance(value, dict):
        return {key: _unplaced(item) for key, item in value.items()}
    return value.rpartition(":")[2] if isinstance(value, str) else value


def _task_kinds(training: TrainingRecord) -> list[str]:
    return [as_table(task)["kind"] for task in (training.task, *training.parts().values())]


def _require_same_tokens(source: TrainingRecord, training: TrainingSpec, task: DataSource, name: str) -> None:
    if source.data or training.data:
        same = all(
            source.data.get(key, own) == own for key in ("tokenizer", "symbols") if (own := training.data.get(key))
        )
        same = same and bool(source.data and training.data)
    elif all(kind in TASKS.kinds for kind in _task_kinds(source)):
        trained = TASKS.choose(source.task).build()
        same = isinstance(trained, Task) and isinstance(task, Task) and trained.names == task.names
    else:  # its code is not run to find out
        before, now = ([kind.rpartition(":")[2] for kind in _task_kinds(each)] for each in (source, training.record()))
        same = before == now
    if not same:
        raise InputError(f"{name} was trained on other tokens, those of its {shorten(source.task['kind'])} task")


def _fit(weights: dict[str, Tensor], decoder: Decoder) -> tuple[dict[str, Tensor], list[str]]:
    """Pick the weights that a model takes over, and say which of its positions are new or are lost."""
    own, taken, notes = decoder.state_dict(), {}, []
    for name in own.keys() & weights.keys():
        value, shape = weights[name], own[name].shape
        if name == "positions.by_learned.0.table" and value.shape[::2] == shape[::2]:
            value = value[:, : shape[1]]
            notes += [f"rows {value.shape[1]} to {shape[1] - 1} of the learned table are new"] * (value.shape != shape)
        elif value.shape != shape:
            raise InputError(f"its weights {name} are {tuple(value.shape)}, and this model's are {tuple(shape)}")
        taken[name] = value
    for names, fate in ((own.keys() - weights.keys(), "start afresh"), (weights.keys() - own.keys(), "are left out")):
        kinds = sorted({name.split(".")[1].removeprefix("by_") for name in names})
        notes += [f"the weights of {', '.join(kinds)} {fate}"] * bool(kinds)
    return taken, notes
