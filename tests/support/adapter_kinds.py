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
_FUSED = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}
GPT2_KINDS = {
    "plain": _FUSED,
    "dora": _FUSED | {"use_dora": True},
    "vocabulary": {"target_modules": ["wte", "lm_head"]},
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
