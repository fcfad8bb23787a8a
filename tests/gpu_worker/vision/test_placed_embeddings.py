"""A caller's own embeddings and rotations, through the real planner and runner."""

import numpy as np
import pytest
import torch

from tests.support import parity
from tests.support.checkpoints import TINY, tiny_model
from tests.support.in_process import Engine
from tests.support.serving import random_prompts
from tests.support.vision import chat, png, tiny_vision_model

VOCAB = TINY["vocab_size"]
OPTIONS = {"max_tokens": 40, "ignore_eos": True}
(PROMPT,) = random_prompts([90], VOCAB)
ITEMS = {"multimodal_positions": [20, 50], "multimodal_lengths": [30, 7]}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model, folder = tiny_model(), tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder)
    return model, folder


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    reference = tiny_vision_model("qwen2_vl")
    return reference, reference.save(tmp_path_factory.mktemp("qwen"))


def rows(seed):
    return np.random.default_rng(seed).normal(size=(37, TINY["hidden_size"])).astype(np.float32)


def assert_placed(model, own_rows, completion):
    def place(module, inputs, output):
        output[0, 20:57] = torch.from_numpy(own_rows)

    with model.get_input_embeddings().register_forward_hook(place):
        parity.assert_greedy_match(model, PROMPT, completion)


def test_rows_take_their_places_in_chunks_and_under_preemption(llama):
    model, folder = llama
    engine = Engine(folder, kv_blocks=13, tokens_per_block=16, max_batch_tokens=24)
    requests = [(PROMPT, OPTIONS | ITEMS | {"multimodal_embedding": rows(i)}) for i in range(3)]
    # With no positions, as TensorRT-LLM's callers may send it.
    marked = [*PROMPT[:20], *[VOCAB + 1] * 37, *PROMPT[57:]]
    requests.append((marked, OPTIONS | {"multimodal_embedding": rows(3)}))
    for seed, completion in enumerate(engine.generate_all(requests)):
        assert_placed(model, rows(seed), completion)
    assert engine.planner.num_preemptions > 0


def test_a_hash_joins_the_rows_and_never_stands_for_them(llama):
    model, folder = llama
    engine = Engine(folder, tokens_per_block=16)

    def num_cached(own_rows, second_hash):
        hashes = [[-7] * 8, second_hash]
        options = OPTIONS | ITEMS | {"multimodal_embedding": own_rows, "multimodal_hashes": hashes}
        assert_placed(model, own_rows, completion := engine.generate(PROMPT, **options))
        return completion.usage.num_cached_tokens

    changed = rows(0)
    changed[15, 0] += 1
    assert num_cached(rows(0), [1] * 8) == 0
    assert num_cached(rows(0), b"\0\0\0\1" * 8) == 89
    assert num_cached(changed, [1] * 8) == 32
    assert num_cached(rows(0), [2] * 8) == 48
    assert engine.generate(PROMPT, **OPTIONS).usage.num_cached_tokens == 16


def test_given_rotations_are_transformers(qwen):
    reference, folder = qwen
    engine = Engine(folder, kv_blocks=14, tokens_per_block=16, max_batch_tokens=24)
    chats = [chat(f"{i}: ", png(50, 40 + i, i), " and ", png(20, 60, i), "?") for i in range(4)]
    requests = [reference.own_inputs(messages) for messages in chats]
    # Flat, and with a row for every position of a long context.
    table = requests[0][1]["mrope_rotary_cos_sin"]
    requests[0][1]["mrope_rotary_cos_sin"] = np.pad(table.ravel(), (0, 1 << 23))
    requests.append((reference.read(chat("Plain")), {}))
    options = OPTIONS | {"max_tokens": 50}
    completions = engine.generate_all([(ids, options | own) for ids, own in requests])
    for (ids, _), completion in zip(requests, completions, strict=True):
        parity.assert_greedy_match(reference, ids, completion)
    assert engine.planner.num_preemptions > 0


def test_rotations_and_their_delta_name_the_blocks(qwen):
    reference, folder = qwen
    engine = Engine(folder, tokens_per_block=16)
    ids, own = reference.own_inputs(chat(png(60, 60), "What is in it?"))
    table = own["mrope_rotary_cos_sin"].copy()
    table[40] *= -1
    first = engine.generate(ids, **OPTIONS | own)
    assert engine.generate(ids, **OPTIONS | own).usage.num_cached_tokens >= len(ids) // 16 * 16
    turned = engine.generate(ids, **OPTIONS | own | {"mrope_rotary_cos_sin": table})
    assert turned.usage.num_cached_tokens == 32

    # Another delta gives the output other KV, even where its tokens are the same.
    forced = OPTIONS | own | {"logit_bias": {9: 100}}
    hashes = []
    for delta in (own["mrope_position_deltas"], 5):
        index = engine.planner.kv.pools[0].index
        before = set(index.hashes)
        result = engine.generate(ids, **forced | {"mrope_position_deltas": delta})
        assert result.token_ids == [9] * 40 != first.token_ids
        hashes.append(set(index.hashes) - before)
    assert len(hashes[0]) == len(hashes[1]) >= 2
