"""peft's answers in float32, for every kind of adapter in one batch with base requests."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from octavo import Client, LocalServer
from tests.support import parity
from tests.support.adapter_kinds import GPT2_KINDS, LLAMA_KINDS, generate_together, save_kinds
from tests.support.checkpoints import SMOL, TINY, tiny_model
from tests.support.serving import gathering, random_prompts, wait_until_idle


def assert_kinds_match(name, model, kinds, prompts, folder, max_tokens=8):
    references = {None: model, **dict(save_kinds(folder, model, kinds))}
    requests = [(kind, prompt) for prompt in prompts for kind in references]
    with LocalServer(name, device="cpu") as server, Client(server.address) as client:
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
    prompts = random_prompts([40, 3], TINY["vocab_size"])
    assert_kinds_match(tmp_path / "base", model, kinds, prompts, tmp_path)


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
