"""The small changes to queries and keys."""

import pytest
import torch

from lengthgen.adaptation.steering import Steering, queries_and_keys
from lengthgen.adaptation.student import Student
from lengthgen.adaptation.whitening import Covariances
from tests.support.tiny_models import tiny


def marks_of(model, rank=0):
    student = Student(model.requires_grad_(False), rank)
    marks = queries_and_keys(student.check.model, student.layers, torch.tensor([[5]]))
    return dict(zip(student.layers, marks, strict=True))


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma2", "gpt_neox", "phi3"])
def test_queries_and_keys_are_found_however_they_are_packed(family, rank):
    model = tiny(family)
    for name, marked in marks_of(model, rank).items():
        head = torch.arange(len(marked))
        packed = {
            "query_key_value": head % 3 < 2,
            "qkv_proj": head < len(marked) - getattr(model.config, "num_key_value_heads", 0),
        }
        wanted = packed.get(name.split(".")[-1], torch.tensor(name.endswith(("q_proj", "k_proj"))))
        assert marked.equal(wanted.expand_as(marked)), name


def test_a_model_with_learned_sinks_has_all_its_heads_steered():
    assert all(marked.all() for marked in marks_of(tiny("gpt_oss")).values())


@pytest.mark.parametrize("bias", [False, True])
def test_the_merged_weights_give_what_the_hook_gives(bias):
    torch.manual_seed(0)
    layer = torch.nn.Linear(16, 12, bias)
    x = torch.randn(200, 16) + 3
    covariances = Covariances({layer: 4}, passes=1)
    with covariances.gathering():
        layer(x).backward(torch.randn(200, 12))
    marked = torch.tensor([True, False, True])
    moments = covariances.moments[layer]
    steering = Steering(moments, moments.whitened(), marked)
    with torch.no_grad():
        before = layer(x)
        layer.register_forward_hook(steering)
        assert layer(x).equal(before)
        steering.changes["shift"].normal_()
        shifted = layer(x) - before
        assert (shifted.std(0) <= 0.15 * shifted.mean(0).abs()).all()
        for change in steering.changes.values():
            change.normal_()
        assert (layer(x) != before).any(0).equal(marked.repeat_interleave(4))
        torch.testing.assert_close(torch.nn.functional.linear(x, *steering.merged(layer.weight, layer.bias)), layer(x))


@pytest.mark.parametrize("kind", ["gain", "sharpness"])
def test_a_gain_of_1_moves_the_loss_by_1_whatever_the_size_of_the_head(kind):
    torch.manual_seed(0)
    layer = torch.nn.Linear(16, 8, bias=False)
    layer.weight.data[4:] *= 3
    x = torch.randn(4000, 16)
    gradient = torch.randn(4000, 8) * 5 / 4000**0.5
    covariances = Covariances({layer: 4}, passes=1)
    with covariances.gathering():
        layer(x).backward(gradient)
    moments = covariances.moments[layer]
    for head in range(2):
        steering = Steering(moments, moments.whitened(), torch.tensor([True, True]))
        with torch.no_grad():
            before = layer(x)
            steering.changes[kind][head, 0] = 1
            moved = steering(layer, (x,), before) - before
        scaled = (moved != 0).any(0)
        assert scaled.nonzero()[:, 0].tolist() == list(range(4 * head, 4 * head + (1 if kind == "gain" else 4)))
        torch.testing.assert_close(moved[:, scaled], before[:, scaled] * (moved / before)[:, scaled].median())
        assert 0.5 < (moved * gradient).sum(1).square().sum() < 1.1  # damping makes it a little less
