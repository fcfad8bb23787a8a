"""Tiny mixtures of experts, and adapters for them in each form that people have."""

import copy
import json

import torch
from safetensors.torch import save_file

from tests.support import parity
from tests.support.adapters import save_peft, save_trtllm
from tests.support.checkpoints import WINDOW
from tests.support.in_process import Engine
from tests.support.quantized import load_modules
from tests.support.serving import random_prompts

TINY_MIXTRAL = {"num_local_experts": 5, "num_experts_per_tok": 2}
# Only layers 1 and 5 have experts.
TINY_QWEN3_MOE = {
    "num_hidden_layers": 6,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [3],
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "attention_bias": True,
    "use_sliding_window": True,
    "sliding_window": WINDOW,
}
TINY_GLM = {"pad_token_id": 0}

_BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PARAMETER_KINDS = {
    "parameters": {"target_modules": ["q_proj"], "target_parameters": [*_BOTH, "mlp.gate.weight"]},
    "gate-up": {"target_modules": [], "target_parameters": _BOTH[:1], "dtype": torch.bfloat16},
    "last-down": {
        "target_modules": [],
        "target_parameters": ["layers.1.mlp.experts.down_proj", "gate.weight"],
        "rank_pattern": {"down_proj": 19, "gate.weight": 2},
        "alpha_pattern": {"experts.down_proj": 3},
        "use_rslora": True,
    },
    "attention": {"target_modules": ["v_proj"]},
}
# Each projection's names before transformers 5, and its id in TensorRT-LLM.
_PROJECTIONS = (("w1", "gate_proj", 13), ("w3", "up_proj", 15), ("w2", "down_proj", 14))


def assert_crowd_matches(model, folder):
    """Batched, chunked and preempted."""
    engine = Engine(folder, device="cpu", kv_blocks=10, tokens_per_block=16, max_batch_tokens=64)
    prompts = random_prompts([70, *range(6, 13)], model.config.vocab_size)
    completions = engine.generate_all([(prompt, parity.OPTIONS) for prompt in prompts])
    assert engine.planner.num_preemptions > 0
    for prompt, completion in zip(prompts, completions, strict=True):
        parity.assert_greedy_match(model, prompt, completion)


@torch.no_grad()
def dequantized(model, folder, **settings):
    """Returns a copy of transformers' model with the weights that a worker makes of the folder."""
    copied = copy.deepcopy(model)
    for name, target in load_modules(folder, **settings).items():
        if not target.layer.num_experts:
            copied.get_parameter(f"{name}.weight").copy_(target.matrix())
        elif not name.endswith(".gate_proj"):
            stacked = copied.get_parameter(name.replace(".up_proj", ".gate_up_proj"))
            stacked.copy_(target.layer.matrix().view_as(stacked))
    return copied


def save_every_kind(root, model):
    """Returns by name the model that each folder under `root` stands for."""
    old_names = [it[model.config.model_type != "mixtral"] for it in _PROJECTIONS]
    # peft turns these into target_parameters, and doubles the rank of gate_up_proj.
    kinds = PARAMETER_KINDS | {"modules": {"target_modules": [*old_names, "gate", "o_proj"]}}
    models = {
        name: save_peft(root / name, model, seed, **copy.deepcopy(options))
        for seed, (name, options) in enumerate(kinds.items())
    }
    models["apart"] = save_apart(root / "apart", model)
    models["uneven"] = save_apart(root / "uneven", model, is_uneven=True)
    models["trtllm"] = save_arrays(root / "trtllm", model)
    return models


def _matrices(model):
    """Yields (layer, projection or None for the router, a view of the weight)."""
    for index, layer in enumerate(model.model.layers):
        if experts := getattr(layer.mlp, "experts", None):
            weights = (*experts.gate_up_proj.data.chunk(2, dim=1), experts.down_proj.data)
            yield from ((index, *it) for it in zip(_PROJECTIONS, weights, strict=True))
            yield index, None, layer.mlp.gate.weight.data


def _merge_random(weight, rank, scale):
    """Changes the weight, [..., outputs, inputs], and returns the A and B that do so."""
    *experts, outputs, inputs = weight.shape
    a = torch.randn(*experts, rank, inputs) * float(weight.std())
    b = torch.randn(*experts, outputs, rank) * 0.2
    weight += (scale * b @ a).to(weight)
    return a, b


def save_apart(folder, model, is_uneven=False):
    """Saves an adapter as peft did for transformers 4. Uneven experts differ in rank and scale."""
    torch.manual_seed(7)
    merged, tensors = copy.deepcopy(model), {}
    is_mixtral = model.config.model_type == "mixtral"
    for layer, projection, weight in _matrices(merged):
        block = (
            f"base_model.model.model.layers.{layer}.{'block_sparse_moe' if is_mixtral else 'mlp'}"
        )
        modules = {"gate": weight}
        if projection:
            modules = {
                f"experts.{n}.{projection[not is_mixtral]}": it for n, it in enumerate(weight)
            }
        for name, own in modules.items():
            if is_uneven and ".2." in name:
                continue
            rank = 7 if is_uneven and ".1." in name else 4
            a, b = _merge_random(own, rank, 8 / rank)
            tensors |= {f"{block}.{name}.lora_A.weight": a, f"{block}.{name}.lora_B.weight": b}
    names = ["gate", *(it[not is_mixtral] for it in _PROJECTIONS)]
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": names}
    if is_uneven:
        config |= {"rank_pattern": {r"experts\.1\.\w+": 7}, "exclude_modules": r".*experts\.2\..*"}
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


def save_arrays(folder, model):
    torch.manual_seed(8)
    merged, rows = copy.deepcopy(model), []
    for layer, projection, weight in _matrices(merged):
        a, b = _merge_random(weight, 3, 1)
        # A row's rank is read from the first axis, and its values in order.
        rows.append((projection[2] if projection else 16, layer, a.view(3, -1), b, None))
    save_trtllm(folder, rows)
    return merged


@torch.no_grad()
def make_routing_decisive(model):
    """Rounding would swap near ties, at other tokens for us than for transformers.

    So each token's embedding has k large values, which the routers read in orders of their own.
    """
    count, k = model.config.num_experts, model.config.num_experts_per_tok
    embedding = model.model.embed_tokens.weight.normal_(0, 0.5)
    places = torch.rand(len(embedding), count, device=embedding.device).topk(k).indices
    embedding.scatter_(1, places, torch.empty(places.shape).uniform_(11, 12).to(embedding))
    for layer in model.model.layers:
        router = getattr(layer.mlp, "router", None) or layer.mlp.gate
        router.weight[torch.randperm(count), torch.arange(count)] += 1
        layer.mlp.experts.down_proj *= 4  # Those values would otherwise drown the experts.
