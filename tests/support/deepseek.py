"""Tiny DeepSeek models, which between them take every path of the family."""

import torch

from tests.support.checkpoints import tiny_model


def yarn(mscale, mscale_all_dim, trained=64):
    sizes = {"factor": 32.0, "original_max_position_embeddings": trained, "rope_theta": 1e4}
    return {"rope_type": "yarn", "mscale": mscale, "mscale_all_dim": mscale_all_dim} | sizes


# No two sizes are equal, so that none can stand in for another.
_SIZES = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 6,
    "q_lora_rank": 20,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
    "v_head_dim": 10,
    "moe_intermediate_size": 28,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "first_k_dense_replace": 1,
    "rms_norm_eps": 1e-2,
}
_GROUPS = {"n_group": 4, "topk_group": 2}
# With few heads, many keys would tie at a score of 0.
_INDEXER = {"index_n_heads": 32, "index_head_dim": 18, "index_topk": 11}
KINDS = {
    "v2-lite": ("deepseek_v2", {"q_lora_rank": None, "rope_parameters": yarn(0.707, 0.707)}),
    "v2": (
        "deepseek_v2",
        _GROUPS
        | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 4.0}
        | {"attention_bias": True, "mlp_bias": True, "first_k_dense_replace": 0},
    ),
    "v3": ("deepseek_v3", _GROUPS | {"rope_parameters": yarn(1.0, 0.6)}),
    "v3-halves": (
        "deepseek_v3",
        {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "rope_interleave": False}
        | {"q_lora_rank": None, "attention_bias": True, "tie_word_embeddings": True},
    ),
    "v3.2": (
        "deepseek_v32",
        _GROUPS
        | _INDEXER
        | {"rope_parameters": yarn(1.0, 1.0), "mlp_layer_types": ["sparse", "dense", "sparse"]},
    ),
}


def tiny_deepseek(kind, **overrides):
    model_type, own = KINDS[kind]
    model = tiny_model(model_type, **_SIZES | own | overrides)
    randomize_choice_biases(model)
    return model


def randomize_choice_biases(model, spread=0.2):
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(torch.randn_like(buffer) * spread)
