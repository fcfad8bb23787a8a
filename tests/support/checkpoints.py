"""Models for tests: real ones from the hub, and tiny random ones saved by transformers."""

from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

TINY = {
    "vocab_size": 320,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TINY_GPT2 = {
    "vocab_size": 320,
    "n_embd": 48,
    "n_layer": 2,
    "n_head": 3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

WINDOW = 24
# The caps are low enough to matter, and the scalar is not the head size.
TINY_GEMMA2 = {
    "sliding_window": WINDOW,
    "query_pre_attn_scalar": 9,
    "attn_logit_softcapping": 3.0,
    "final_logit_softcapping": 4.0,
}
TINY_GEMMA3 = {
    "sliding_window": WINDOW,
    "query_pre_attn_scalar": 9,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "attention_bias": True,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
    },
}


def tiny_model(model_type="llama", **overrides):
    """Norms and biases are random too: at their defaults, ignoring them would go unnoticed."""
    values = (TINY_GPT2 if model_type == "gpt2" else TINY) | overrides
    torch.manual_seed(0)
    is_gemma = model_type.startswith("gemma")
    # The library's attention has no soft cap.
    options = {"attn_implementation": "eager"} if is_gemma else {}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **values), **options)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and name.endswith("weight") and not is_gemma
            parameter.normal_(float(is_scale), 0.2)
    return model.eval()


def tiny_uneven_llama(layer_kv_heads, **overrides):
    """transformers writes `per_layer_config`, but its Llama must be put together from layers."""
    sizes = {"num_hidden_layers": len(layer_kv_heads)} | overrides
    model = tiny_model(**sizes)
    for index, count in enumerate(layer_kv_heads):
        model.model.layers[index] = tiny_model(num_key_value_heads=count, **sizes).model.layers[
            index
        ]
    model.config.per_layer_config = {
        index: {"num_key_value_heads": count} for index, count in enumerate(layer_kv_heads)
    }
    model.config.use_cache = False
    return model


def narrow_attention(model, layer_windows, sinks):
    """Gives each of the model's layers a mask of our own. A window of 0 is full attention."""

    def replace_mask(window, module, args, kwargs):
        positions = torch.arange(kwargs["hidden_states"].shape[1])
        behind = positions[:, None] - positions
        is_seen = (behind >= 0) & ((behind < (window or len(positions))) | (positions < sinks))
        return args, kwargs | {"attention_mask": torch.where(is_seen, 0, -torch.inf)[None, None]}

    for layer, window in zip(model.model.layers, layer_windows, strict=True):
        layer.self_attn.register_forward_pre_hook(partial(replace_mask, window), with_kwargs=True)
    return model


def save_tiny(folder, model_type="llama", tokenizer=None, **overrides):
    """With `tokenizer`, a hub id, the model takes that tokenizer, its vocabulary and its end id."""
    if tokenizer:
        loaded = AutoTokenizer.from_pretrained(tokenizer)
        loaded.save_pretrained(folder)
        overrides = {"vocab_size": len(loaded), "eos_token_id": loaded.eos_token_id} | overrides
    tiny_model(model_type, **overrides).save_pretrained(folder)
    return folder
