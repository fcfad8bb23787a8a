"""What computing attention in FP8 adds to the error of an FP8 cache, at 128k tokens."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from octavo import Client
from octavo.bench.shapes import STANDARD_CONFIG
from tests.support.gpu import DEVICE, serve
from tests.support.serving import random_prompts

pytestmark = pytest.mark.gpu

NUM_TOKENS, NUM_COMPARED = 131_000, 4096
CONFIG = STANDARD_CONFIG | {
    "num_hidden_layers": 2,
    "intermediate_size": 2048,
    "vocab_size": 8192,
    "max_position_embeddings": 131_072,
}


def test_fp8_matmuls_at_most_double_the_error_of_an_fp8_cache(tmp_path, capfd):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**CONFIG), dtype=torch.bfloat16)
    # Random attention would average the whole context to nothing. A trained model's is sharper.
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= 2
    model.save_pretrained(tmp_path)
    (prompt,) = random_prompts([NUM_TOKENS], CONFIG["vocab_size"])

    def score(tokens_per_block, **settings):
        blocks = {"tokens_per_block": tokens_per_block, "kv_blocks": 140_000 // tokens_per_block}
        with (
            serve(tmp_path, capfd, adapters=False, **blocks, **settings) as address,
            Client(address) as client,
        ):
            completion = client.generate(prompt, max_tokens=1, prompt_logprobs=True)
        return np.array(completion.prompt_logprobs[-NUM_COMPARED:])

    unquantized = score(16)
    # Blocks of 128 tokens are served by the general kernel, which computes in 16 bits.
    of_cache, of_matmuls = (
        np.abs(score(size, kv_dtype="fp8") - unquantized).mean() for size in (128, 16)
    )
    print(f"mean error: {of_cache:.4f} from the cache, and {of_matmuls:.4f} with FP8 matmuls")
    assert 0 < of_matmuls <= 2 * of_cache
