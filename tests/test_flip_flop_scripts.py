"""The script that trains RoPE on more flip-flop has the task's examples and the model's gradients."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import lengthgen as lg
from scripts import flip_flop_more as more


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    study = {
        "seeds": 1,
        "task": {"kind": "flip-flop", "train_length": 8},
        "model": {"layers": 1, "heads": 2, "width": 16, "activation": "swiglu", "query_gain": 3},
        "train": {"steps": 1, "batch_size": 2},
        "eval": {"lengths": [8], "examples": 2},
        "methods": {"rope": {"encoding": "rope"}},
    }
    results = lg.run(study, out=tmp_path_factory.mktemp("flip-flop"))
    return lg.load(results.folder / results.rows[0]["run"])


@pytest.mark.parametrize("ignore", more.IGNORE_BY_METRIC.values())
def test_its_sequences_are_those_of_the_task(model, ignore):
    rows = more.sequences(torch.Generator().manual_seed(0), 40, ignore)
    for row in rows:
        text = "".join("$01wri"[token] for token in row[1:]).replace("r0", "r").replace("r1", "r")
        assert torch.equal(model.encode(text)[0][0], row)
    shares = [(rows[:, 3:-2:2] == kind).float().mean() for kind in (more.WRITE, more.READ, more.IGNORE)]
    assert shares == pytest.approx([(1 - ignore) / 2, (1 - ignore) / 2, ignore], abs=0.015)


def test_its_table_gives_the_logits_and_the_gradients_of_attention(model):
    tokens = more.sequences(torch.Generator().manual_seed(0), 3, 0.8)
    quick, whole = (
        [logits, *torch.autograd.grad(cross_entropy(logits, more.answers(tokens)), list(model.parameters()))]
        for logits in (more.logits_at_reads(model, tokens), model(tokens)[tokens == more.READ])
    )
    torch.testing.assert_close(quick, whole, atol=1e-4, rtol=1e-3)
