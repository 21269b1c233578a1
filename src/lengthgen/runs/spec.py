"""Specifies a training: everything that fixes a model's weights, apart from its seeds."""

from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from lengthgen.config.registry import Choice, user_file
from lengthgen.config.spec import StudySizes
from lengthgen.devices import seeded
from lengthgen.errors import InputError, under
from lengthgen.ids import IDS, IdScheme, InputBounds
from lengthgen.model import Decoder, ModelConfig
from lengthgen.model.custom import CustomDecoder
from lengthgen.model.layers import AttentionChoices
from lengthgen.plugins import Plugin
from lengthgen.runs.choices import Files, filled, read_attention, read_model
from lengthgen.store.files import digest
from lengthgen.store.records import dump_record
from lengthgen.store.study_records import CORPUS_SOURCES, OPERATIONAL, TRACKING, TrainingRecord
from lengthgen.tasks import TASKS, DataSource, Pairs, Text
from lengthgen.training.config import TrainConfig
from lengthgen.training.distributed import DistributedGroup
from lengthgen.training.step import Trainer


def plugins_of(choices: list[Choice[Any]]) -> dict[str, Plugin]:
    """The user's files behind these choices, by the names that the study gave them."""
    return {file: choice.plugin for choice in choices if (file := user_file(choice.kind)) and choice.plugin}


@dataclass(frozen=True)
class TrainingSpec:
    """The task, the position method, the model and the training options of a run."""

    task: Choice[DataSource]
    ids: Choice[IdScheme]
    attention: AttentionChoices
    model: ModelConfig
    train: TrainConfig
    body: Choice[Any] | None = None
    """The user's block or model, if any."""
    data: dict[str, Any] = field(default_factory=dict)
    """What the task found in the user's files."""
    levels: int = 1
    sizes: StudySizes = field(default_factory=lambda: StudySizes(1, 0, 0))

    @classmethod
    def read(cls, table: dict[str, Any], origin: Path, files: Files | None = None) -> Self:
        """Read a method's table from a study file."""
        with under("task"):
            task = TASKS.choose(table.get("task", {}), origin, files)
        with under("ids"):
            ids = IDS.choose(table.get("ids", "sequential"), origin, files)
        attention = read_attention(table, origin, files)
        with under("model"):
            model, body = read_model(table.get("model", {}), origin, files)
        if len(attention.per_layer) > model.layers:
            raise InputError(f"has {len(attention.per_layer)} entries, and model.layers is {model.layers}", "per_layer")
        with under("train"):
            train = TrainConfig.read(table.get("train", {}))
        static = {
            "train.stack": train.stack > 1,
            "train.compile": train.compile,
        }
        static["task.pack"] = issubclass(task.cls, Text) and task.dump()["pack"]
        for key in (key for key, asked in static.items() if asked and body is not None):
            raise InputError("cannot be used with a block or a model of your own, which may mix tokens in any way", key)
        spec = cls(task, ids, attention, model, train, body)
        return spec if train.select is None else spec.with_validation()

    @classmethod
    def restore(cls, record: TrainingRecord, origin: Path, files: Files) -> Self:
        """Build the specification that `record` stores."""
        spec = cls.read(record.study_keys(), origin, files)
        return replace(spec, data=record.data, levels=record.levels, sizes=StudySizes(**record.extent))

    def with_validation(self) -> Self:
        """A copy whose training leaves room for validation examples. Only the user's data has to give some up."""
        return self.with_task(validation=True) if issubclass(self.task.cls, Text | Pairs) else self

    def with_task(self, **options: Any) -> Self:
        return replace(self, task=replace(self.task, config=self.task.config.model_copy(update=options)))

    def settle(self, train: InputBounds, test: InputBounds) -> Self:
        """Fill in the defaults that depend on the sizes of the inputs."""
        with under("ids"):
            ids = replace(self.ids, config=self.ids.build().settle(train, test))
            ids.cls.Config.read(ids.config.model_dump())  # what was filled in has its limits too
        scheme = ids.build()
        sizes = StudySizes(
            train.tokens, scheme.highest(train, True), scheme.highest(test, False), self.model.embedding_std
        )
        return replace(self, ids=ids, attention=filled(self.attention, sizes), levels=scheme.levels(train), sizes=sizes)

    def open_task(self, origin: Path, corpora: Path) -> DataSource:
        task = self.task.build()
        task.reopen(self.data, origin, corpora)
        return task

    def build(self, vocabulary: int, attention: AttentionChoices | None = None) -> Decoder:
        arguments = self.model, vocabulary, attention or self.attention, self.levels
        return Decoder(*arguments) if self.body is None else CustomDecoder(*arguments, self.body)

    def outlining(self) -> AbstractContextManager[Any]:
        """A block in which models are built only for their shapes. A user's model may need its values even then."""
        return torch.device("meta") if self.body is None else seeded(0)

    def trainer(
        self,
        task: DataSource,
        init_seed: int,
        data_seed: int,
        device: str = "cpu",
        group: DistributedGroup | None = None,
    ) -> Trainer:
        """Build the model with its first weights, and the trainer that steps it."""
        with seeded(init_seed):
            decoder = self.build(task.vocabulary).to(device)
        return Trainer(decoder, task, self.ids.build(), self.train, init_seed, data_seed, group)

    def plugins(self) -> dict[str, Plugin]:
        return plugins_of([self.task, *self.task.parts.values(), self.ids, *self.attention.choices(), *self.bodies()])

    def bodies(self) -> list[Choice[Any]]:
        return [] if self.body is None else [self.body]

    def record(self) -> TrainingRecord:
        return TrainingRecord(
            task=self.task.dump(),
            ids=self.ids.dump(),
            encoding=[choice.dump() for choice in self.attention.encodings],
            pattern=self.attention.pattern.dump(),
            weighting=self.attention.weighting.dump(),
            per_layer=[entry.dump() for entry in self.attention.per_layer],
            model=self.model.model_dump(mode="json") | (self.body.dump() if self.body and self.model.kind else {}),
            train=self.train.model_dump(mode="json"),
            data=self.data,
            levels=self.levels,
            extent=asdict(self.sizes),
            code={name: plugin.digest for name, plugin in self.plugins().items()},
        )

    def identity(self) -> dict[str, Any]:
        """All that the weights and the log depend on. Two specifications with the same identity share their runs."""
        record = dump_record(stored := self.record()) | stored.study_keys()
        del record["extent"]
        record["train"] = {key: value for key, value in record["train"].items() if key not in OPERATIONAL}
        if record.pop("data"):  # a corpus is known by its contents, wherever it lies
            record["task"] |= dict.fromkeys(CORPUS_SOURCES & record["task"].keys()) | {"corpus": self.data["digest"]}
        return record

    def fingerprint(self, init_seed: int, data_seed: int) -> str:
        """A digest of all that fixes one run's weights. Options at their defaults are left out, as new ones are."""
        choices: list[Choice[Any]] = [self.task, self.ids, *self.attention.choices(), *self.bodies()]
        choices = [choice for choice in choices if choice is not self.attention.weighting or choice.kind != "softmax"]
        ignored = OPERATIONAL | TRACKING | (CORPUS_SOURCES if self.data else set())
        configs = [*(choice.config for choice in choices), self.model, self.train]
        stated = [config.model_dump(mode="json", exclude_defaults=True, exclude=ignored) for config in configs]
        named = [choice.kind for choice in choices], self.data.get("digest"), self.record().code
        layout = [sorted(entry.dump()) for entry in self.attention.per_layer]
        return digest([init_seed, data_seed, named, stated, *layout])
