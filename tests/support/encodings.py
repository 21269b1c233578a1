"""Builds each case of `formulas` with weights that matter."""

import torch

import lengthgen as lg
from tests.support import formulas


def build_case(case):
    encoding = lg.encoding(formulas.CASES[case], heads=4, head_dim=8)
    with torch.no_grad():
        for name, weight in encoding.named_parameters():
            if name.endswith(("r1", "r2")):
                weight.clamp_(0.05, 1.2)
            elif not weight.any():  # a table of zeros would test nothing
                weight.normal_(std=0.1)
    return encoding
