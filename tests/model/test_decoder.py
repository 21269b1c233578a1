"""The decoder, against its plain definition."""

import tomllib
from copy import deepcopy
from unittest.mock import Mock

import pytest
import torch
from torch.nn import functional

from lengthgen import InputError, recipes
from tests.support.trainers import VARIED_METHODS, trainer_for


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("method", VARIED_METHODS, ids=lambda method: str(method["encoding"]))
def test_shortcuts_leave_loss_and_gradients_unchanged(method, accumulate):
    trainer = trainer_for(**method, train={"batch_size": 7, "accumulate": accumulate})
    plain, batch = deepcopy(trainer.decoder), trainer.batch_at(0)
    assert batch.real is not None
    # Every token goes through every layer, with the padding treated as ordinary later tokens.
    wanted = functional.cross_entropy(plain(batch.tokens, batch.ids)[batch.scored], batch.following[batch.scored])
    wanted.backward()
    torch.testing.assert_close(trainer.backward(batch), wanted.detach())
    for (name, weight), reference in zip(trainer.decoder.named_parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, reference.grad, atol=2e-5, rtol=1e-4, msg=name)


WIDE_HEADS = {"layers": 1, "width": 64, "head_dim": 64, "qk_norm": False, "convolution": 0}
LAST_BLOCKS = [
    ({"encoding": "learned", "ids": "coupled"}, True),
    ({"encoding": "t5", "ids": "randomized", "model": {"head_dim": 56, "scale_scores": False}}, True),
    ({"encoding": "fire", "model": {"head_dim": 96, "layers": 2, "loops": 2}}, True),
    ({"encoding": "forgetting", "pattern": {"kind": "window", "size": 5, "sinks": 1}}, True),
    ({"encoding": "offset-table", "ids": "coupled", "pattern": "id-window"}, True),
    ({"encoding": "alibi", "pattern": {"kind": "blockwise", "block": 8}, "weighting": "stick-breaking"}, True),
    ({"encoding": "dape", "weighting": "entmax"}, True),
    ({"encoding": "none", "model": {"bias": True}}, False),
    ({"encoding": "none", "model": {"qk_norm": True}}, False),
    ({"encoding": "none", "model": {"head_dim": 8}}, False),
    ({"encoding": {"kind": "rope", "scaling": "dynamic"}}, False),
    ({"encoding": "cope"}, False),
    ({"encoding": "path"}, False),
]


@pytest.mark.parametrize(("method", "absorbs"), LAST_BLOCKS, ids=str)
def test_the_last_blocks_shortcuts_leave_loss_and_gradients_unchanged(method, absorbs, monkeypatch):
    table = method | {"model": WIDE_HEADS | method.get("model", {})}
    trainer = trainer_for(**table, task={"kind": "addition", "train_length": 20}, train={"batch_size": 64})
    plain = deepcopy(trainer.decoder.double())
    batch = trainer.batch_at(0)
    wanted = functional.cross_entropy(plain(batch.tokens, batch.ids)[batch.scored], batch.following[batch.scored])
    wanted.backward()

    attend = Mock(wraps=trainer.decoder.attend)
    monkeypatch.setattr(trainer.decoder, "attend", attend)
    assert float(trainer.backward(batch)) == pytest.approx(wanted.item(), rel=1e-6)
    for (name, weight), reference in zip(trainer.decoder.named_parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, reference.grad, atol=1e-6, rtol=1e-5, msg=name)
    q, k, v = attend.call_args.args[3:6]
    assert q.shape[2] == batch.scored.sum(1).max()
    assert (k is v) == absorbs


@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize("method", [*VARIED_METHODS, {"encoding": "none", "model": WIDE_HEADS}], ids=str)
def test_grouped_heads_are_heads_whose_keys_and_values_have_equal_weights(method, kv_heads):
    model = method.get("model", {}) | {"heads": 4, "kv_heads": None}
    grouped = trainer_for(**method | {"model": model | {"kv_heads": kv_heads}}, train={"batch_size": 64})
    plain = trainer_for(**method | {"model": model}).decoder
    weights = grouped.decoder.state_dict()
    shared = [name for name in weights if ".key." in name or ".value." in name]
    for name in shared:
        weights[name] = weights[name].unflatten(0, (kv_heads, -1)).repeat_interleave(4 // kv_heads, 0).flatten(0, 1)
    plain.load_state_dict(weights)
    batch = grouped.batch_at(0)
    wanted = functional.cross_entropy(plain(batch.tokens, batch.ids)[batch.scored], batch.following[batch.scored])
    wanted.backward()
    torch.testing.assert_close(grouped.backward(batch), wanted.detach())
    for (name, weight), reference in zip(grouped.decoder.named_parameters(), plain.parameters(), strict=True):
        summed = reference.grad
        if name in shared:
            summed = summed.unflatten(0, (kv_heads, 4 // kv_heads, -1)).sum(1).flatten(0, 1)
        torch.testing.assert_close(weight.grad, summed, atol=2e-5, rtol=1e-4, msg=name)


def test_heads_that_form_no_equal_groups_are_refused():
    with pytest.raises(InputError, match="4 heads cannot form 3 equal groups"):
        trainer_for(model={"heads": 4, "kv_heads": 3})


def test_the_coupling_papers_block_written_out():
    model = {"layers": 1, "norm_at": "both", "scale_scores": False, "embedding_std": 1.0}
    trainer = trainer_for(encoding="learned", ids="coupled", model=model, train={"batch_size": 1})
    batch, w = trainer.batch_at(0), trainer.decoder.state_dict()

    def norm(x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    def layer(name, x):
        return x @ w[f"blocks.0.{name}.weight"].T

    x = w["tokens.weight"][batch.tokens[0]] + w["positions.by_learned.0.table"][0, batch.ids[0, :, 0]]
    q, k, v = (layer(name, norm(x)).view(-1, 2, 8).transpose(0, 1) for name in ("query", "key", "value"))
    weights = (q @ k.mT + torch.full((len(x), len(x)), -torch.inf).triu(1)).softmax(-1)
    x = norm(x + layer("output", (weights @ v).transpose(0, 1).flatten(1)))
    x = norm(x + layer("down", functional.gelu(layer("up", norm(x))) * layer("gate", norm(x))))
    torch.testing.assert_close(trainer.decoder(batch.tokens, batch.ids)[0], norm(x) @ w["head.weight"].T)
    assert float(w["blocks.0.query.weight"].std()) == pytest.approx((16 * 8) ** -0.5, rel=0.15)


def test_a_tied_head_is_the_scaled_token_table():
    trainer = trainer_for(model={"tie_head": True, "embedding_std": 1.0})
    trainer.step(0)
    decoder, batch = deepcopy(trainer.decoder).double(), trainer.batch_at(1)
    features = decoder.features(decoder.embed(batch.tokens, batch.ids), batch.ids)
    wanted = features / 4 @ decoder.tokens.weight.T
    torch.testing.assert_close(decoder(batch.tokens, batch.ids).flatten(0, 1), wanted)
    assert not [name for name in decoder.state_dict() if name.startswith("head")]


def test_an_orthogonal_start_keeps_all_ids_and_tokens_apart_in_each_heads_keys():
    model = {"orthogonal": True, "width": 64, "head_dim": 64, "embedding_std": 0.5}
    trainer = trainer_for(encoding={"kind": "learned", "frozen": True}, ids="coupled", model=model)
    table = trainer.decoder.chains[0].parts()[0].table
    rows, before = torch.cat([trainer.decoder.tokens.weight, table[0]]), table.clone()
    for head in trainer.decoder.blocks[1].key.weight.chunk(2):
        products = (rows @ head.T) @ (rows @ head.T).T
        torch.testing.assert_close(products, products.diag().diag(), atol=1e-4, rtol=0)
        assert products.diag().tolist() == pytest.approx([64 * 0.5**2] * len(rows), rel=0.2)
    trainer.step(0)
    assert table.equal(before)


@pytest.mark.parametrize(
    ("change", "scaled"),
    [
        ({"model": {"query_gain": 0.25}}, "query.weight"),
        ({"encoding": {"kind": "fire", "init_gain": 0.25}}, "second.weight"),
    ],
)
def test_a_gain_at_the_start_scales_its_own_weights_alone(change, scaled):
    fire = {"encoding": {"kind": "fire", "init_gain": 1}}
    plain, changed = (trainer_for(**fire | each).decoder.state_dict() for each in ({}, change))
    torch.testing.assert_close(
        changed, {name: value * (0.25 if scaled in name else 1) for name, value in plain.items()}
    )
    assert sum(scaled in name for name in plain) == 2


def test_query_noise_shrinks_queries_in_training_alone(monkeypatch):
    trainer, seen = trainer_for(model={"query_noise": 0.6, "layers": 1}, task={"kind": "copy", "one_length": True}), []
    monkeypatch.setattr(trainer.decoder, "attend", lambda *inputs, **_: seen.append(inputs[3]) or inputs[3])
    batch = trainer.batch_at(0)
    for training in (True, False, False):
        trainer.decoder.train(training)(batch.tokens, batch.ids)
    shares = (seen[0] / seen[1]).detach()
    assert (float(shares.min()), float(shares.max())) == pytest.approx((0.4, 1), abs=0.02)
    assert seen[1].equal(seen[2])


def test_the_block_of_the_huang_recipe_is_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = tomllib.loads(recipes.read("huang"))["model"] | {"width": 16, "heads": 2, "feed_forward": 64}
    trainer = trainer_for(encoding="learned", model=model, train={"batch_size": 1})
    decoder, batch = trainer.decoder.double(), trainer.batch_at(0)
    for weight in decoder.parameters():
        weight.data.normal_(std=0.5)
    w = decoder.state_dict()
    table = w["positions.by_learned.0.table"][0]
    sizes = {"vocab_size": len(w["tokens.weight"]), "n_positions": len(table), "n_embd": 16, "n_layer": 1, "n_head": 2}
    gpt2 = GPT2LMHeadModel(GPT2Config(**sizes, activation_function="gelu")).double().eval()
    names = {
        "ln_1": ["before_attention"],
        "attn.c_attn": ["query", "key", "value"],
        "attn.c_proj": ["output"],
        "ln_2": ["before_feed"],
        "mlp.c_fc": ["up"],
        "mlp.c_proj": ["down"],
    }
    theirs = {"wte.weight": w["tokens.weight"], "wpe.weight": table}
    for kind in ("weight", "bias"):
        theirs[f"ln_f.{kind}"] = w[f"final_norm.{kind}"]
        for name, parts in names.items():
            theirs[f"h.0.{name}.{kind}"] = torch.cat([w[f"blocks.0.{part}.{kind}"] for part in parts]).t()
    gpt2.transformer.load_state_dict(theirs)
    torch.testing.assert_close(decoder(batch.tokens, batch.ids), gpt2(batch.tokens).logits)


def test_init_std_starts_the_matrices_as_gpt2_does():
    from transformers import GPT2Config, GPT2Model

    ours = trainer_for(model={"init_std": 0.05, "layers": 3, "width": 64, "feed_forward": 256}).decoder.blocks[0]
    theirs = GPT2Model(GPT2Config(vocab_size=4, n_embd=64, n_layer=3, n_head=2, initializer_range=0.05)).h[0]
    pairs = [(ours.key, theirs.attn.c_attn), (ours.output, theirs.attn.c_proj)]
    for a, b in [*pairs, (ours.up, theirs.mlp.c_fc), (ours.down, theirs.mlp.c_proj)]:
        torch.testing.assert_close(a.weight.std(), b.weight.std(), rtol=0.1, atol=0)


@pytest.mark.parametrize(
    ("model", "words"),
    [({"scale_head": False}, "only a tied head is scaled"), ({"init_std": 0.1, "init_gain": 2}, "only one of them")],
)
def test_a_key_that_would_do_nothing_is_refused(model, words):
    with pytest.raises(InputError, match=words):
        trainer_for(model=model)
