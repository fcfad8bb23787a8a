"""Every kind of option in one batch, on each path that a GPU takes, against the plain CPU path."""

import asyncio

import numpy as np
import pytest
import torch

from octavo import AsyncClient, LocalServer
from octavo.bench.vocabulary import write_tokenizer
from tests.support.checkpoints import TINY, save_tiny
from tests.support.rig import start_rig
from tests.support.serving import random_prompts, worker_status

SETTINGS = {"dtype": "float32", "kv_blocks": 256, "shared_prefix_attention": "always"}


def requests(vocab_size):
    prefix, *own = random_prompts([130, *range(3, 14)], 300)
    table = np.random.default_rng(0).normal(size=(3, TINY["hidden_size"]))
    options = [
        {},
        {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "seed": 1},
        {"temperature": 2, "min_p": 0.1, "top_p_decay": 0.5, "seed": 2, "normalize_logprobs": True},
        {
            "repetition_penalty": 1.5,
            "presence_penalty": 1,
            "frequency_penalty": 1,
            "top_logprobs": 5,
        },
        {"no_repeat_ngram_size": 2, "bad_words": [[7]], "logit_bias": {7: 30, 8: 20}},
        {"beam_width": 3, "min_tokens": 2},
        {"regex": "[a-f]{30}", "temperature": 1, "seed": 3},
    ]
    return [
        *((prefix + own[i], option) for i, option in enumerate(options)),
        (own[7], {"prompt_logprobs": True, "top_logprobs": 2, "generation_logits": True}),
        (own[8], {"position_ids": range(0, 2 * len(own[8]), 2)}),
        ([vocab_size + 2, *own[9], vocab_size], {"embedding_table": table}),
    ]


def run(address):
    async def send():
        async with AsyncClient(address) as client, client.multiplex() as stream:
            sent = requests((await client.model_info()).vocab_size)
            calls = (stream.generate(p, max_tokens=4, logprobs=True, **o) for p, o in sent)
            return await asyncio.gather(*calls)

    return [sequence for result in asyncio.run(send()) for sequence in result.sequences]


def assert_same(address, expected):
    for ours, theirs in zip(run(address), expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)
        assert ours.prompt_logprobs == pytest.approx(theirs.prompt_logprobs, abs=1e-3)
        assert list(map(list, ours.top_logprobs)) == list(map(list, theirs.top_logprobs))
        if theirs.generation_logits is not None:
            np.testing.assert_allclose(ours.generation_logits, theirs.generation_logits, atol=1e-3)
    assert worker_status(address).num_shared_tokens > 0


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("small"), vocab_size=5200, eos_token_id=5199)
    write_tokenizer(folder, 5200)
    return folder


@pytest.fixture(scope="module")
def expected(model):
    settings = SETTINGS | {"shared_prefix_attention": "never"}
    with LocalServer(model, device="cpu", **settings) as server:
        return run(server.address)


def test_padded_steps_of_the_triton_kernels_in_the_interpreter(
    model, expected, interpreting_workers
):
    with start_rig(model, is_padded=True, max_batch_size=16, **SETTINGS) as rig:
        assert_same(rig.address, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_on_a_gpu(model, expected, cuda_graphs, capfd):
    with LocalServer(model, device="cuda", cuda_graphs=cuda_graphs, **SETTINGS) as server:
        assert_same(server.address, expected)
        memory = worker_status(server.address).memory
    assert 0 < memory.gpu_bytes < torch.cuda.mem_get_info()[1]
    assert "compiled after start-up" not in capfd.readouterr().err
