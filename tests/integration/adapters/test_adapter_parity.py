"""peft's answers in float32, for every kind of adapter in one batch with base requests."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from octavo import Client, LocalServer
from octavo_api.runtime.resources import free_memory
from tests.support import parity
from tests.support.adapter_kinds import (
    GPT2_KINDS,
    INVOCATION,
    LLAMA_KINDS,
    generate_together,
    save_kinds,
    trainer_kinds,
)
from tests.support.checkpoints import SMOL, TINY, tiny_model
from tests.support.serving import gathering, generate_all, random_prompts, wait_until_idle


def assert_kinds_match(name, model, kinds, prompts, folder, max_tokens=8, **settings):
    references = {None: model, **dict(save_kinds(folder, model, kinds))}
    requests = [(kind, prompt) for prompt in prompts for kind in references]
    with LocalServer(name, device="cpu", **settings) as server, Client(server.address) as client:
        for kind in kinds:
            client.add_adapter(kind, folder / kind)
        # Loaded beforehand, so that they all start together.
        generate_together(server.address, [(kind, [5]) for kind in kinds], max_tokens=1)
        before = client.status().workers[0].num_steps
        options = parity.OPTIONS | {"max_tokens": max_tokens}
        with gathering(server, len(requests)):
            completions = generate_together(server.address, requests, **options)
        assert client.status().workers[0].num_steps - before < 2 * max_tokens + 8
        wait_until_idle(server.address)
    for (kind, prompt), completion in zip(requests, completions, strict=True):
        error = parity.assert_greedy_match(references[kind], prompt, completion, kind)
        print(f"{kind}: largest log-probability error {error:.1e}")
        if kind:
            assert completion.logprobs != pytest.approx(completions[0].logprobs, abs=1e-2), kind


@pytest.mark.parametrize(
    ("model_type", "overrides", "kinds"),
    [
        ("llama", {"tie_word_embeddings": True}, LLAMA_KINDS),
        ("qwen2", {}, LLAMA_KINDS),
        ("gpt2", {}, GPT2_KINDS),
    ],
    ids=["tied llama", "qwen2, with biases", "gpt2"],
)
def test_tiny_models(tmp_path, model_type, overrides, kinds):
    model = tiny_model(model_type, **overrides)
    model.save_pretrained(tmp_path / "base")
    prompts = random_prompts([40, 3], TINY["vocab_size"] - 20)
    settings = {}
    if kinds is LLAMA_KINDS:
        prompts[0][21:24] = INVOCATION
        prompts[1] = INVOCATION
        kinds = kinds | trainer_kinds(TINY["vocab_size"], prompts[0][30])
        settings = {"adapter_extra_vocab_size": 8}
    assert_kinds_match(tmp_path / "base", model, kinds, prompts, tmp_path, **settings)


def test_an_adapter_loads_into_pages_that_held_kv(tmp_path):
    model = tiny_model(head_dim=512)
    model.save_pretrained(tmp_path / "base")
    ((kind, adapted),) = save_kinds(tmp_path, model, {"rslora": LLAMA_KINDS["rslora"]})
    small = {"kv_memory_fraction": 0.001, "peft_num_device_module_layer": 128, "max_model_len": 128}
    small["kv_host_bytes"] = free_memory() // 400
    with (
        LocalServer(tmp_path / "base", device="cpu", **small) as server,
        Client(server.address) as client,
    ):
        before = client.status().workers[0].num_blocks
        prompts = random_prompts([100] * (before // 6), TINY["vocab_size"])
        options = parity.OPTIONS | {"max_tokens": 2}
        first = generate_all(server.address, prompts, **options)
        assert client.status().workers[0].num_cached_blocks > 0.95 * before
        client.add_adapter(kind, tmp_path / kind)
        completion = client.generate(prompts[0], adapter=kind, **parity.OPTIONS)
        assert client.status().workers[0].num_blocks < before
        again = generate_all(server.address, prompts, **options)
        last = client.generate(prompts[1], adapter=kind, **parity.OPTIONS)
    parity.assert_greedy_match(adapted, prompts[0], completion, kind)
    parity.assert_greedy_match(adapted, prompts[1], last, kind)
    for one, other in zip(first, again, strict=True):
        assert other.usage.num_cached_tokens >= 96
        assert other.logprobs == pytest.approx(one.logprobs, abs=1e-4)


def test_a_real_model(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    kinds = {kind: LLAMA_KINDS[kind] for kind in ("rslora", "dora", "vocabulary", "saved-head")}
    prompts = parity.text_prompts(AutoTokenizer.from_pretrained(SMOL))[2:3]
    assert_kinds_match(SMOL, model, kinds, prompts, tmp_path)


def test_the_triton_path_in_the_interpreter(tmp_path, interpreting_workers):
    model = tiny_model(num_hidden_layers=1, attention_bias=True)
    model.save_pretrained(tmp_path / "base")
    kinds = {kind: LLAMA_KINDS[kind] for kind in ("dora", "vocabulary")}
    assert_kinds_match(tmp_path / "base", model, kinds, [[7, 8, 9]], tmp_path, max_tokens=2)
