"""Tiny random Hugging Face models, with weights large enough for positions to matter."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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


def tiny(family, **changes):
    kind, options = FAMILIES.get(family, (family, {}))
    config = AutoConfig.for_model(kind, **SIZES | options | changes)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


def byte_tokenizer(bos=False):
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "<pad>"]
    backend = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", pad_token="<pad>")
