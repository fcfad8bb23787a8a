"""Every kind of adapter in one batch, within the base model's bfloat16 bound."""

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from octavo import Client
from octavo.bench.shapes import STANDARD_CONFIG
from tests.support import parity
from tests.support.adapter_kinds import LLAMA_KINDS, generate_together, save_kinds
from tests.support.gpu import DEVICE, serve
from tests.support.serving import random_prompts

pytestmark = pytest.mark.gpu

# These are Llama 3.2 1B's layers. The model is small, because peft copies it for each adapter.
CONFIG = STANDARD_CONFIG | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "vocab_size": 16000,
    "tie_word_embeddings": True,
}


@pytest.mark.gpu_check
def test_all_kinds_in_graphs_in_large_steps_and_under_eviction(tmp_path, capfd):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**CONFIG), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype="float32").to(DEVICE)
    references = {None: model, **dict(save_kinds(tmp_path / "adapters", model, LLAMA_KINDS))}

    results = {kind: [] for kind in references}
    settings = {"adapter_dir": str(tmp_path / "adapters"), "kv_blocks": 2048}
    settings |= {"peft_device_cache_percent": 0.03}
    with (
        serve(tmp_path / "base", capfd, max_device_adapters=10, **settings) as address,
        Client(address) as client,
    ):
        for lengths in ([5, 9], [70], [400, 600]):
            prompts = random_prompts(lengths, CONFIG["vocab_size"])
            requests = [(kind, prompt) for prompt in prompts for kind in references]
            completions = generate_together(address, requests, **parity.OPTIONS)
            for (kind, prompt), completion in zip(requests, completions, strict=True):
                results[kind].append((prompt, completion))
        status = client.status().workers[0]
    assert status.adapter_cache.device.num_loads > len(LLAMA_KINDS)
    assert status.peak_step_tokens > 2048

    for kind, exact in references.items():
        pair = parity.with_bfloat16_copy(exact)
        parity.assert_within_bound(pair, kind, *zip(*results[kind], strict=True))
