"""Tiny random Hugging Face models, with weights large enough for positions to matter."""

import copy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

TRAINED = 32
SIZES = {
    "vocab_size": 258,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": TRAINED,
    "initializer_range": 0.2,
    "bos_token_id": 256,
    "eos_token_id": None,
    "pad_token_id": 257,
}
GROUPED = {"num_key_value_heads": 1}
FAMILIES = {
    "llama": ("llama", GROUPED),
    "mistral": ("mistral", GROUPED),
    "mistral-sliding": ("mistral", GROUPED | {"sliding_window": 40}),
    "qwen2": ("qwen2", GROUPED | {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 24}),
    "gpt_neox": ("gpt_neox", {"rotary_pct": 0.5}),
}
LOCAL = GROUPED | {"head_dim": 16, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = GROUPED | {"num_local_experts": 2, "num_experts_per_tok": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LATENT = {"num_key_value_heads": 2, "q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
OTHERS = {
    "deepseek_v3": LATENT | {"v_head_dim": 8},
    "gemma4_text": LOCAL
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 258,
        "hidden_size_per_layer_input": 8,
    },
    "qwen3_vl_text": GROUPED
    | {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]}},
    "mixtral": EXPERTS | {"head_dim": None},
    "phi3": GROUPED | {"original_max_position_embeddings": TRAINED},
    "cohere": GROUPED | {"logit_scale": 1.0},
    "gemma2": LOCAL | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16, "attn_implementation": "eager"},
    "gemma3_text": LOCAL | {"query_pre_attn_scalar": 16},
    "olmo3": LOCAL,
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "smollm3": GROUPED | {"no_rope_layers": [1, 0]},
    "llama4_text": EXPERTS
    | {"head_dim": 16, "intermediate_size_mlp": 48, "no_rope_layers": [1, 0], "attention_chunk_size": 40},
    "gpt_oss": LOCAL | EXPERTS | {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "mpt": {"max_seq_len": TRAINED},
}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [1.0, 2.0, 3.0, 4.0] * 2}
LLAMA3 = {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
CHAT = "<s>U:{{ messages[0].content }}<pad>{% if add_generation_prompt %}A:{% endif %}"
WITH_VISION = {"gemma3": "gemma3_text", "llava": "llama", "qwen3_vl": "qwen3_vl_text"}
IMAGE = 257


def tiny(family, **changes):
    text = WITH_VISION.get(family, family)
    kind, options = FAMILIES.get(text, (text, OTHERS.get(text, {})))
    config = AutoConfig.for_model(kind, **copy.deepcopy(SIZES | options | changes))
    torch.manual_seed(0)
    if family not in WITH_VISION:
        return AutoModelForCausalLM.from_config(config).eval()
    vision = VISION | {"image_size": 8, "patch_size": 2}
    images = {"image_token_index": IMAGE, "mm_tokens_per_image": 4, "initializer_range": 0.2}
    if family == "qwen3_vl":
        vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
        vision |= {"patch_size": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
        images = {"image_token_id": IMAGE}
    config = AutoConfig.for_model(family, text_config=config.to_dict(), vision_config=vision, **images)
    model = AutoModelForImageTextToText.from_config(config).eval()
    if family == "gemma3":  # it starts at 0, which would hide the image
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    return model


def with_image(family, count):
    """The inputs of `count` tokens, with an image after the second."""
    x = tokens(count)
    x[:, 2 : 18 if family == "llava" else 6] = IMAGE
    types = (x == IMAGE).long()
    pixels = torch.randn(16, 24, generator=torch.Generator().manual_seed(0))
    if family == "qwen3_vl":
        grid = torch.tensor([[1, 4, 4]])
        return {"input_ids": x, "pixel_values": pixels, "image_grid_thw": grid, "mm_token_type_ids": types}
    inputs = {"input_ids": x, "pixel_values": pixels[:8].view(1, 3, 8, 8)}
    return inputs | ({"vision_feature_layer": -1} if family == "llava" else {"token_type_ids": types})


def tokens(count, rows=1):
    return torch.randint(256, (rows, count), generator=torch.Generator().manual_seed(count))


def generated(model, x, mask=None, **options):
    mask = torch.ones_like(x) if mask is None else mask
    output = model.generate(
        x, attention_mask=mask, max_new_tokens=9, output_logits=True, return_dict_in_generate=True, **options
    )
    return torch.stack(output.logits, 1)


def byte_tokenizer(bos=False, template=None):
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "<pad>"]
    backend = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", pad_token="<pad>", chat_template=template)
