"""MTP layers and EAGLE-3 heads in bfloat16 with graphs on, at the real models' head sizes."""

import pytest
import torch

from tests.gpu.test_deepseek import CONFIGS
from tests.support import families, parity
from tests.support.draft_layers import Eagle3, Mtp
from tests.support.gpu import DEVICE, serve
from tests.support.serving import generate_all, random_prompts, worker_status

pytestmark = pytest.mark.gpu

VOCAB_SIZE = 1024
_SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 512, "intermediate_size": 1024}
_QWEN = _SIZES | {
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "num_attention_heads": 8,
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# With so few heads, MLA packs a sequence's rows.
_DEEPSEEK = CONFIGS["deepseek_v3"] | {
    "num_hidden_layers": 3,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
}
_LLAMA = _SIZES | {
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
SETTINGS = {"kv_blocks": 256, "max_batch_tokens": 256, "max_batch_size": 16, "adapters": False}


def rounded(model):
    """Returns the model with weights that bfloat16 holds exactly."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return model


def qwen(folder):
    return Mtp(rounded(families.qwen3_next(**_QWEN)), folder).model, {"speculation": "mtp"}


def deepseek(folder):
    longer = rounded(families.random_model("deepseek_v3", **_DEEPSEEK))
    return Mtp(longer, folder).model, {"speculation": "mtp"}


def eagle3(folder):
    model = rounded(families.random_model("llama", **_LLAMA))
    model.save_pretrained(folder)
    head = Eagle3(model, "speculators", range(0, VOCAB_SIZE, 16)).save(folder / "head")
    return model, {"speculation": "eagle", "draft_model": str(head)}


@pytest.mark.parametrize("save", [qwen, deepseek, eagle3])
def test_error_with_drafts_is_within_twice_transformers_own(tmp_path, capfd, save):
    model, settings = save(tmp_path)
    prompts = random_prompts([700, 1, 17, 321, *[30] * 8], VOCAB_SIZE)
    with serve(tmp_path, capfd, adaptive_speculation=False, **SETTINGS | settings) as address:
        completions = generate_all(address, prompts, **parity.OPTIONS)
        assert worker_status(address).num_draft_tokens > len(prompts)
    with torch.no_grad():
        models = parity.with_bfloat16_copy(model.to(DEVICE))
    parity.assert_within_bound(models, save.__name__, prompts, completions)
