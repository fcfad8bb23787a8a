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
from tests.support.serving import generate_all, random_prompts, wait_until_idle, worker_status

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
def serving(tmp_path_factory, model, **settings):
    folder = tmp_path_factory.mktemp("windowed")
    model.save_pretrained(folder)
    settings |= {"tokens_per_block": BLOCK_TOKENS, "max_batch_tokens": STEP_TOKENS}
    settings |= {"shared_prefix_attention": "always"}
    with LocalServer(folder, device="cpu", **settings) as server, Client(server.address) as client:
        yield Served(model, server.address, client)
        wait_until_idle(server.address)


@pytest.fixture(scope="module")
def gemma2(tmp_path_factory):
    with serving(tmp_path_factory, tiny_model("gemma2", **TINY_GEMMA2), kv_blocks=96) as served:
        yield served


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory):
    """Its windowed pool is far smaller than its full one."""
    model = tiny_model("gemma3_text", **TINY_GEMMA3)
    with serving(tmp_path_factory, model, kv_max_tokens=2048, max_batch_size=5) as served:
        yield served


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    model = tiny_model("mistral", sliding_window=WINDOW)
    with serving(tmp_path_factory, model, kv_blocks=40) as served:
        yield served


@pytest.fixture(scope="module")
def narrowed(tmp_path_factory):
    """Four groups: two windows and two counts of KV heads. The sinks end within a block."""
    model = narrow_attention(tiny_uneven_llama([1, 6, 6, 1, 1]), [WINDOW, 0] * 2 + [WINDOW], 11)
    settings = {"max_attention_window": f"{WINDOW},0", "sink_tokens": 11, "kv_blocks": 96}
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


def test_a_decoding_sequence_holds_only_what_its_window_needs(served):
    wait_until_idle(served.address)
    idle = worker_status(served.address).kv_cache
    groups = [it for it in served.client.model_info().cache_groups if it.window_tokens]
    before = served.client.stats()
    [prompt] = random_prompts([3 * WINDOW], VOCAB, seed=4)
    served.generate(prompt, max_tokens=3 * WINDOW, max_draft_tokens=0)
    steps = served.client.stats(before[-1].iteration if before else 0)
    # The first decodes overlap the prompt's step, which holds all its blocks.
    free = [it.kv_cache.num_free_blocks_per_window_size[WINDOW] for it in steps[2:]]
    assert len(free) > 2 * WINDOW
    # A window straddles one more block than it fills.
    needed = sum(-(-it.sink_tokens // BLOCK_TOKENS) + WINDOW // BLOCK_TOKENS + 1 for it in groups)
    assert idle.num_free_blocks_per_window_size[WINDOW] - min(free) == needed


@pytest.mark.parametrize("name", ["mistral", "gemma3"])
def test_a_context_far_longer_than_the_pool_is_served_and_reused(request, name):
    served = request.getfixturevalue(name)
    wait_until_idle(served.address)
    num_blocks = worker_status(served.address).kv_cache.num_free_blocks_per_window_size[WINDOW]
    prompt, tail = random_prompts([3 * num_blocks * BLOCK_TOKENS, 5], VOCAB, seed=5)
    turn = prompt + served.generate(prompt).token_ids
    assert served.generate(turn + tail).usage.num_cached_tokens >= len(prompt) + BLOCK_TOKENS
    # The blocks for a window that early are gone.
    assert served.generate(prompt[:100] + tail).usage.num_cached_tokens == 0


def test_the_least_pool_serves_a_crowd_of_long_contexts(tmp_path_factory):
    model = narrow_attention(tiny_model(), [13, 13], sinks=3)
    settings = {"max_attention_window": "13", "sink_tokens": 3, "kv_blocks": 2 + 1 + 3}
    prompts = random_prompts([300, 5, 47, 120], VOCAB, seed=6)
    with serving(tmp_path_factory, model, **settings) as served:
        completions = generate_all(served.address, prompts, **OPTIONS | {"max_tokens": 40})
    for prompt, completion in zip(prompts, completions, strict=True):
        parity.assert_greedy_match(model, prompt, completion)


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
