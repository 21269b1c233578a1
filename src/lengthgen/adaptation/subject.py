"""Loads the model that is to be adapted, refuses one that cannot be, and settles all that follows from it."""

import hashlib
from typing import Any

from lengthgen.adaptation.base import LargerBase
from lengthgen.adaptation.options import AdaptOptions
from lengthgen.adaptation.student import usual_rank
from lengthgen.adaptation.texts import split_texts
from lengthgen.errors import InputError
from lengthgen.pretrained.extension import config_changes
from lengthgen.pretrained.methods import EXTENSIONS
from lengthgen.pretrained.model_info import UnsupportedError, causal_model, own_window
from lengthgen.pretrained.self_check import SelfCheck
from lengthgen.probe.forecaster import require_room
from lengthgen.probe.loading import (
    bos_tokens,
    end_tokens,
    fingerprint_of,
    prompt_writer,
    require_known_tokens,
    trained_length,
)
from lengthgen.probe.precision import load_faithful
from lengthgen.probe.stand_ins import MOST_TOKENS
from lengthgen.store.probe_folder import EDITION

_RECIPE = 5
"""Rises with each change to the lessons, the loss or the optimizer, so that two recipes never train one model."""


class Subject:
    """The source model, with the change to its config, its prompts and its text."""

    def __init__(self, name: str, options: AdaptOptions, device: str, trust_code: bool) -> None:
        self.name = name
        self.options = options
        self.device = device
        self.trust_code = trust_code
        self.length = options.length
        model, tokenizer, self.dtype = load_faithful(name, device, trust_code)
        if self.dtype == "fp16":  # its gradients would underflow
            model.float()
            self.dtype = "fp32"
        self.model = causal_model(model)
        self.check = SelfCheck(self.model)
        self.trained = trained_length(name, model, options.train_length)
        self.short = min(self.trained, MOST_TOKENS)
        if self.length <= self.short:
            raise InputError(f"must be above {self.short:,}, the length that the test calls short", "length")
        self.stock = EXTENSIONS.choose("stock").build(self.trained, self.trained)
        self.method = LargerBase(LargerBase.Config(), self.trained, self.length)
        try:
            self.changes = self._changes()
            usual = usual_rank(self.model)
        except UnsupportedError as error:
            raise InputError(f"{name} cannot be adapted: {error}") from error
        self.rank = usual if options.lora is None else options.lora

        self.ends = end_tokens(model, tokenizer)
        bos = bos_tokens(tokenizer, EDITION)
        self.writer = prompt_writer(tokenizer, options.template)
        self.plain_writer = self.writer.without_template(bos)
        require_room(self.trained, self.writer)
        tested = options.contexts * self.length
        self.texts = split_texts(options.text, options.field, self.writer.tokenizer, self.short, tested)
        require_known_tokens(name, model, [self.texts.training, self.texts.test])

    def _changes(self) -> dict[str, Any]:
        changes = config_changes(self.method, self.check)
        window = own_window(self.model.config)
        if window is not None and window < self.length:
            raise UnsupportedError(f"every layer sees only the last {window:,} tokens, and nothing older")
        return changes

    def identity(self, batch: int) -> dict[str, Any]:
        """All on which the result depends, wherever the model and the text lie."""
        settled = {"train_length": self.trained, "batch": batch, "lora": self.rank}
        text = hashlib.sha256(self.texts.training.tobytes() + self.texts.test.tobytes()).hexdigest()[:16]
        inputs = {"model": fingerprint_of(self.model), "text": text, "recipe": _RECIPE}
        return self.options.model_dump(exclude={"field"}) | settled | inputs
