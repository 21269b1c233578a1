"""Finds the targets that need far context, as LongPPL does (Fang et al., arXiv 2410.23771)."""

from typing import NamedTuple

import numpy as np

from lengthgen.data.tokenizers import HFTokenizer
from lengthgen.errors import InputError
from lengthgen.pretrained.loading import load_pretrained
from lengthgen.pretrained.methods import EXTENSIONS
from lengthgen.pretrained.model_info import causal_model, claimed_length
from lengthgen.pretrained.predictor import HFPredictor
from lengthgen.pretrained.self_check import SelfCheck
from lengthgen.probe.chat import leading_tokens
from lengthgen.probe.passages import Passage
from lengthgen.probe.scorer import PassageScorer
from lengthgen.store.probe_records import KeyTokens

GAIN, MOST_LOSS = 2.0, 2.0
"""A key token's loss falls by more than `GAIN` nats with the long context, to below `MOST_LOSS`."""


class Judge(NamedTuple):
    """The unchanged model that decides which tokens are key, with its trained length."""

    check: SelfCheck
    tokenizer: HFTokenizer
    bos: list[int]
    trained: int

    @staticmethod
    def load(name: str, device: str, dtype: str, trust_code: bool) -> "Judge":
        model, tokenizer = load_pretrained(name, device, dtype, trust_code)
        if (trained := claimed_length(model.config)) is None:
            raise InputError(f"the config of {name} gives no trained length", "judge")
        bos = leading_tokens(tokenizer)
        return Judge(SelfCheck(causal_model(model)), HFTokenizer(tokenizer.backend_tokenizer), bos, trained)

    def key_tokens(self, scorer: PassageScorer, passage: Passage, short: int) -> KeyTokens:
        """Judge the targets of another scorer. Their short context has at least `short` tokens.

        Under another tokenizer, a target is key if it lies within the judge's key tokens.
        """
        own = passage
        if self.tokenizer.digest != scorer.tokenizer.digest:
            tokens, widths = self.tokenizer.encode(scorer.tokenizer.decode(passage.tokens.tolist()))
            own = Passage(tokens.astype(np.int64), widths)
        widths = passage.widths[-scorer.targets :]
        long = min(self.trained, len(own.tokens) + len(self.bos) - 1)
        targets = scorer.targets if own is passage else int((own.widths[::-1].cumsum() < widths.sum()).sum()) + 1
        judging = PassageScorer(self.tokenizer, self.bos, min(targets, long))
        predictor = HFPredictor(self.check, EXTENSIONS.choose("stock").build(self.trained, long))
        near, far = (
            np.array(judging.loss(predictor, own, n, False).targets) for n in (min(targets + short, long), long)
        )
        is_key = (near - far > GAIN) & (far < MOST_LOSS)
        if own is passage:
            return KeyTokens(is_key.tolist())
        of_bytes = np.pad(is_key.repeat(own.widths[-len(is_key) :]), (widths.sum(), 0))[-widths.sum() :]
        return KeyTokens([bool(part.size and part.all()) for part in np.split(of_bytes, widths.cumsum()[:-1])])
