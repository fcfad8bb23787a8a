"""Small gpt-oss models, and their files in the published MXFP4 layout."""

import json

import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.checkpoints import WINDOW, tiny_model

# An expert's 96 channels are three groups, which two ranks must share unequally. The limit is low
# enough to matter, and so is the original context.
TINY_GPT_OSS = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "sliding_window": WINDOW,
    "swiglu_limit": 2.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 150000.0,
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 64,
    },
}
MXFP4_SETTINGS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
ADAPTER = {
    "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "router.weight"],
}


@torch.no_grad()
def give_mxfp4_experts(model, exponent):
    """Gives the experts random weights that transformers has dequantised from MXFP4.

    The scales are up to 2 ** `exponent`. `model.packed` keeps the tensors for `save_mxfp4`.
    """
    model.packed = {}
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            count, inputs, outputs = weight.shape
            grid, options = (count, outputs, inputs // 32), {"device": weight.device}
            blocks = torch.randint(256, (*grid, 16), dtype=torch.uint8, **options)
            scales = (127 + exponent - torch.randint(3, grid, **options)).byte()
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            model.packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return model


def tiny_gpt_oss(**overrides):
    model = tiny_model("gpt_oss", **TINY_GPT_OSS | overrides)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.sinks *= 15
    return give_mxfp4_experts(model, -4)


def save_mxfp4(model, folder):
    config = model.config.to_dict() | {"architectures": [type(model).__name__]}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": MXFP4_SETTINGS})
    )
    plain = {k: v for k, v in model.state_dict().items() if f"{k}_blocks" not in model.packed}
    save_file(plain | model.packed, folder / "model.safetensors", {"format": "pt"})
