"""transformers' greedy answers, in float32, through the real processes."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from octavo import Client, LocalServer
from tests.support import parity
from tests.support.checkpoints import GPT2, SMOL, TINY, save_tiny, tiny_model
from tests.support.serving import generate_all, random_prompts

FAMILIES = {
    "llama3": ("llama", {
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0,
            "high_freq_factor": 4.0, "original_max_position_embeddings": 64,
        },
    }),
    "llama2": ("llama", {"num_key_value_heads": 6, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 60}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}),
    "qwen3": ("qwen3", {
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0,
            "original_max_position_embeddings": 512,
        },
    }),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 100}),
}  # fmt: skip


def assert_all_cases_match(name, model, prompts, **lengths):
    with LocalServer(name, device="cpu", **parity.SETTINGS) as server:
        is_all_windowed = model.config.model_type == "mistral"
        cases = parity.run_cases(server.address, prompts, is_all_windowed, **lengths)
        for case, sent, completions in cases:
            pairs = zip(sent, completions, strict=True)
            error = max(parity.assert_greedy_match(model, *pair, case) for pair in pairs)
            print(f"{name}, {case}: largest log-probability error {error:.1e}")


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_real_models_match(name):
    prompts = parity.text_prompts(AutoTokenizer.from_pretrained(name))
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    # Their steps are slow. At these lengths every case still arises and outputs cross blocks.
    assert_all_cases_match(name, model, prompts, max_tokens=12, crowd_tokens=40)


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_sharded_checkpoints_match(tmp_path, family):
    model_type, overrides = FAMILIES[family]
    model = tiny_model(model_type, **overrides)
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_all_cases_match(
        tmp_path, model, random_prompts(parity.PROMPT_LENGTHS, TINY["vocab_size"])
    )


def test_the_triton_path_matches_in_the_interpreter(tmp_path, interpreting_workers):
    model = tiny_model("qwen3", use_sliding_window=True, sliding_window=9, max_window_layers=1)
    model.save_pretrained(tmp_path)
    prompts = random_prompts([3, 70], TINY["vocab_size"])
    with LocalServer(tmp_path, device="cpu", **parity.SETTINGS) as server:
        completions = generate_all(server.address, prompts, **parity.OPTIONS | {"max_tokens": 3})
    for prompt, completion in zip(prompts, completions, strict=True):
        parity.assert_greedy_match(model, prompt, completion)


def test_a_seeded_request_draws_the_same_tokens_however_it_is_scheduled(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path))
    prompts = random_prompts([14] * 6 + [100], TINY["vocab_size"])
    options = parity.OPTIONS | {"max_tokens": 70, "temperature": 1.5, "top_k": 20, "top_p": 0.9}
    with (
        LocalServer(tmp_path, device="cpu", **parity.SETTINGS) as server,
        Client(server.address) as client,
    ):
        alone = [client.generate(prompt, seed=2**63 + 7, **options) for prompt in prompts]
        crowded = generate_all(server.address, prompts, seed=2**63 + 7, tenant="cold", **options)
        assert client.status().workers[0].num_preemptions > 0
        others = [client.generate(prompts[0], seed=s, **options) for s in (7, None, None)]
    assert [c.token_ids for c in crowded] == [c.token_ids for c in alone]
    assert len({tuple(c.token_ids) for c in (alone[0], *others)}) == 4

    expected = parity.teacher_forced(model, prompts[0], alone[0].token_ids)
    logprobs = parity.chosen(expected, alone[0].token_ids)
    torch.testing.assert_close(torch.tensor(alone[0].logprobs), logprobs, atol=1e-3, rtol=0)
    ranks = (expected > logprobs[:, None]).sum(dim=1)
    assert 0 < ranks.max() < options["top_k"]
