"""Adapters for tests: made by peft, and rewritten as TensorRT-LLM's files."""

import copy
import warnings

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer

from octavo_api.v1 import adapter_pb2

UPLOADED_FILES = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "model.lora_config.npy",
    "model.lora_weights.npy",
)
TRTLLM_IDS = {
    "attn.c_attn": 0,
    "self_attn.q_proj": 1,
    "self_attn.k_proj": 2,
    "self_attn.v_proj": 3,
    "self_attn.o_proj": 4,
    "attn.c_proj": 4,
    "mlp.gate_proj": 5,
    "mlp.c_fc": 5,
    "mlp.down_proj": 6,
    "mlp.c_proj": 6,
    "mlp.up_proj": 7,
}


def save_peft(folder, model, seed=0, dtype=None, save=None, vocab_size=None, **options):
    """Saves a random adapter for a copy of `model`, and returns that copy with it applied.

    `options` go to LoraConfig, and `save` to save_pretrained. With `dtype` the adapter's
    weights are saved in that type, and the model returned has them rounded alike. With
    `vocab_size` the copy is resized first, as a trainer does after it has added tokens.
    """
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 8, "init_lora_weights": False} | options
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        if vocab_size:
            model, save = copy.deepcopy(model), {"save_embedding_layers": True}
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        adapted = get_peft_model(_sharing_weights(model), LoraConfig(**options)).eval()
        own = {name: value for name, value in adapted.named_parameters() if value.requires_grad}
        for name, value in own.items():
            _perturb(name, value)
        dtypes = {name: value.dtype for name, value in own.items()}
        for value in own.values():
            value.data = value.data.to(dtype or value.dtype)
        adapted.save_pretrained(folder, **(save or {}))
        for name, value in own.items():
            value.data = value.data.to(dtypes[name])
    return adapted


def _sharing_weights(model):
    """A copy of the modules alone: peft freezes the weights, and copies those that it trains."""
    aliases = {id(weight): torch.nn.Parameter(weight.detach()) for weight in model.parameters()}
    return copy.deepcopy(model, aliases)


def _perturb(name, value):
    """As peft makes them, magnitudes and saved modules could be ignored unnoticed."""
    if "lora_magnitude_vector" in name:
        value.mul_(torch.empty_like(value).uniform_(0.8, 1.2))
    elif name.endswith("bias"):
        # A base layer's bias shares its memory with the model that was copied.
        value.data = value + torch.randn_like(value) * 0.2
    elif "trainable_tokens" in name:
        value.normal_(0, 0.3)
    elif "modules_to_save" in name:
        value.add_(torch.randn_like(value) * value.std() * 0.2)
    elif "lora_embedding" in name:
        # They start with unit variance, which would drown the embedding.
        value.normal_(0, 0.1)


def trtllm_rows(adapted):
    """For what `save_peft` returned: (module id, layer, A, scaled B, DoRA's vector or None)."""
    rows = []
    for name, layer in adapted.named_modules():
        if not isinstance(layer, LoraLayer):
            continue
        *_, index, block, leaf = name.split(".")
        a = layer.lora_A["default"].weight.detach()
        b = layer.lora_B["default"].weight.detach() * layer.scaling["default"]
        gain = None
        if layer.use_dora["default"]:
            weight = layer.base_layer.weight.detach()
            merged = (weight.T if layer.fan_in_fan_out else weight) + b @ a
            gain = layer.lora_magnitude_vector["default"].weight.detach() / merged.norm(dim=1)
        rows.append((TRTLLM_IDS[f"{block}.{leaf}"], int(index), a, b, gain))
    return rows


def save_trtllm(folder, rows, dtype=torch.float32, leading_one=True):
    """Writes `trtllm_rows`. The config has a fourth column only if some row is DoRA."""
    columns = 3 + any(gain is not None for *_, gain in rows)
    config = np.array(
        [(kind, layer, len(a), gain is not None)[:columns] for kind, layer, a, _, gain in rows],
        dtype=np.int32,
    )
    flat = [torch.cat([part.flatten() for part in row[2:] if part is not None]) for row in rows]
    padded = torch.nn.utils.rnn.pad_sequence(flat, batch_first=True).to(dtype)
    is_bfloat16 = dtype == torch.bfloat16
    weights = padded.view(torch.int16).numpy().view("V2") if is_bfloat16 else padded.numpy()
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "model.lora_config.npy", config[None] if leading_one else config)
    np.save(folder / "model.lora_weights.npy", weights[None] if leading_one else weights)
    return folder


def pieces(folder, size=1 << 20):
    """A folder's adapter as the messages of an upload."""
    for name in UPLOADED_FILES:
        if (folder / name).exists():
            data = (folder / name).read_bytes()
            for start in range(0, max(len(data), 1), size):
                yield adapter_pb2.AdapterFile(name=name, data=data[start : start + size])
