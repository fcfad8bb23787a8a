"""Mixtures of experts and GLM in bfloat16 with graphs on, with adapters beside the base model."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import gpt_oss, parity
from tests.support.adapter_kinds import generate_together
from tests.support.adapters import save_peft
from tests.support.experts import PARAMETER_KINDS, make_routing_decisive, save_arrays
from tests.support.gpu import DEVICE, serve
from tests.support.serving import random_prompts, worker_status

pytestmark = pytest.mark.gpu

SHARED = {
    "vocab_size": 4000,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "eos_token_id": 2,
}
CONFIGS = {
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 384},
    # These are the published heads. The experts are MXFP4, and no width is a multiple of 128.
    "gpt_oss": {"hidden_size": 960, "intermediate_size": 1440, "num_local_experts": 32}
    | {"num_attention_heads": 16, "head_dim": 64, "max_position_embeddings": 131072},
    "glm": {},
    "glm4": {},
}


@torch.no_grad()
def save_gpt_oss(folder, model):
    for name, parameter in model.named_parameters():
        if name.endswith(("bias", "sinks")):
            parameter.normal_(0, 2.0 if name.endswith("sinks") else 0.1)
    gpt_oss.save_mxfp4(gpt_oss.give_mxfp4_experts(model, -6), folder / "base")
    model.set_experts_implementation("eager")
    exact = model.float().eval()
    return {None: exact, "peft": save_peft(folder / "adapters/peft", exact, **gpt_oss.ADAPTER)}


def save_all(folder, model_type):
    """Saves a model and its adapters, and returns each adapter's float32 reference model."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SHARED | CONFIGS[model_type])
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if has_experts := bool(CONFIGS[model_type]):
        make_routing_decisive(model)
    if model_type == "gpt_oss":
        return save_gpt_oss(folder, model)
    model.save_pretrained(folder / "base")
    options = {"experts_implementation": "eager"} if has_experts else {}
    model = AutoModelForCausalLM.from_pretrained(folder / "base", dtype="float32", **options)
    models, root = {None: model.to(DEVICE)}, folder / "adapters"
    if has_experts:
        models["arrays"] = save_arrays(root / "arrays", model)
    options = PARAMETER_KINDS["parameters"] if has_experts else {"target_modules": "all-linear"}
    return models | {"peft": save_peft(root / "peft", model, **options)}


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(it, marks=[pytest.mark.gpu_check] * (it in ("qwen3_moe", "gpt_oss")))
        for it in CONFIGS
    ],
)
def test_within_the_bfloat16_bound(tmp_path, capfd, model_type):
    models = save_all(tmp_path, model_type)
    results = {kind: [] for kind in models}
    settings = {"kv_blocks": 1024, "max_batch_size": 16, "max_batch_tokens": 3072}
    settings |= {"adapter_dir": str(tmp_path / "adapters")}
    # The rounds use each size of the MoE tiles, in graphs and out of them, with adapters or none.
    rounds = [([None], [5]), ([None], [100, 9, 30]), ([None], [2500])]
    rounds += [(models, [4, 11]), (models, [70]), (models, [900, 20])]
    with serve(tmp_path / "base", capfd, **settings) as address:
        for seed, (kinds, lengths) in enumerate(rounds):
            prompts = random_prompts(lengths, SHARED["vocab_size"], seed)
            requests = [(kind, prompt) for prompt in prompts for kind in kinds]
            completions = generate_together(address, requests, **parity.OPTIONS)
            for (kind, prompt), completion in zip(requests, completions, strict=True):
                results[kind].append((prompt, completion))
        assert worker_status(address).peak_step_tokens > 2048

    for kind, exact in models.items():
        pair = parity.with_bfloat16_copy(exact)
        case = f"{model_type}, {kind or 'base'}"
        parity.assert_within_bound(pair, case, *zip(*results[kind], strict=True))
