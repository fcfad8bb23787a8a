"""DeepSeek (MLA and MoE) in bfloat16 with graphs on, at the real models' head sizes."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import parity
from tests.support.deepseek import randomize_choice_biases, yarn
from tests.support.gpu import DEVICE, serve
from tests.support.serving import generate_all, random_prompts, worker_status

pytestmark = pytest.mark.gpu

_SMALL = {
    "vocab_size": 1024,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "moe_intermediate_size": 256,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "n_routed_experts": 32,
    "routed_scaling_factor": 1.0,
    "max_position_embeddings": 4096,
    "rope_parameters": yarn(1.0, 1.0, trained=128),
}
CONFIGS = {
    "deepseek_v2": _SMALL
    | {"num_attention_heads": 16, "q_lora_rank": None, "num_experts_per_tok": 6},
    "deepseek_v3": _SMALL,
    "deepseek_v32": _SMALL | {"index_topk": 256},
}
SETTINGS = {"kv_blocks": 48, "max_batch_tokens": 256, "max_batch_size": 16, "adapters": False}


def save_models(folder, model_type):
    """Saves a random model, and returns transformers' copies in float32 and in bfloat16."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **CONFIGS[model_type])
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config)
    randomize_choice_biases(model, 0.05)
    model.bfloat16().save_pretrained(folder)
    return [
        AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE)
        for dtype in ("float32", "bfloat16")
    ]


@pytest.mark.parametrize(
    "model_type",
    [pytest.param("deepseek_v2", marks=pytest.mark.gpu_check), "deepseek_v3", "deepseek_v32"],
)
def test_error_is_within_twice_transformers_own(tmp_path, capfd, model_type):
    """The bound is on all cases together: a rounding that swaps an expert is rare, and large."""
    models = save_models(tmp_path, model_type)
    (long,) = random_prompts([700], _SMALL["vocab_size"])
    # These all start in the pool, and outgrow it.
    crowd = random_prompts([30] * 16, _SMALL["vocab_size"], seed=1)
    batches = [[long], [long[:600] + crowd[0][:9], long[:1], long[5:22], long[9:330]], crowd]
    prompts, completions = [], []
    with serve(tmp_path, capfd, **SETTINGS) as address:
        for batch in batches:
            prompts += batch
            # As another tenant, the crowd does not wait for the first prompt's next turn.
            tenant = "crowd" if batch is crowd else ""
            options = parity.OPTIONS | {"max_draft_tokens": 0 if batch is crowd else None}
            completions += generate_all(address, batch, tenant=tenant, **options)
        assert worker_status(address).num_preemptions > 0
    assert completions[1].usage.num_cached_tokens == 600
    parity.assert_within_bound(models, model_type, prompts, completions)
