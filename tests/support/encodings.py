"""Builds each case of `formulas` with weights that matter."""

import torch

import lengthgen as lg
from lengthgen.attention import EncodingChain
from lengthgen.weightings import WEIGHTINGS
from tests.support import formulas


def build_case(case):
    """A weighting, which is last in its case, joins the encodings as it does in a model."""
    options = formulas.CASES[case]
    if isinstance(options, list) and options[-1]["kind"] in WEIGHTINGS.kinds:
        encoding = lg.encoding(options[:-1], heads=4, head_dim=8)
        encoding = EncodingChain([encoding, lg.weighting(options[-1])], encoding.shape)
    else:
        encoding = lg.encoding(options, heads=4, head_dim=8)
    with torch.no_grad():
        for name, weight in encoding.named_parameters():
            if name.endswith(("r1", "r2")):
                weight.clamp_(0.05, 1.2)
            elif name.endswith("phase"):
                weight.uniform_(-6, -0.1)
            elif not weight.any():  # a table of zeros would test nothing
                weight.normal_(std=0.1)
    encoding.embed(torch.zeros(1, 1, encoding.shape.width), torch.zeros(1, 1, dtype=torch.long))  # as a model would
    return encoding
