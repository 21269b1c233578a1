"""`lg.extend` on models from the hub."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

import lengthgen as lg
from lengthgen.data.tokenizers import HFTokenizer
from lengthgen.errors import InputError
from lengthgen.pretrained.loading import load_pretrained
from lengthgen.probe.passages import select


@pytest.mark.hub
@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"])
@torch.no_grad()
def test_real_models(name):
    try:
        model, tokenizer = load_pretrained(name, "cpu", "fp32", False)
    except InputError as error:
        if "hub" not in str(error):
            raise
        pytest.skip(str(error))
    passage = select("sample", "text", HFTokenizer(tokenizer.backend_tokenizer), 193, 1).documents[0][0]
    x = torch.from_numpy(passage.tokens)[None]

    def losses(model):
        return cross_entropy(model(x[:, :-1], logits_to_keep=64).logits[0], x[0, -64:], reduction="none")

    stock, trained = losses(model), model.config.max_position_embeddings
    with lg.extend(model, "window", length=4 * trained):  # through our attention, with nothing hidden
        assert (losses(model) - stock).mean().abs() < 2e-3
    with lg.extend(model, "self-extend", length=4 * trained, window=48):
        assert 1e-2 < (losses(model) - stock).abs().mean() < 0.5
        prompt = {"inputs": x[:, :60], "max_new_tokens": 4, "do_sample": False}
        assert model.generate(**prompt).equal(model.generate(**prompt, use_cache=False))
    with lg.extend(model, "yarn", length=4 * trained):
        found = losses(model)
    entry = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": trained}
    rope = model.config.rope_parameters | entry
    built = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, rope_parameters=rope)
    assert (found - losses(built)).abs().mean() < 1e-4
    assert losses(model).equal(stock)
