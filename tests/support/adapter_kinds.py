"""One adapter of every kind that people save, and one batch that uses them all."""

import copy

import torch

from tests.support.adapters import save_peft, save_trtllm, trtllm_rows
from tests.support.serving import generate_each

_ALL = {"target_modules": "all-linear"}
LLAMA_KINDS = {
    "plain": _ALL,
    "rslora": _ALL | {"r": 16, "lora_alpha": 16, "use_rslora": True},
    "dora": _ALL | {"use_dora": True},
    "patterns": _ALL
    | {"rank_pattern": {"k_proj": 35, "up_proj": 1}, "alpha_pattern": {"v_proj": 3}},
    "subset": {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]},
    "float16": _ALL | {"dtype": torch.float16},
    "bfloat16-pickle": _ALL | {"dtype": torch.bfloat16, "save": {"safe_serialization": False}},
    "vocabulary": {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    "vocabulary-dora": {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
    "saved-head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "saved-embedding": {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens"]},
    "trtllm": _ALL,
    "trtllm-dora": _ALL | {"use_dora": True},
}
INVOCATION = [9, 8, 7]
ACTIVATED = _ALL | {"alora_invocation_tokens": INVOCATION, "task_type": "CAUSAL_LM"}
_NORMS = ["input_layernorm", "post_attention_layernorm", "norm"]


def trainer_kinds(vocab_size, used_id):
    """These need 8 spare ids. `used_id` is a token of the prompts."""
    more, new_ids = vocab_size + 5, [vocab_size + 1, vocab_size + 3]
    query = {"target_modules": ["q_proj"]}
    return {
        "biases": query | {"bias": "all"},
        "biases-dora": _ALL | {"bias": "lora_only", "use_dora": True},
        "lora-bias": _ALL | {"lora_bias": True},
        "norms": query | {"modules_to_save": _NORMS},
        "last-norm": query | {"modules_to_save": ["norm"]},
        "tokens": query | {"trainable_token_indices": [3, used_id]},
        "head-tokens": query
        | {"trainable_token_indices": {"embed_tokens": [used_id], "lm_head": [4, 5]}},
        "added-tokens": query
        | {"vocab_size": more, "trainable_token_indices": [used_id, *new_ids]},
        "longer": query | {"vocab_size": more, "modules_to_save": ["embed_tokens", "lm_head"]},
        "longer-lora": {"vocab_size": more, "target_modules": ["embed_tokens", "lm_head"]},
        "shorter": query | {"vocab_size": vocab_size - 20},
        "activated": ACTIVATED | {"lora_bias": True},
    }


_FUSED = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}
GPT2_KINDS = {
    "plain": _FUSED,
    "dora": _FUSED | {"use_dora": True},
    "vocabulary": {"target_modules": ["wte", "lm_head"]},
    "biases": _FUSED | {"bias": "all", "modules_to_save": ["ln_f"]},
    "trtllm": _FUSED,
}


def save_kinds(root, model, kinds):
    """Yields each kind's name and peft's model for it, once its folder under `root` is saved."""
    for seed, (name, options) in enumerate(kinds.items()):
        is_trtllm = name.startswith("trtllm")
        folder = root / (".peft" if is_trtllm else name)
        adapted = save_peft(folder, model, seed, **options)
        if is_trtllm:
            save_trtllm(root / name, trtllm_rows(copy.deepcopy(adapted).cpu()))
        yield name, adapted


def generate_together(address, requests, **options):
    """Sends (adapter, prompt) pairs at once. An adapter of None is the base model."""
    return generate_each(address, [(p, {"adapter": adapter, **options}) for adapter, p in requests])
