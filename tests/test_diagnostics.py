"""Receptive field and resolution, on cases with known answers."""

import math

import formulas
import numpy as np
import pytest
import torch
from conftest import command, write_study
from test_model import trainer_for

import lengthgen as lg
from lengthgen.attention import plan_and_attend
from lengthgen.diagnostics.diagnosis import diagnose
from lengthgen.diagnostics.receptive_field import tokens_holding
from lengthgen.diagnostics.resolution import AttentionStatistics, resolution
from lengthgen.evaluation import DecoderPredictor
from lengthgen.tasks import Size
from lengthgen.verify.contract import CHECKED_PATTERNS, SMALL, WHOLE


def test_known_resolutions():
    assert resolution(np.zeros(50)) == pytest.approx(1 / 50**2)
    assert resolution(np.log([4, 2, 1])) == pytest.approx(11 / 49)
    assert resolution(-np.arange(200) / 2) == pytest.approx(0.0963680, abs=1e-7)
    assert resolution(np.array([0, 0, np.nan])) == pytest.approx(1 / 4)


def test_the_field_is_the_fewest_tokens_that_hold_over_the_share():
    assert [tokens_holding(np.array([0.5, 0.75, 0.995, 1.0]), share) for share in (0.5, 0.9, 0.99)] == [2, 3, 3]


def specimen(count=3, **method):
    trainer = trainer_for(**method)
    sequences = trainer.task.test_batch(np.random.default_rng(0), count, Size(8), False)
    return DecoderPredictor(trainer.decoder.eval(), trainer.scheme), sequences


@pytest.mark.parametrize(
    ("layers", "pattern", "field"),
    [
        (2, {"kind": "window", "size": 4}, 7),
        (3, {"kind": "window", "size": 5}, 13),
        (2, {"kind": "blockwise", "block": 5}, 13),
    ],
)
def test_the_gradient_is_exactly_zero_beyond_the_theoretical_field(layers, pattern, field):
    model, sequences = specimen(encoding="rope", pattern=pattern, model={"layers": layers})
    norms = model.input_gradient_norms(sequences, np.random.default_rng(0))
    assert (norms[:, :-field] == 0).all()
    assert (norms[:, -field:] > 0).all()
    found = diagnose(model, sequences)
    assert found.theoretical_field == field >= found.receptive_field
    assert f"only the last {field} tokens" in found.reading(10)


def test_gradient_shares_follow_the_definition():
    model, sequences = specimen(encoding="alibi")
    decoder, shares = model.decoder, []
    for row in range(3):
        batch = model.batch(sequences[row : row + 1], None)
        x = decoder.embed(batch.tokens, batch.ids).detach().requires_grad_()
        torch.nn.functional.cross_entropy(
            decoder.head(decoder.features(x, batch.ids))[-1], batch.following[0, -1]
        ).backward()
        shares.append(x.grad[0].norm(dim=-1) / x.grad[0].norm(dim=-1).sum())
    wanted, found = torch.stack(shares).mean(0), diagnose(model, sequences)
    np.testing.assert_allclose(found.cumulative_gradient, wanted.flip(0).cumsum(0), atol=1e-5)
    assert found.first_token_share == pytest.approx(float(wanted[0]), abs=1e-5)


@pytest.mark.parametrize("skip_first", [False, True])
@pytest.mark.parametrize("tiling", [WHOLE, SMALL], ids=["whole", "small"])
@pytest.mark.parametrize("rule", ["causal", "window", "blockwise", "id-window"])
def test_tiled_statistics_equal_dense_ones(rule, tiling, skip_first):
    n = 21
    q, k, v = torch.randn(3, 1, 2, n, 4)
    statistics, encoding = (
        AttentionStatistics(n, skip_first, keep_map=True),
        lg.encoding("alibi", heads=2, head_dim=4, equal=1),
    )
    plan_and_attend(q, k, v, encoding, lg.pattern(CHECKED_PATTERNS[rule]), tiling=tiling, observer=statistics)
    seen = formulas.mask(CHECKED_PATTERNS[rule], torch.arange(n))
    scores = q[0] @ k[0].mT / 2 - (torch.arange(n)[:, None] - torch.arange(n)) / 2
    weights = scores.masked_fill(~seen, -math.inf).softmax(-1)
    seen[:, 0] &= not skip_first
    means = [scores.masked_fill(~seen, math.nan).diagonal(-t, 1, 2).nanmean(-1) for t in range(n)]
    np.testing.assert_allclose(statistics.mean_scores(), torch.stack(means, 1), atol=1e-5)
    np.testing.assert_allclose(statistics.mean_entropy(), -weights.xlogy(weights).sum(-1), atol=1e-5)
    np.testing.assert_allclose(statistics.weights(), weights, atol=1e-6)


def test_curves_before_training():
    alibi = lg.score_curve(lg.encoding("alibi", heads=8, head_dim=4), 500)
    assert alibi.resolution[0] == pytest.approx(0.0963680, abs=1e-6)
    rope = lg.score_curve(lg.encoding("rope", heads=1, head_dim=4), 9).scores[0]
    assert rope == pytest.approx([math.cos(t) + math.cos(t / 100) - 2 for t in range(9)], abs=1e-5)
    assert lg.score_curve(lg.encoding("smoothed-sandwich", heads=8, head_dim=4)).log_fit[-1, 0] == pytest.approx(-0.825)
    assert lg.score_curve(lg.encoding("sandwich", heads=8, head_dim=4), 8192).log_fit[-1, 0] == pytest.approx(
        -0.825, abs=0.06
    )


def test_the_curves_command(tmp_path):
    code, out, _ = command("curves", "sandwich", '{kind="alibi",equal=1}', "--out", tmp_path)
    assert code == 0
    assert "0.0964" in out
    assert (tmp_path / "score_curves.pdf").exists()


def test_diagnostics_in_a_study_and_on_a_run(tmp_path):
    text = 'lengths = [2, 3, 6]\n[task]\nkind = "copy"\ntrain_length = 3\n'
    text += '[methods.a]\nencoding = "rope"\npattern = { kind = "window", size = 4 }'
    results = lg.run(
        write_study(tmp_path, text), ["seeds=1", "eval.diagnostics=true", "model.layers=2"], out=tmp_path / "out"
    )
    fields = {row["length"]: row["value"] for row in results.rows if row["metric"] == "receptive_field"}
    assert list(fields) == [3, 6]
    page = results.report.read_text()
    assert f"99% of the gradient lies within {fields[6]} of 13 tokens, inside the training length of 8" in page
    assert "only the last 7 tokens can reach an output" in page

    run = tmp_path / "out/runs/a-seed0"
    assert lg.load(run).diagnose(6).receptive_field == fields[6]
    code, out, _ = command("diagnose", run, "--lengths", "9", "--skip-first")
    assert code == 0
    assert "of 19 tokens" in out
    assert {"attention_a.svg", "receptive_field.svg", "mean_score.svg", "entropy.svg"} <= {
        f.name for f in (run / "figures").iterdir()
    }
    assert ",9,,resolution," in (tmp_path / "out/results.csv").read_text()
