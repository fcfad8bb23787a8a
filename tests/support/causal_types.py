"""Makes a tiny random checkpoint of any causal type in transformers, and compares our answers."""

from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForMultimodalLM

from gpu_worker.models.fallback.skeleton import part_or_nothing
from tests.support.in_process import Engine
from tests.support.parity import chosen

_NUM_LAYERS = 4
# Each value replaces that of these keys, where a config has them. The windows and caps are small
# enough to matter, and no multiplier is 1.
_SHRUNK = {
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size": 160,
    "hidden_size d_model n_embd embed_dim embedding_size word_embed_proj_dim emb_dim": 64,
    "input_embedding_size output_embedding_size lru_width": 64,
    "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner dff ffn_hidden_size": 96,
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size d_inner": 96,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 32,
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size": 32,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers": _NUM_LAYERS,
    "num_attention_heads n_head n_heads num_heads attention_heads": 4,
    "decoder_attention_heads encoder_attention_heads swa_num_attention_heads": 4,
    "num_key_value_heads swa_num_key_value_heads num_global_key_value_heads": 2,
    "head_dim kv_channels swa_head_dim v_head_dim qk_nope_head_dim d_head": 16,
    "global_head_dim kv_lora_rank q_lora_rank": 32,
    "qk_rope_head_dim rotary_dim hidden_size_per_layer_input": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
    "num_experts_per_tok moe_k moe_topk top_k_experts n_group zero_expert_num": 2,
    "topk_group first_k_dense_replace encoder_layers depth max_window_layers": 1,
    "max_position_embeddings n_positions max_target_positions max_seq_len": 256,
    "sliding_window sliding_window_size attention_window_size local_attention": 12,
    "attention_chunk_size": 24,
    "use_sliding_window is_decoder": True,
    "num_kv_shared_layers": 0,
    "attn_logit_softcapping final_logit_softcapping clip_qkv": 3.0,
    "embedding_multiplier logits_scaling routed_scaling_factor": 1.5,
    "attention_multiplier residual_multiplier logit_scale": 0.4,
    "linear_key_head_dim linear_value_head_dim ssm_state_size mamba_head_dim": 16,
    "mamba_d_state state_size index_head_dim": 16,
    "linear_num_key_heads linear_num_value_heads mamba_num_heads index_n_heads": 4,
    "n_groups": 2,
    "altup_num_inputs laurel_rank": 2,
    "out_hidden_size projection_dim adapter_in_dim": 64,
}
_VALUES = {key: value for keys, value in _SHRUNK.items() for key in keys.split()}
_DERIVED = ("qk_head_dim", "per_layer_config", "transformers_version", "attention_types")
# For these types the rules above make no model.
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_CONVOLVED = {"layer_types": ["conv", "full_attention"] * 2}
_MROPE = {"rope_parameters": {"mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}}
_WITH_MROPE = ("glm4v", "glm4v_moe", "glm46v", "glm_ocr", "paddleocr_vl")
_COMPASS_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_UNCAPPED = {"attn_logit_softcapping": None, "final_logit_softcapping": None}
_MENDS = {
    **{it: {"text_config": _MROPE} for it in _WITH_MROPE},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 3.0}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _COMPASS_ROPE}},
    "nemotron_h": {"sliding_window": None},
    "nemotron_h_omni": {"text_config": {"sliding_window": None}},
    "emu3": {
        "vocabulary_map": {"<image>": 2, "<|extra_200|>": 1},
        "vq_config": {"base_channels": 32},
    },
    "lfm2_vl": {"text_config": _CONVOLVED},
    "gemma3": {"text_config": _UNCAPPED, "mm_tokens_per_image": 4},
    "gemma3_text": _UNCAPPED,
    "gemma4": {"text_config": {"pad_token_id": 0}},
    "gemma4_text": {"pad_token_id": 0},
    "bamba": _MAMBA,
    "granitemoehybrid": _MAMBA,
    "mamba2": {"num_heads": 8},
    "lfm2": _CONVOLVED,
    "lfm2_moe": _CONVOLVED,
    "zaya": {"num_experts_per_tok": 1},
    "dots1": {"n_shared_experts": 1},
    # Its files count a layer's attention and its MLP apart.
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 0}
    | {"layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"]},
    "hrm_text": {"num_layers_per_stack": 1, "H_cycles": 1, "L_cycles": 2, "num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "xmod": {"default_language": "en_XX"},
}


def _shrunk(values):
    num_layers = values.get("num_hidden_layers") or values.get("num_layers")
    result = {}
    for key, value in values.items():
        if key in _DERIVED:
            continue
        if isinstance(value, dict) and key.endswith("config"):
            value = _shrunk(value)
        elif isinstance(value, list) and len(value) == num_layers:
            kinds = [_VALUES[key]] if key in _VALUES else list(dict.fromkeys(value))
            value = (kinds * _NUM_LAYERS)[:_NUM_LAYERS]
        elif key in _VALUES and not isinstance(value, list):
            value = _VALUES[key]
        elif key.endswith(("token_id", "token_index")) and value is not None:
            value = 1 if "pad" in key else 2
        result[key] = value
    if "kv_lora_rank" in result:
        result |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in result else {})
    return result


def _merged(values, changes):
    nested = {key: it for key, it in changes.items() if isinstance(it, dict)}
    return (
        values | changes | {key: _merged(values.get(key) or {}, it) for key, it in nested.items()}
    )


def tiny_config(model_type, **overrides):
    default = AutoConfig.for_model(model_type)
    values = _merged(_shrunk(default.to_dict()), _MENDS.get(model_type, {})) | overrides
    return type(default).from_dict(values)


def sharpened(model):
    """Scores and logits get a spread of about 2, so that any wrong scale or position shows."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point() or name.endswith(("A_log", "inv_freq")):
                continue
            if tensor.ndim > 1 and "embed_positions" not in name:
                tensor.normal_(std=1.4 * tensor.shape[-1] ** -0.5)
            elif name.endswith(("sinks", "sink_bias")):
                tensor.normal_(2.0)
            elif tensor.ndim == 1:
                tensor.add_(0.2 * torch.randn_like(tensor))
    return model.eval()


@patch.object(AutoModel, "from_config", part_or_nothing)
def tiny_causal_model(model_type, **overrides):
    """A multimodal type gets its encoders too, as its published checkpoints have them."""
    torch.manual_seed(0)
    config = tiny_config(model_type, **overrides)
    is_multimodal = type(config) in AutoModelForMultimodalLM._model_mapping
    auto = AutoModelForMultimodalLM if is_multimodal else AutoModelForCausalLM
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        size = auto.from_config(config, **options).num_parameters()
    assert size < 5e7, f"{model_type} still has {size} parameters"
    return sharpened(auto.from_config(config, dtype=torch.float32, **options))


def prompts():
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, 150, [n], generator=generator).tolist() for n in (45, 5, 22)]


def worst_error(model, engine):
    """Serves a batch in chunks, and then a prompt that goes on from a cached prefix."""
    options = {"max_tokens": 4, "ignore_eos": True}
    batch = prompts()
    answers = engine.generate_all([(it, options) for it in batch])
    batch.append(batch[0][:40] + batch[1])
    answers.append(engine.generate(batch[-1], **options))
    assert answers[-1].usage.num_cached_tokens, "no prefix was reused"
    return max(error(model, *it) for it in zip(batch, answers, strict=True))


@torch.no_grad()
def error(model, prompt, completion):
    logits = model(
        input_ids=torch.tensor([prompt + completion.token_ids[:-1]]), use_cache=False
    ).logits
    expected = chosen(logits[0, len(prompt) - 1 :].float().log_softmax(1), completion.token_ids)
    return float((torch.tensor(completion.logprobs) - expected).abs().max())


def start(folder, **settings):
    defaults = {"max_batch_tokens": 32, "max_batch_size": 4, "max_model_len": 128, "kv_blocks": 64}
    return Engine(folder, **defaults | {"speculation": "off"} | settings)
