"""Settles what a probe will measure: its lengths, methods and passages."""

import hashlib
import json
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from lengthgen.config.spec import Length, Lengths, Spec, as_list
from lengthgen.data.documents import locate
from lengthgen.data.tokenizers import HFTokenizer
from lengthgen.devices import require_memory
from lengthgen.errors import InputError, require_extra, suggest, under
from lengthgen.pretrained.extension import redundancy, try_out
from lengthgen.pretrained.loading import load_pretrained
from lengthgen.pretrained.methods import EXTENSIONS, ExtensionMethod
from lengthgen.pretrained.model_info import UnsupportedError, causal_model, claimed_length, table_rows
from lengthgen.pretrained.self_check import SelfCheck
from lengthgen.probe.chat import frame_of, leading_tokens
from lengthgen.probe.cost import hardware
from lengthgen.probe.key_tokens import Judge
from lengthgen.probe.passages import PassageSelection, select
from lengthgen.probe.questions import read_questions
from lengthgen.probe.scorer import PassageScorer
from lengthgen.store.probe_records import ExtensionRecord, ProbeIdentity, ProbeManifest
from lengthgen.version import __version__

BASELINES = ("stock", "truncate")
QUICK_METHODS = ("yarn", "sinks", "self-extend")
"""A scaling, a window and a remapping."""
_QUICK_PASSAGES = 2
_FEWEST_PASSAGES = 4
_MOST_TARGETS = 256
_WITHOUT_EFFECT = ("transformers_version", "architectures", "dtype", "use_cache", "id2label", "label2id")


class ProbeOptions(Spec):
    """The flags of `lengthgen probe`."""

    model: str
    text: str
    field: str
    lengths: Lengths | None
    methods: list[str] | None
    measure: Annotated[list[Literal["loss", "retrieval", "diagnostics"]], Field(min_length=1)]
    documents: Annotated[int, Field(ge=1, le=10_000)]
    targets: Length | None
    trials: Annotated[int, Field(ge=1, le=1000)]
    train_length: Annotated[Length, Field(ge=8)] | None
    dtype: Literal["auto", "fp32", "bf16", "fp16"]
    trust_code: bool
    questions: Path | None = None
    judge: str | None = None
    template: bool = True
    quick: bool = False
    settings: dict[str, Any]
    """By method, the options that replace its defaults."""


class ProbePlan:
    """Loads and checks the model, and settles the lengths, the methods and the passages of a probe."""

    def __init__(self, options: ProbeOptions, device: str) -> None:
        fewer = {"documents": min(options.documents, _QUICK_PASSAGES)}
        self.options = options = options.model_copy(update=fewer) if options.quick else options
        self.notes: list[str] = []
        if options.quick and options.measure == ["diagnostics"]:
            raise InputError("--quick leaves out the diagnostics, so nothing would be measured")
        for name in [*(options.methods or []), *options.settings]:
            with under(name if name in EXTENSIONS.kinds else "methods"):
                self._choose(name)
        require_extra("transformers", "hf", "a pretrained model")
        locate(options.text, Path())  # before a download
        self.documents = [] if options.questions is None else read_questions(options.questions, self.notes)
        self.dtype = options.dtype.replace("auto", "bf16" if device.startswith("cuda") else "fp32")
        self.model, tokenizer = load_pretrained(options.model, device, self.dtype, options.trust_code)
        self.check = SelfCheck(causal_model(self.model))
        self.claimed = claimed_length(self.model.config)
        if (trained := options.train_length or self.claimed) is None:
            raise InputError(f"the config of {options.model} gives no trained length. Pass --train-length.")
        self.trained = trained
        try:
            _ = self.check.stock
        except UnsupportedError as error:
            raise InputError(f"{options.model} cannot be probed: {error}") from error
        self._read_tokenizer(tokenizer)
        self.judge, self.judge_identity = self._find_judge(device)

        self.lengths, selection = self._find_text()
        self.reference = min(self.trained, self.lengths[-1])
        """The length that short inputs and truncation are measured at."""
        self.scorer.targets = options.targets or min(_MOST_TARGETS, max(self.reference // 8, 1), self.lengths[0])
        if self.scorer.targets > min(self.lengths[0], self.trained):
            raise InputError(f"{self.scorer.targets:,} targets do not fit in {min(self.lengths[0], trained):,} tokens")
        self.methods = self._find_methods()
        self.candidates = [name for name in self.methods if name not in BASELINES]
        choosing = len(self.candidates) > 1 and (options.methods is None or "loss" in options.measure)
        self.passages, self.screened = selection.split(options.documents, choosing and not options.quick)
        if (
            max(part.tokens.max() for part in self.passages + self.screened)
            >= self.model.config.get_text_config().vocab_size
        ):
            raise InputError(f"the tokenizer of {options.model} gives tokens that the model does not have")
        self._describe_text(selection)
        self.identity = ProbeIdentity(_fingerprint(self.model), self.dtype, selection.corpus, self._model_settings())
        self.device = device
        self._check_memory()

    def _read_tokenizer(self, tokenizer: Any) -> None:
        self.frame, bos = frame_of(tokenizer, self.options.template), leading_tokens(tokenizer)
        ends = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        self.ends = [end for end in (*as_list(ends), tokenizer.eos_token_id) if end is not None]
        """The tokens that end an answer."""
        # Last, since it sets the tokenizer to read special tokens as plain text.
        plain = HFTokenizer(tokenizer.backend_tokenizer)
        self.scorer = PassageScorer(plain, bos, 0, self.frame if self.frame.is_chat else None)

    def _model_settings(self) -> dict[str, Any]:
        """What can change a result while the weights stay the same."""
        table = json.loads(self.model.config.get_text_config().to_json_string(use_diff=False))
        kept = {key: value for key, value in table.items() if key not in _WITHOUT_EFFECT and not key.startswith("_")}
        return kept | {"eos_token_id": self.ends}

    def _find_judge(self, device: str) -> tuple[Judge, str]:
        """The model that picks the key tokens, with a digest of its weights if it is another."""
        if self.options.judge is None:
            return Judge(self.check, self.scorer.tokenizer, self.scorer.bos, self.trained), ""
        judge = Judge.load(self.options.judge, device, self.dtype, self.options.trust_code)
        return judge, _fingerprint(judge.check.model)

    def _choose(self, name: str) -> Any:
        if name not in EXTENSIONS.kinds:
            raise InputError(f'unknown method "{name}". {suggest(name, EXTENSIONS.kinds)}')
        if not isinstance(given := self.options.settings.get(name, {}), dict) or "kind" in given:
            raise InputError("name one of its options, as in self-extend.window=256")
        return EXTENSIONS.choose({"kind": name} | given)

    def _find_text(self) -> tuple[list[int], PassageSelection]:
        options = self.options

        def passages(length: int) -> PassageSelection:
            span = self.scorer.span(length)
            return select(options.text, options.field, self.scorer.tokenizer, span, options.documents)

        if options.lengths is not None:
            if not (selection := passages(longest := max(options.lengths))):
                raise InputError(f"no document in {options.text} is as long as the test length of {longest:,} tokens")
            return sorted(set(options.lengths)), selection
        doublings = 3 if options.quick else 4
        longest = wanted = (self.trained << doublings) // 4
        while len(selection := passages(longest)) < min(_FEWEST_PASSAGES, options.documents):
            if (longest := longest // 2) < 32:
                raise InputError(f"the documents in {options.text} are too short to probe with")
        if longest < wanted:
            self.notes.append(f"the documents are too short for lengths above {longest:,}; --text takes longer ones")
        return sorted({max(longest >> step, 2) for step in range(doublings + 1)}), selection

    def _find_methods(self) -> dict[str, ExtensionMethod]:
        """Build the methods to measure, in a fixed order.

        One that does not apply is an error if it was asked for, and a note otherwise.
        """
        asked, longest = self.options.methods, self.lengths[-1]
        usual = QUICK_METHODS if self.options.quick else EXTENSIONS.kinds
        wanted = asked or (usual if longest > self.trained else ())
        methods, left_out = {}, dict[str, list[str]]()
        for name in (name for name in EXTENSIONS.kinds if name in wanted or name in BASELINES):
            with under(name):
                choice = self._choose(name)
                if name == "truncate" and "first" not in choice.config.model_fields_set:
                    choice = replace(choice, config=choice.config.model_copy(update={"first": len(self.scorer.bos)}))
                method = choice.build(self.trained, longest)
            try:
                if name not in BASELINES:
                    try_out(method, self.check)
            except UnsupportedError as error:
                if asked:
                    raise InputError(f'"{name}" cannot be applied to {self.options.model}: {error}') from error
                left_out.setdefault(str(error), []).append(name)
                continue
            if reason := redundancy(method, self.model):
                left_out.setdefault(reason, []).append(name)
            if asked or not reason:
                methods[name] = method
        verb = "no effect from" if asked else "left out"
        self.notes += [f"{verb} {', '.join(names)}: {reason}" for reason, names in left_out.items()]
        if idle := [name for name in self.options.settings if name not in methods]:
            self.notes.append(f"the options of {', '.join(idle)} have no effect, since it is not measured")
        size, first = methods["truncate"].kept() or (0, 0)
        if size - first < self.scorer.targets - 1:
            raise InputError(f"keeps fewer tokens than the {self.scorer.targets:,} targets", "truncate.size")
        return methods

    def _describe_text(self, selection: PassageSelection) -> None:
        self.notes += selection.notices
        if len(self.passages) < self.options.documents:
            self.notes.append(f"there is text to report on {len(self.passages)} of {self.options.documents} passages")
        if len(selection.documents) < len(self.passages) + len(self.screened):
            self.notes.append("some passages come from the same document, so the intervals may be too narrow")

    def _check_memory(self) -> None:
        config, longest = self.model.config.get_text_config(), self.lengths[-1]
        size = 8 * longest * config.hidden_size * self.model.get_input_embeddings().weight.element_size()
        if not table_rows(self.model):  # a model with a table never reads past it
            require_memory(size, f"{longest:,} tokens", self.device)

    def shown(self) -> list[str]:
        """The methods that may appear in the results. Truncation is always measured, as the baseline."""
        asked = self.options.methods or (self.methods if self.lengths[-1] > self.trained else ())
        return [name for name in self.methods if name in asked or name == "stock"]

    def manifest(self) -> ProbeManifest:
        """The record of a probe that has no results yet."""
        return ProbeManifest(
            model=self.options.model,
            architecture=type(self.model).__name__,
            identity=self.identity,
            text=self.options.text,
            claimed=self.claimed,
            trained=self.trained,
            lengths=self.lengths,
            reference=self.reference,
            targets=self.scorer.targets,
            methods={name: self._record(name) for name in self.methods},
            notes=self.notes,
            versions={"lengthgen": __version__} | {name: version(name) for name in ("torch", "transformers")},
            device=hardware(torch.device(self.device)),
            chat=self.frame.is_chat,
            judge=self.options.judge,
        )

    def _record(self, name: str) -> ExtensionRecord:
        method = self.methods[name]
        entry = None if method.scaling() is None else self.check.rotary.entry(method)
        # transformers' dynamic scaling starts at the length in the config, whatever it is told.
        usable = self.trained == self.claimed or method.for_input(1) is method
        return ExtensionRecord(
            settings=method.config.model_dump(),
            sees_all=method.sees_all,
            follows_length=method.for_input(1) is not method,
            rope_parameters=entry if usable else None,
        )


def _fingerprint(model: Any) -> str:
    """A digest of the RoPE settings and a sample of every weight, by which a model is known wherever it lies."""
    content = hashlib.sha256(str(getattr(model.config, "rope_parameters", "")).encode())
    for weight in model.parameters():
        content.update(weight.flatten()[:: max(weight.numel() // 256, 1)].float().cpu().numpy().tobytes())
    return content.hexdigest()[:16]
