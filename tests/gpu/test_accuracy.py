"""In bfloat16 with graphs on, our error against float32 is within twice transformers' own."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from octavo import LocalServer
from octavo.bench.workloads import STANDARD_CONFIG
from tests.support import parity
from tests.support.checkpoints import SMOL
from tests.support.serving import generate_all, random_prompts, worker_status

pytestmark = pytest.mark.gpu

LLAMA_3B = STANDARD_CONFIG | {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "tie_word_embeddings": True,
}


def check_model(name, prompts, capfd):
    # cuDNN would compile again for every length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    models = [
        AutoModelForCausalLM.from_pretrained(name, dtype=dtype).cuda()
        for dtype in ("float32", "bfloat16")
    ]
    with LocalServer(name, device="cuda", dtype="bfloat16", **parity.SETTINGS) as server:
        cases = list(parity.run_cases(server.address, prompts))
    # Steps too large for a graph, wide batches, and contexts long enough to split.
    lengths = [3000, 1500, *range(20, 420, 20)]
    large = [(prompts[-1] * 21)[i:][:length] for i, length in enumerate(lengths)]
    with LocalServer(name, device="cuda", dtype="bfloat16", kv_blocks=2048) as server:
        cases.append(("large", large, generate_all(server.address, large, **parity.OPTIONS)))
        # Two prefixes, each long enough and with enough readers for sharing to be chosen.
        related = [large[i % 2][:1400] + large[2 + i % 20] for i in range(80)]
        completions = generate_all(server.address, related, **parity.OPTIONS)
        cases.append(("wide", related[::5], completions[::5]))
        assert worker_status(server.address).num_shared_tokens > 0
    log = capfd.readouterr().err
    assert log.count("step shapes") == 2
    assert "compiled after start-up" not in log
    with capfd.disabled():
        for case in cases:
            parity.assert_within_bound(models, *case)


def test_random_weights_of_a_real_shape(tmp_path, capfd):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_3B), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="2GB")
    check_model(tmp_path, random_prompts(parity.PROMPT_LENGTHS, LLAMA_3B["vocab_size"]), capfd)


def test_real_weights(capfd):
    check_model(SMOL, parity.text_prompts(AutoTokenizer.from_pretrained(SMOL)), capfd)
