"""Models for tests: real ones from the hub, and tiny random ones saved by transformers."""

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


def tiny_model(model_type="llama", **overrides):
    """Norms and biases are random too: at their defaults, ignoring them would go unnoticed."""
    values = (TINY_GPT2 if model_type == "gpt2" else TINY) | overrides
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **values))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(float(is_scale), 0.2)
    return model.eval()


def save_tiny(folder, model_type="llama", tokenizer=None, **overrides):
    """With `tokenizer`, a hub id, the model takes that tokenizer, its vocabulary and its end id."""
    if tokenizer:
        loaded = AutoTokenizer.from_pretrained(tokenizer)
        loaded.save_pretrained(folder)
        overrides = {"vocab_size": len(loaded), "eos_token_id": loaded.eos_token_id} | overrides
    tiny_model(model_type, **overrides).save_pretrained(folder)
    return folder
