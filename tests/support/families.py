"""Tries every extension on a tiny model of each family, against a dense oracle.

`python -m tests.support.families` prints the table of docs/extension.md.
"""

import copy
import math
import warnings

import torch
from transformers import AttentionInterface, AttentionMaskInterface, LlamaConfig
from transformers.masking_utils import eager_mask
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import lengthgen as lg
from lengthgen.pretrained.methods import EXTENSIONS
from tests.support.tiny_models import TRAINED, WITH_VISION, generated, tiny, tokens, with_image

LENGTH = 4 * TRAINED
L, W, G = TRAINED, TRAINED // 4, 11  # (32 - 8) × 11 + 8 is the first reach of at least 256
C, S = 24, 20


def dual_chunk(i, j):
    apart = i // S - j // S
    return j >= 0, torch.where(apart == 0, i % S, torch.where(apart == 1, (S + i % S).clamp(max=C), C)) - j % S


# For query i and key j: whether it is seen, and at what distance.
FORMULAS = {
    "window": lambda i, j: (i - j < L, i - j),
    "blockwise": lambda i, j: (j // (L // 2) >= i // (L // 2) - 1, i - j),
    "sinks": lambda i, j: ((j < 4) | (i - j < L - 4), torch.where(j < 4, i.clamp(max=L - 1) - j, i - j)),
    "lm-infinite": lambda i, j: ((j < 10) | (i - j < L), (i - j).clamp(max=L)),
    "self-extend": lambda i, j: (j >= 0, torch.where(i - j < W, i - j, i // G - j // G + W - W // G)),
    "rerope": lambda i, j: (j >= 0, (i - j).clamp(max=W)),
    "dual-chunk": dual_chunk,
}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "ntk": {"rope_type": "dynamic", "factor": 1.0},  # which at four times the length is NTK scaling by 4
    "dynamic": {"rope_type": "dynamic", "factor": 1.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": TRAINED},
}
NAMES = {
    "llama": "Llama",
    "mistral-sliding": "Mistral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "gpt_neox": "GPT-NeoX",
    "phi3": "Phi-3",
    "cohere": "Cohere",
    "gemma2": "Gemma 2",
    "gemma3_text": "Gemma 3",
    "gemma3": "Gemma 3 with vision",
    "gemma4_text": "Gemma 4",
    "llava": "LLaVA",
    "qwen3_vl": "Qwen3-VL",
    "deepseek_v3": "DeepSeek-V3",
    "olmo3": "OLMo 3",
    "lfm2": "LFM2",
    "smollm3": "SmolLM3",
    "llama4_text": "Llama 4",
    "gpt_oss": "GPT-OSS",
    "gpt_neox_japanese": "GPT-NeoX Japanese",
    "gpt2": "GPT-2",
    "opt": "OPT",
    "bloom": "BLOOM",
    "mpt": "MPT",
}
REASONS = {
    "learned table": "table",
    "no single rotary module": "no RoPE",
    "attention interface": "own code",
    "do not all rotate": "own code",
}
METHODS = [method for method in EXTENSIONS.kinds if method != "stock"]


def global_rope(model):
    """The text's rotary module, the prefix of its global frequencies, and their base."""
    (module,) = [part for name, part in model.get_decoder().named_modules() if name.endswith("rotary_emb")]
    parameters = module.config.rope_parameters
    nested = "full_attention" in parameters
    return module, "full_attention_" * nested, (parameters["full_attention"] if nested else parameters)["rope_theta"]


def scaled(model, method):
    """A copy whose global layers have the frequencies that transformers computes for a Llama of that size."""
    module, prefix, base = global_rope(twin := copy.deepcopy(model))
    channels = 2 * len(getattr(module, f"{prefix}inv_freq"))
    entry = SCALINGS[method] | {"rope_theta": base}
    own = getattr(module, f"{prefix}inv_freq")
    config = LlamaConfig(head_dim=channels, max_position_embeddings=TRAINED, rope_parameters=entry)
    rates, gain = ROPE_INIT_FUNCTIONS[entry["rope_type"]](config, seq_len=LENGTH)
    if method == "yarn" and not own.all():  # Gemma 4: no config has this, so the ramp is written out
        share = ((32 * math.tau / (TRAINED * own)).log() / math.log(32)).clamp(0, 1)
        rates = torch.lerp(own, own / 4, share)
    setattr(module, f"{prefix}inv_freq", rates * (own > 0))
    setattr(module, f"{prefix}attention_scaling", gain)
    return twin


def dense(model, method, x, **image):
    """Turns each pair of tokens on from its true distance to the method's, in float64, under transformers' own mask."""
    rotary, prefix, _ = global_rope(model)
    rates, kind = getattr(rotary, f"{prefix}inv_freq").double(), rotary.config.model_type

    def as_complex(x, half):
        turned = x[..., : 2 * half].double()
        parts = (turned[..., 0::2], turned[..., 1::2]) if kind in ("cohere", "llama4_text") else turned.chunk(2, -1)
        return torch.complex(*parts), x[..., 2 * half :].double()

    def attention(module, q, k, v, mask, *, scaling, softcap=None, s_aux=None, **_):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        i, j = torch.arange(q.shape[2])[:, None], torch.arange(q.shape[2])[None]
        spared = prefix and rotary.config.layer_types[module.layer_idx] != "full_attention"
        seen, distance = (j >= 0, i - j) if spared else FORMULAS[method](i, j)
        further = (distance - (i - j)) * getattr(module, "use_rope", True)
        own = rates[: q.shape[3] // 2]  # Gemma 4's local layers have smaller heads, and are turned no further
        (q_turned, q_rest), (k_turned, k_rest) = as_complex(q, len(own)), as_complex(k, len(own))
        pairs = q_turned[:, :, :, None] * k_turned[:, :, None].conj() * torch.exp(1j * further[..., None] * own)
        scores = (pairs.real.sum(-1) + q_rest @ k_rest.mT) * scaling
        if method == "rerope" and not spared:
            scores = scores * ((i + 1).double().log() / math.log(L)).clamp(min=1)
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        weights = scores.exp() * (seen & (mask == 0))
        weights = weights / (weights.sum(-1, keepdim=True) + (0 if s_aux is None else s_aux.exp()[:, None, None]))
        return (weights @ v.double()).float().transpose(1, 2), None

    AttentionInterface.register("formula", attention)
    AttentionMaskInterface.register("formula", eager_mask)
    twin = copy.deepcopy(model)
    twin.config._attn_implementation = "formula"
    if image:
        twin.config.vision_config._attn_implementation = "eager"
    return twin(x, use_cache=False, **image).logits


def oracle(model, method, x, **image):
    if method in SCALINGS:
        return scaled(model, method)(x, use_cache=False, **image).logits
    return dense(model, method, x, **image)


def require_generate_to_match(model, x):
    """Each step of `generate` gives the logits of a plain pass over the tokens so far."""
    steps = generated(model, x)
    whole = torch.cat([x, steps.argmax(-1)], 1)
    for step in (0, steps.shape[1] - 1):
        plain = model(whole[:, : x.shape[1] + step]).logits[:, -1]
        torch.testing.assert_close(steps[:, step], plain, atol=2e-4, rtol=0)


def takes_images(model, family, method):
    """Whether a long input with an image is taken. If it is, its logits must be the oracle's."""
    image = with_image(family, LENGTH)
    x = image.pop("input_ids")
    try:
        with lg.extend(model, method, length=LENGTH, train_length=L):
            found = model(x, **image).logits
    except lg.InputError:
        return False
    torch.testing.assert_close(found, oracle(model, method, x, **image), atol=2e-4, rtol=0)
    return True


@torch.no_grad()
def cell(model, family, method):
    """Say "yes" if the method equals its oracle, or give the reason for which it is refused."""
    x = tokens(LENGTH, rows=2)
    try:
        with warnings.catch_warnings(action="ignore"), lg.extend(model, method, length=LENGTH, train_length=L):
            found = model(x).logits
            require_generate_to_match(model, x[:1, : 2 * L])
    except lg.InputError as error:
        return next((label for words, label in REASONS.items() if words in str(error)), str(error))
    if method == "truncate":
        wanted = torch.cat([model(piece).logits for piece in x.split(L, 1)], 1)
    else:
        wanted = oracle(model, method, x)
        assert (wanted - model(x).logits).abs().max() > 2e-3, f"{method} changes too little to tell"
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=0, msg=lambda text: f"{method}: {text}")
    if family in WITH_VISION and not takes_images(model, family, method):
        return "text"
    return "yes"


def row(family):
    model = tiny(family)
    return f"| {NAMES[family]} | {' | '.join(cell(model, family, method) for method in METHODS)} |"


if __name__ == "__main__":
    print(f"| Family | {' | '.join(f'`{method}`' for method in METHODS)} |\n{'|---' * (len(METHODS) + 1)}|")
    for family in NAMES:
        print(row(family))
