"""Windowed models through the real processes: transformers' answers in float32."""

from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from octavo import Client, LocalServer
from tests.support import parity
from tests.support.adapter_kinds import LLAMA_KINDS, generate_together, save_kinds
from tests.support.checkpoints import (
    TINY,
    TINY_GEMMA2,
    TINY_GEMMA3,
    WINDOW,
    narrow_attention,
    tiny_model,
    tiny_uneven_llama,
)
from tests.support.serving import generate_all, random_prompts, wait_until_idle

BLOCK_TOKENS, STEP_TOKENS, VOCAB = 8, 80, TINY["vocab_size"]
OPTIONS = parity.OPTIONS | {"max_tokens": 10}


@dataclass(frozen=True)
class Served:
    model: torch.nn.Module
    address: str
    client: Client

    def generate(self, prompt, **options):
        completion = self.client.generate(prompt, **OPTIONS | options)
        parity.assert_greedy_match(self.model, prompt, completion)
        return completion


@contextmanager
def serving(tmp_path_factory, model, kv_blocks=96, **settings):
    folder = tmp_path_factory.mktemp("windowed")
    model.save_pretrained(folder)
    settings |= {"tokens_per_block": BLOCK_TOKENS, "max_batch_tokens": STEP_TOKENS}
    settings |= {"kv_blocks": kv_blocks, "shared_prefix_attention": "always"}
    with LocalServer(folder, device="cpu", **settings) as server, Client(server.address) as client:
        yield Served(model, server.address, client)
        wait_until_idle(server.address)


@pytest.fixture(scope="module")
def gemma2(tmp_path_factory):
    with serving(tmp_path_factory, tiny_model("gemma2", **TINY_GEMMA2)) as served:
        yield served


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory):
    with serving(tmp_path_factory, tiny_model("gemma3_text", **TINY_GEMMA3)) as served:
        yield served


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    with serving(tmp_path_factory, tiny_model("mistral", sliding_window=WINDOW)) as served:
        yield served


@pytest.fixture(scope="module")
def narrowed(tmp_path_factory):
    """Four groups: two windows and two counts of KV heads. The sinks end within a block."""
    model = narrow_attention(tiny_uneven_llama([1, 6, 6, 1, 1]), [WINDOW, 0] * 2 + [WINDOW], 11)
    settings = {"max_attention_window": f"{WINDOW},0", "sink_tokens": 11}
    with serving(tmp_path_factory, model, **settings) as served:
        yield served


@pytest.fixture(params=["gemma2", "gemma3", "mistral", "narrowed"])
def served(request):
    return request.getfixturevalue(request.param)


def test_answers_match_cold_chunked_and_from_a_reused_prefix(served):
    whole, long, tail = random_prompts([3 * WINDOW, 2 * STEP_TOKENS + 5, 9], VOCAB)
    assert len(whole) <= STEP_TOKENS
    assert served.generate(whole).usage.num_cached_tokens == 0
    assert served.generate(long).usage.num_cached_tokens == 0
    assert served.generate(whole + tail).usage.num_cached_tokens >= len(whole)
    assert served.generate(long[:120] + tail).usage.num_cached_tokens == 120


def test_a_batch_that_shares_a_prefix_decodes_past_three_windows(served):
    prefix, *tails = random_prompts([40, 1, 6, 19], VOCAB, seed=1)
    prompts = [prefix[:3], *(prefix + tail for tail in tails)]
    completions = generate_all(served.address, prompts, **OPTIONS | {"max_tokens": 3 * WINDOW})
    for prompt, completion in zip(prompts, completions, strict=True):
        parity.assert_greedy_match(served.model, prompt, completion)


def test_scored_prompt_tokens_match(served):
    [prompt] = random_prompts([4 * WINDOW], VOCAB, seed=2)
    [scored] = served.generate(prompt, prompt_logprobs=True).sequences
    expected = parity.chosen(
        parity.teacher_forced(served.model, prompt[:1], prompt[1:]), prompt[1:]
    )
    assert scored.prompt_logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_virtual_tokens_are_not_scaled_and_returned_logits_are_capped(gemma2):
    table = np.random.default_rng(0).normal(size=(2, TINY["hidden_size"])).astype(np.float32)
    options = {"embedding_table": table, "generation_logits": True, "max_tokens": 1}
    [sequence] = gemma2.client.generate([VOCAB, VOCAB + 1, 7, 8], **options).sequences
    with torch.inference_mode():
        real = gemma2.model.get_input_embeddings()(torch.tensor([7, 8]))
        logits = gemma2.model(inputs_embeds=torch.cat((torch.tensor(table), real))[None]).logits
    np.testing.assert_allclose(sequence.generation_logits, logits[0, -1:], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("gemma2", ["plain", "vocabulary", "saved-head", "saved-embedding"]),
        ("gemma3", ["dora", "vocabulary-dora"]),
        ("narrowed", ["plain"]),
    ],
)
def test_adapters_match_peft(request, tmp_path, name, kinds):
    served = request.getfixturevalue(name)
    references = dict(save_kinds(tmp_path, served.model, {it: LLAMA_KINDS[it] for it in kinds}))
    for kind in kinds:
        served.client.add_adapter(kind, tmp_path / kind)
    [prompt] = random_prompts([3 * WINDOW], VOCAB, seed=3)
    base, *adapted = generate_together(
        served.address, [(kind, prompt) for kind in (None, *kinds)], **OPTIONS
    )
    for kind, completion in zip(kinds, adapted, strict=True):
        parity.assert_greedy_match(references[kind], prompt, completion, kind)
        assert completion.logprobs != pytest.approx(base.logprobs, abs=1e-2), kind
