"""Loads the model that is to be adapted, refuses one that cannot be, and settles all that follows from it."""

import hashlib
from typing import Any

from lengthgen.adaptation.base import larger_base
from lengthgen.adaptation.options import AdaptOptions
from lengthgen.adaptation.student import usual_rank
from lengthgen.adaptation.texts import split_texts
from lengthgen.errors import InputError
from lengthgen.pretrained.extension import config_changes
from lengthgen.pretrained.loading import load_pretrained
from lengthgen.pretrained.methods import EXTENSIONS
from lengthgen.pretrained.model_info import UnsupportedError, causal_model
from lengthgen.pretrained.self_check import SelfCheck
from lengthgen.probe.adaptable import length_refusal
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

_RECIPE = 6
"""Rises with each change to the lessons, the loss or the optimizer, so that two recipes never train one model."""


class Subject:
    """The source model, with the change to its config, its prompts and its text."""

    def __init__(self, name: str, options: AdaptOptions, device: str, trust_code: bool) -> None:
        self.name = name
        self.options = options
        self.device = device
        self.trust_code = trust_code
        self.length = options.length
        # As it was saved, since the precision of training differs between devices.
        self._fingerprint = fingerprint_of(causal_model(load_pretrained(name, "cpu", "auto", trust_code)[0]))
        model, tokenizer, self.dtype = load_faithful(name, device, trust_code)
        if self.dtype == "fp16":  # its gradients would underflow
            model.float()
            self.dtype = "fp32"
        self.model = causal_model(model)
        self.check = SelfCheck(self.model)
        self.trained = trained_length(name, model, options.train_length)
        self.short = min(self.trained, MOST_TOKENS)
        config = self.model.config.get_text_config()
        refusal = length_refusal(config, self.trained, self.length)
        if refusal:
            raise InputError(f"{name} cannot be adapted to {self.length:,} tokens: {refusal}")
        self.stock = EXTENSIONS.choose("stock").build(self.trained, self.trained)
        self.method = larger_base(config, self.trained, self.length)
        try:
            self.changes = config_changes(self.method, self.check)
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

    def identity(self, batch: int) -> dict[str, Any]:
        """All on which the result depends, wherever the model and the text lie."""
        settled = {"train_length": self.trained, "batch": batch, "lora": self.rank}
        text = hashlib.sha256(self.texts.training.tobytes() + self.texts.test.tobytes()).hexdigest()[:16]
        inputs = {"model": self._fingerprint, "text": text, "recipe": _RECIPE}
        return self.options.model_dump(exclude={"field"}) | settled | inputs
