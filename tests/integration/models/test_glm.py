"""GLM gives transformers' answers, and peft's with adapters."""

import pytest

from gpu_worker.loading.config import Config
from gpu_worker.models.registry import read_spec
from octavo import Client, LocalServer
from octavo_api.runtime.process import StartupError
from tests.support import parity
from tests.support.adapter_kinds import generate_together
from tests.support.adapters import save_peft
from tests.support.checkpoints import TINY, tiny_model
from tests.support.experts import TINY_GLM, assert_crowd_matches
from tests.support.serving import random_prompts

PROMPTS = random_prompts(parity.PROMPT_LENGTHS, TINY["vocab_size"])
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("glm", {}),
        ("glm", {"partial_rotary_factor": 1.0, "attention_bias": False}),
        ("glm4", {"partial_rotary_factor": 0.75, "rope_parameters": _YARN}),
    ],
)
def test_batched_chunked_and_preempted(tmp_path, model_type, overrides):
    model = tiny_model(model_type, **TINY_GLM, **overrides)
    model.save_pretrained(tmp_path)
    assert_crowd_matches(model, tmp_path)


def test_ranks_share_out_the_fused_projection_and_its_adapter(tmp_path):
    model = tiny_model("glm4", **TINY_GLM)
    model.save_pretrained(tmp_path / "base")
    adapted = save_peft(tmp_path / "a", model, target_modules="all-linear", use_dora=True)
    with (
        LocalServer(tmp_path / "base", device="cpu", tp=2, kv_blocks=64) as server,
        Client(server.address) as client,
    ):
        client.add_adapter("a", tmp_path / "a")
        requests = [(None, PROMPTS[2]), ("a", PROMPTS[2])]
        plain, changed = generate_together(server.address, requests, **parity.OPTIONS)
    parity.assert_greedy_match(model, PROMPTS[2], plain)
    parity.assert_greedy_match(adapted, PROMPTS[2], changed)
    assert changed.logprobs != pytest.approx(plain.logprobs, abs=1e-2)


@pytest.mark.parametrize("share", [0.001, 0.26, 1.5])
def test_a_share_that_makes_no_pairs_is_refused(share):
    with pytest.raises(StartupError, match=f"partial_rotary_factor = {share}"):
        read_spec(Config({"model_type": "glm", "partial_rotary_factor": share}))
