"""In bfloat16 with graphs on, our error against float32 is within twice transformers' own."""

import pytest
import torch
from huggingface_hub import constants, try_to_load_from_cache
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from octavo.bench.shapes import STANDARD_CONFIG
from tests.support import parity
from tests.support.checkpoints import SMOL
from tests.support.gpu import DEVICE, serve
from tests.support.serving import generate_all, random_prompts, worker_status

pytestmark = pytest.mark.gpu

LLAMA_3B = STANDARD_CONFIG | {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "tie_word_embeddings": True,
}
LLAMA_8B_LAYERS = STANDARD_CONFIG | {"num_hidden_layers": 4, "vocab_size": 16000}


@pytest.fixture
def smol():
    if constants.HF_HUB_OFFLINE and not try_to_load_from_cache(SMOL, "model.safetensors"):
        pytest.skip(f"{SMOL} is not in the cache, and the hub is offline")
    return SMOL


def save_random(folder, config):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**config), dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")


def load_models(name):
    return [
        AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(DEVICE)
        for dtype in ("float32", "bfloat16")
    ]


def check_model(name, prompts, capfd, **settings):
    models = load_models(name)
    with serve(name, capfd, **parity.SETTINGS | settings) as address:
        cases = list(parity.run_cases(address, prompts))
    # These make steps too large for a graph, wide batches, and contexts long enough to split.
    lengths = [3000, 1500, *range(20, 420, 20)]
    large = [(prompts[-1] * 21)[i:][:length] for i, length in enumerate(lengths)]
    with serve(name, capfd, kv_blocks=2048, **settings) as address:
        cases.append(("large", large, generate_all(address, large, **parity.OPTIONS)))
        # Each of two prefixes is long enough, and has enough readers, for cascade attention.
        related = [large[i % 2][:1400] + large[2 + i % 20] for i in range(80)]
        completions = generate_all(address, related, **parity.OPTIONS)
        cases.append(("wide", related[::5], completions[::5]))
        assert worker_status(address).num_shared_tokens > 0
    for case in cases:
        parity.assert_within_bound(models, *case)


@pytest.mark.parametrize(
    ("config", "adapters"),
    [
        pytest.param(LLAMA_3B, True, id="3b"),
        pytest.param(LLAMA_8B_LAYERS, False, id="8b-layers", marks=pytest.mark.gpu_check),
    ],
)
def test_random_weights_of_a_real_shape(tmp_path, capfd, config, adapters):
    save_random(tmp_path, config)
    prompts = random_prompts(parity.PROMPT_LENGTHS, config["vocab_size"])
    check_model(tmp_path, prompts, capfd, adapters=adapters)


def test_real_weights(capfd, smol):
    check_model(smol, parity.text_prompts(AutoTokenizer.from_pretrained(smol)), capfd)


def check_drafts(name, prompts, capfd):
    """Each round after the first is drafted from the earlier ones, until rounding parts them."""
    models, options = load_models(name), parity.OPTIONS | {"max_tokens": 64, "metrics": True}
    ways = {
        "one pack": {"min_draft_tokens": 4, "max_draft_tokens": 4},
        "several packs": {"min_draft_tokens": 31},
        "chosen": {},
    }
    with serve(name, capfd, kv_blocks=2048, adapters=False, speculation="auto") as address:
        generate_all(address, prompts, **options)
        rounds = {it: generate_all(address, prompts, **options | way) for it, way in ways.items()}
    for case, completions in rounds.items():
        parity.assert_within_bound(models, case, prompts, completions)
        assert sum(it.metrics.num_accepted_draft_tokens for it in completions) > len(prompts), case


@pytest.mark.gpu_check
def test_random_weights_with_drafts(tmp_path, capfd):
    save_random(tmp_path, LLAMA_8B_LAYERS)
    long, *short = random_prompts([3000, *range(20, 420, 50)], LLAMA_8B_LAYERS["vocab_size"])
    # Five of them share a prefix that is long enough for cascade attention.
    check_drafts(tmp_path, [long, *(long[:2800] + it for it in short[:4]), *short], capfd)


def test_real_weights_with_drafts(capfd, smol):
    check_drafts(smol, parity.text_prompts(AutoTokenizer.from_pretrained(smol)), capfd)
