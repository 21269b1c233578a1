"""The gradient behind a pretrained model's receptive field."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lengthgen.attention import backends
from lengthgen.pretrained.methods import EXTENSIONS
from lengthgen.pretrained.predictor import HFPredictor
from lengthgen.pretrained.self_check import SelfCheck
from lengthgen.tasks import Sequences
from tests.support.families import FORMULAS, LENGTH, NAMES, SCALINGS, oracle
from tests.support.tiny_models import TRAINED, tiny, tokens

ROW = tokens(LENGTH + 1)


def gradient_norms(model, method, length=LENGTH):
    predictor = HFPredictor(SelfCheck(model), EXTENSIONS.choose(method).build(TRAINED, LENGTH))
    row = ROW[:, : length + 1].numpy()
    return predictor.input_gradient_norms(Sequences(row, *np.ones((2, *row.shape), bool)), None)[0]


@pytest.mark.parametrize(
    ("family", "method"),
    [("llama", method) for method in (*FORMULAS, *SCALINGS)]
    + [(family, "self-extend") for family in ("gemma3_text", "lfm2", "mixtral", "gpt_oss")]
    + [(family, "stock") for family in NAMES],
)
def test_the_gradient_equals_that_of_the_oracle(family, method, monkeypatch):
    monkeypatch.setattr(backends, "CPU_TILING", replace(backends.CPU_TILING, values=2000, kept=0))  # as on a long input
    model, length, embedded = tiny(family), TRAINED if method == "stock" else LENGTH, []
    found = gradient_norms(model, method, length)
    model.get_input_embeddings().register_forward_hook(lambda _, __, out: embedded.append(out))
    with torch.enable_grad():
        x = ROW[:, :length]
        logits = model(x).logits if method == "stock" else oracle(model, method, x)
        (gradient,) = torch.autograd.grad(-logits[0, -1].log_softmax(-1)[ROW[0, length]], embedded[0])
    wanted = gradient[0].double().norm(dim=-1)
    torch.testing.assert_close(found / found.sum(), wanted / wanted.sum(), atol=1e-6, rtol=1e-3)


def test_a_layer_keeps_little_more_than_its_input():
    def kept(layers):
        model, sizes = tiny("llama", num_hidden_layers=layers).requires_grad_(False), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            gradient_norms(model, "stock")
        assert not any("forward" in vars(module) for module in model.modules())
        return sum(sizes) / (LENGTH * model.config.hidden_size)

    assert 1 <= kept(3) - kept(2) < 1.1
