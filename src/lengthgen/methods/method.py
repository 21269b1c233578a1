"""`Method`: the objects that a `RunSpec` describes, and the models and trainers that they build."""

from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch

from lengthgen.config.registry import Choice, as_table, user_file
from lengthgen.config.spec import StudySizes
from lengthgen.devices import seeded
from lengthgen.errors import InputError, under
from lengthgen.evaluation import EvalConfig, Evaluator, evaluator_for
from lengthgen.ids import IDS, IdScheme, InputBounds
from lengthgen.methods.aids import read_aids, with_aids
from lengthgen.methods.choices import (
    Files,
    attention_in_tests,
    filled,
    read_attention,
    read_encodings,
    read_model,
)
from lengthgen.methods.defaults import learning_rate, token_std, with_scales_of
from lengthgen.model import Decoder, ModelConfig
from lengthgen.model.custom import CustomDecoder
from lengthgen.model.layers import AttentionChoices
from lengthgen.patterns import PATTERNS
from lengthgen.plugins.loading import Plugin
from lengthgen.store.records import dump_record
from lengthgen.store.run_spec import Imports, RunSpec, Table
from lengthgen.tasks import TASKS, DataSource
from lengthgen.training.config import TrainConfig
from lengthgen.training.distributed import DistributedGroup
from lengthgen.training.optimizers import OPTIMIZERS
from lengthgen.training.step import Trainer


@dataclass(frozen=True)
class Method:
    """The task, the position method, the model and the options of training and testing.

    `read` leaves open the options that depend on the sizes of the inputs, and `settle` fills those in. A field that
    has no description here is described in `RunSpec`.
    """

    task: Choice[DataSource]
    ids: Choice[IdScheme]
    attention: AttentionChoices
    test_attention: AttentionChoices
    """`attention` with the changes of `eval.encoding` and `eval.pattern`."""
    model: ModelConfig
    body: Choice[Any] | None
    """The user's block or model, if any."""
    train: TrainConfig
    optimizer: Choice[Any]
    eval: EvalConfig
    data: Table = field(default_factory=dict)
    start_entry: str = ""
    imports: Imports = field(default_factory=dict)
    levels: int = 1
    sizes: StudySizes = field(default_factory=lambda: StudySizes(1, 0, 0))
    sized_for: Table = field(default_factory=dict)
    tests: Table = field(default_factory=dict)
    aids: bool | None = None
    """The study's key. It is only a short way to write other keys, so a spec does not hold it."""

    @classmethod
    def read(cls, table: Table, origin: Path, files: Files | None = None) -> Self:
        """Read a method's keys. The user's classes are imported from `files`, or else from beside `origin`."""
        aids = read_aids(table)
        table = with_aids(table)
        with under("task"):
            task = TASKS.choose(table.get("task", {}), origin, files)
        with under("ids"):
            ids = IDS.choose(table.get("ids", "sequential"), origin, files)
        attention = read_attention(table, origin, files)
        with under("model"):
            model, body = read_model(table.get("model", {}), origin, files)
        with under("train"):
            train = TrainConfig.read(table.get("train", {}))
        with under("train.optimizer"):
            optimizer = OPTIMIZERS.choose(train.optimizer, origin, files)
        train = train.model_copy(update={"optimizer": optimizer.dump()})
        with under("eval"):
            tests = EvalConfig.read(table.get("eval", {}))
        method = cls(task, ids, attention, attention, model, body, train, optimizer, tests, aids=aids)
        method._refuse_conflicts()
        return method if train.select is None else method.with_validation()

    @classmethod
    def from_spec(cls, spec: RunSpec, origin: Path, files: Files | None = None) -> Self:
        """Build the method that a stored spec describes."""
        method = cls.read(spec.study_keys(), origin, files)
        test_attention = replace(
            method.attention,
            encodings=read_encodings(spec.test_encoding, origin, files),
            pattern=PATTERNS.choose(spec.test_pattern, origin, files),
        )
        unchanged = ("data", "start_entry", "imports", "levels", "sized_for", "tests")
        method = replace(method, **{name: getattr(spec, name) for name in unchanged})
        return replace(method, test_attention=test_attention, sizes=StudySizes(**spec.sizes))

    @cached_property
    def spec(self) -> RunSpec:
        """The method as plain data."""
        model = self.model.model_dump(mode="json")
        if self.body is not None and self.model.kind:
            model |= self.body.dump()
        code = {name: plugin.digest for name, plugin in self.training_plugins().items()}
        return RunSpec(
            task=_dump_task(self.task),
            ids=self.ids.dump(),
            encoding=[choice.dump() for choice in self.attention.encodings],
            pattern=self.attention.pattern.dump(),
            weighting=self.attention.weighting.dump(),
            per_layer=[entry.dump() for entry in self.attention.per_layer],
            model=model,
            train=self.train.model_dump(mode="json"),
            eval=self.eval.model_dump(mode="json"),
            data=self.data,
            location_keys=sorted(self.task.cls.location_keys),
            start_entry=self.start_entry,
            code=code,
            imports=self.imports,
            levels=self.levels,
            sizes=asdict(self.sizes),
            sized_for=self.sized_for,
            tests=self.tests,
            test_encoding=[_dump_tested(choice) for choice in self.test_attention.encodings],
            test_pattern=_dump_tested(self.test_attention.pattern),
            test_code={name: plugin.digest for name, plugin in self.plugins().items() if name not in code},
        )

    def with_task(self, **options: Any) -> Self:
        return replace(self, task=replace(self.task, config=self.task.config.model_copy(update=options)))

    def with_validation(self) -> Self:
        """A copy whose training leaves room for validation examples. Only the user's data has to give some up."""
        return self.with_task(validation=True) if self.task.cls.reserves_validation else self

    def with_tests(self, evaluator: Evaluator) -> Self:
        """A copy that is tested by this evaluator, which has filled in the `[eval]` keys that were left open."""
        return replace(self, eval=evaluator.config, tests=evaluator.identity())

    def starting_from(self, source: RunSpec) -> Self:
        """A copy whose open scales are those that the weights of `source` were trained with."""
        # The token table is the source's, so an added encoding has to suit the size that it was drawn with.
        model = self.model.defaults(embedding_std=source.model["embedding_std"])
        return replace(self, model=model, attention=with_scales_of(source, self.attention))

    def settle(self, train: InputBounds, test: InputBounds) -> Self:
        """Fill in the options of training that depend on the sizes of the inputs."""
        with under("ids"):
            ids = replace(self.ids, config=self.ids.build().settle(train, test))
            ids.cls.Config.read(ids.config.model_dump())  # what was filled in has its limits too
        scheme = ids.build()
        train_id = scheme.highest(train, training=True)
        sizes = StudySizes(
            train_tokens=train.tokens,
            train_id=train_id,
            test_id=scheme.highest(test, training=False),
            id_shift=max(train_id - scheme.highest(train, training=False), 0),
        )
        return replace(self.with_defaults(sizes), ids=ids, levels=scheme.levels(train), sized_for=dump_record(test))

    def with_defaults(self, sizes: StudySizes) -> Self:
        """Fill in the open options of the model, its attention and its training, for inputs of these sizes."""
        ids_rise = self.ids.cls.rising
        model = self.model.defaults(embedding_std=token_std(self.model, self.attention, ids_rise))
        train = self.train.defaults(learning_rate=learning_rate(model.width))
        is_text = self.task.kind == "text"
        sizes = replace(sizes, embedding_std=model.token_std, ids_rise=ids_rise, is_text=is_text)
        attention = filled(self.attention, sizes)
        return replace(self, model=model, train=train, sizes=sizes, attention=attention, test_attention=attention)

    def settle_tests(self, test: InputBounds, origin: Path) -> Self:
        """Apply `eval.encoding` and `eval.pattern`, for tests that may be longer than training was sized for."""
        test_id = max(self.ids.build().highest(test, training=False), self.sizes.test_id)
        sizes = replace(self.sizes, test_id=test_id)
        return replace(self, sizes=sizes, test_attention=attention_in_tests(self.attention, self.eval, sizes, origin))

    def open_task(self, origin: Path, corpora: Path) -> DataSource:
        task = self.task.build()
        task.reopen(self.data, origin, corpora)
        return task

    def evaluator(self, task: DataSource, **changes: Any) -> Evaluator:
        """Build the evaluator of the method's tests, with some `[eval]` keys changed."""
        with under("eval"):
            return evaluator_for(task)(task, self.eval.model_copy(update=changes))

    def build(self, vocabulary: int, attention: AttentionChoices | None = None) -> Decoder:
        """Build the model, as it is trained unless another `attention` is given."""
        arguments = self.model, vocabulary, attention or self.attention, self.levels
        return Decoder(*arguments) if self.body is None else CustomDecoder(*arguments, self.body)

    def build_for_tests(self, vocabulary: int) -> Decoder:
        return self.build(vocabulary, self.test_attention)

    def shapes_only(self) -> AbstractContextManager[Any]:
        """A block in which models are built without storage. A user's model may need its values even then."""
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
        group = group or DistributedGroup()
        return Trainer(decoder, task, self.ids.build(), self.train, self.optimizer, init_seed, data_seed, group)

    def model_choices(self) -> list[Choice[Any]]:
        """The choices that the trained model is built from."""
        bodies = [] if self.body is None else [self.body]
        return [*bodies, *self.attention.choices()]

    def training_plugins(self) -> dict[str, Plugin]:
        """The user's files that training uses, by the names that the study gave them."""
        return _plugins([self.task, *self.task.parts.values(), self.ids, self.optimizer, *self.model_choices()])

    def plugins(self) -> dict[str, Plugin]:
        """The user's files that training or the tests use."""
        return self.training_plugins() | _plugins(self.test_attention.choices())

    def _refuse_conflicts(self) -> None:
        entries = len(self.attention.per_layer)
        if entries > self.model.layers:
            raise InputError(f"has {entries} entries, and model.layers is {self.model.layers}", "per_layer")
        if self.body is None:
            return
        packs = self.task.plugin is None and self.task.dump().get("pack")
        needs_our_model = {"train.stack": self.train.stack > 1, "train.compile": self.train.compile, "task.pack": packs}
        conflicts = [key for key, asked in needs_our_model.items() if asked]
        if conflicts:
            reason = "cannot be used with a block or a model of your own, which may mix tokens in any way"
            raise InputError(reason, conflicts[0])


def named_files(value: Any) -> set[str]:
    """The file of every `file.py:Class` in nested tables and lists. Reading those as a method may run these files."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return {file for item in value for file in named_files(item)}
    file = user_file(value) if isinstance(value, str) else None
    return set() if file is None else {file}


def _plugins(choices: list[Choice[Any]]) -> dict[str, Plugin]:
    return {str(user_file(choice.kind)): choice.plugin for choice in choices if choice.plugin is not None}


def _dump_task(task: Choice[DataSource]) -> Table:
    """Dump a task, and each built-in part of a mixture with the options that it has inherited or left open."""
    table = task.dump()
    for name, part in task.parts.items():
        written = as_table(table["parts"][name])
        table["parts"][name] = written if part.plugin else {"weight": written.get("weight", 1.0)} | part.dump()
    return table


def _dump_tested(choice: Choice[Any]) -> Table:
    """Dump a choice of the tests. A user's class needs no record of its defaults, since its digest fixes them."""
    return {"kind": choice.kind} | choice.config.model_dump(mode="json", exclude_defaults=choice.plugin is not None)
