"""The loss of a lesson and the coordinates of training, against their formulas."""

import numpy as np
import pytest
import scipy.linalg
import torch

from lengthgen.adaptation import teaching, whitening
from lengthgen.adaptation.base import LargerBase
from lengthgen.pretrained.methods import EXTENSIONS
from lengthgen.pretrained.predictor import HFPredictor
from lengthgen.pretrained.self_check import SelfCheck
from tests.adaptation.test_lessons import lessons
from tests.support.tiny_models import tiny


def plain_log_probabilities(model, tokens, layout):
    """By transformers' own attention, with the weights of the keys as its mask."""
    positions, counts, stretch = map(torch.from_numpy, layout)
    mask = counts.log().where(stretch[:, None] != stretch, 0).where(positions <= positions[:, None], -torch.inf)
    given = {"position_ids": positions[None], "attention_mask": mask[None, None].float()}
    return model(torch.from_numpy(tokens)[None], **given).logits[0].double().log_softmax(-1)


@pytest.mark.parametrize("family", ["llama", "cohere", "gpt_neox_japanese"])
@pytest.mark.parametrize("candidates", [258, 100])
@torch.no_grad()
def test_the_loss_is_the_divergence_from_the_source_plus_the_loss_on_the_answers(family, candidates, monkeypatch):
    monkeypatch.setattr(teaching, "_CANDIDATES", candidates)
    source = tiny(family, max_position_embeddings=1000)
    scaled = tiny(
        family,
        rope_parameters=source.config.rope_parameters
        | {"rope_theta": source.config.rope_parameters["rope_theta"] * 8 ** (16 / 14)},
    )
    check = SelfCheck(source)
    predictors = [HFPredictor(check, EXTENSIONS.choose("stock").build(1000, 1000))]
    predictors.append(HFPredictor(check, LargerBase(LargerBase.Config(), 1000, 8000)))
    lesson = next(each for each in lessons(400, 8000, count=20, trained=1000) if len(each.recalled))
    wanted = plain_log_probabilities(source, lesson.tokens, lesson.layout.squeezed(1000))[lesson.imitated - 1]
    found = plain_log_probabilities(scaled, lesson.tokens, lesson.layout)
    likeliest = [token for token in wanted.exp().sum(0).argsort(descending=True).tolist() if token not in lesson.tokens]
    dropped = likeliest[candidates - len(set(lesson.tokens)) :]
    for scores in (wanted, found):
        scores[:, dropped] = -1e9
        scores -= scores.logsumexp(-1, keepdim=True)
    divergence = (wanted.exp() * (wanted - found[lesson.imitated - 1])).sum(-1).mean()
    answers = -found[lesson.recalled - 1, lesson.tokens[lesson.recalled]].sum()
    loss = teaching.Teacher(*predictors).loss(lesson)
    assert float(loss) == pytest.approx(float(divergence + 0.005 * answers), rel=1e-3)


def test_the_curvature_does_not_depend_on_the_answers():
    predictor = HFPredictor(SelfCheck(tiny("llama")), EXTENSIONS.choose("stock").build(1000, 1000))
    teacher = teaching.Teacher(predictor, HFPredictor(predictor.check, predictor.method))
    lesson = next(each for each in lessons(400, 8000, count=20) if len(each.recalled))

    def with_zeros(slots):
        tokens = lesson.tokens.copy()
        tokens[slots] = 0
        return teacher.curvature_loss(lesson._replace(tokens=tokens), np.random.default_rng(0)).item()

    assert with_zeros(lesson.recalled) == with_zeros([]) != with_zeros(lesson.imitated)


def test_whitening_is_the_inverse_root_of_each_block_of_the_covariances(monkeypatch):
    monkeypatch.setattr(whitening, "_WIDEST_INPUT_BLOCK", 5)
    monkeypatch.setattr(whitening, "_DAMPING", 0)
    torch.manual_seed(0)
    layer = torch.nn.Linear(8, 6)
    x = torch.randn(2, 50, 8) * torch.arange(1, 9) + 3
    gradients = torch.randn(2, 50, 6) @ torch.randn(6, 6)
    covariances = whitening.Covariances({layer: 3}, passes=2)
    with covariances.gathering():
        for rows, gradient in zip(x, gradients, strict=True):
            layer(rows).backward(gradient)
        layer(100 * x)  # a pass that has no backward pass does not count

    def root(rows, size, count):
        blocks = [block.T @ block / count for block in rows.flatten(0, 1).double().split(size, 1)]
        return scipy.linalg.block_diag(*(scipy.linalg.fractional_matrix_power(block.numpy(), -0.5) for block in blocks))

    matrix = torch.randn(6, 8)
    wanted = root(gradients, 3, 2) @ matrix.numpy() @ root(x, 4, 100)
    found = covariances.moments[layer].whitened()
    np.testing.assert_allclose(whitening.Whitening(found.gradients, found.inputs)(matrix), wanted, rtol=1e-2, atol=1e-5)
    np.testing.assert_allclose(torch.block_diag(*found.outputs), root(layer(x).detach(), 3, 100), rtol=1e-2, atol=1e-4)
    np.testing.assert_allclose(found.mean_input[:, 0], root(x, 4, 100) @ x.mean((0, 1)).numpy(), rtol=1e-2, atol=1e-4)
