"""Tiny recurrent models, which transformers runs with no cache."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.checkpoints import WINDOW

VOCAB_SIZE = 320
_SHARED = {"vocab_size": VOCAB_SIZE, "hidden_size": 48, "bos_token_id": 1, "eos_token_id": 2}
TINY_RECURRENT = {
    "mamba": _SHARED | {"num_hidden_layers": 2, "state_size": 6},
    "recurrent_gemma": _SHARED
    | {
        "num_hidden_layers": 4,
        "intermediate_size": 160,
        "lru_width": 60,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "attention_window_size": WINDOW,
        "logits_soft_cap": 4.0,
        # Tied, and with its input scaled up, a random model only repeats its last token.
        "tie_word_embeddings": False,
    },
}
# As transformers makes them, they give states that last for tens of tokens.
_RATES = ("dt_proj.bias", "recurrent_param")


def recurrent_model(model_type, **overrides):
    """Norms and biases are random too. RecurrentGemma's cache ignores the order of beams."""
    values = TINY_RECURRENT[model_type] | {"use_cache": False} | overrides
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **values))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 and not name.endswith(_RATES):
                parameter.normal_(float(model_type == "mamba" and "bias" not in name), 0.2)
            elif "A_log" in name:
                parameter.normal_(0, 1)
            elif parameter.ndim > 1:
                parameter.normal_(0, 1.4 * parameter.shape[-1] ** -0.5)
    return model.eval()
