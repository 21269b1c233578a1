"""Under a window, the cache stays as small as that, and decoding gives what whole passes give."""

import pytest
import torch
from transformers import DynamicCache

import lengthgen as lg
from tests.support.tiny_models import tiny, tokens

SIZE = 8
WINDOWS = {
    "window": {"size": SIZE},
    "blockwise": {"block": SIZE // 2},
    "sinks": {"size": SIZE - 2, "sinks": 2},
    "lm-infinite": {"size": SIZE - 2, "sinks": 2},
}


def held(cache):
    return max(layer.keys.untyped_storage().nbytes() // layer.keys[:, :, 0].nbytes for layer in cache.layers)


@pytest.mark.parametrize("method", WINDOWS)
def test_twenty_windows_take_the_memory_of_one(method):
    model, sizes, cache = tiny("llama"), [], DynamicCache()
    with lg.extend(model, method, length=200, **WINDOWS[method]):
        with model.register_forward_hook(lambda *_: sizes.append(held(cache))):
            output = model.generate(tokens(5), max_new_tokens=20 * SIZE, cache=cache)
        assert output[:, 5:].equal(model(output, use_cache=False).logits[:, 4:-1].argmax(-1))
    assert (len(sizes), max(sizes), cache.get_seq_length()) == (20 * SIZE, SIZE, 20 * SIZE + 4)


@pytest.mark.parametrize(("family", "window"), [("mistral", 4096), ("mistral", 20), ("gemma2", 20), ("mistral", 6)])
@pytest.mark.filterwarnings("ignore:.*changes nothing")
def test_the_smaller_of_two_windows_bounds_the_cache(family, window):
    model = tiny(family, sliding_window=window)
    with lg.extend(model, "sinks", length=200, **WINDOWS["sinks"]):
        output = model.generate(tokens(5), max_new_tokens=30, cache=(cache := DynamicCache(config=model.config)))
        assert output[:, 5:].equal(model(output, use_cache=False).logits[:, 4:-1].argmax(-1))
    assert held(cache) == min(SIZE, window)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mistral-sliding"])
def test_prompt_lookup_can_take_tokens_back(family):
    model, x = tiny(family), tokens(6).repeat(1, 4) % 3
    with lg.extend(model, "sinks", length=200, **WINDOWS["sinks"]):
        wanted = model.generate(x, max_new_tokens=30, use_cache=False)
        assert model.generate(x, max_new_tokens=30, prompt_lookup_num_tokens=4).equal(wanted)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen2"])
def test_a_cache_that_knows_nothing_of_local_layers(family):
    model, x, cache = tiny(family), tokens(60), DynamicCache()
    with lg.extend(model, "sinks", length=200, **WINDOWS["sinks"]):
        pieces = [model(piece, cache=cache).logits for piece in x.split(7, 1)]
        torch.testing.assert_close(torch.cat(pieces, 1), model(x).logits, atol=2e-4, rtol=0)


def test_going_back_past_dropped_tokens_is_refused():
    model, x = tiny("llama"), tokens(40)
    with lg.extend(model, "window", length=200, size=SIZE):
        cache = model(x[:, :30]).cache
        model(x[:, 30:], cache=cache)
        cache.crop(-15)
        with pytest.raises(lg.InputError, match="dropped tokens"):
            model(x[:, 25:], cache=cache)
