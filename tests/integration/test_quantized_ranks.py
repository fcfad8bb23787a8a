"""Quantised weights, a quantised cache and streaming, all on ranks."""

import pytest

from tests.support.checkpoints import save_tiny
from tests.support.in_process import Engine
from tests.support.programs import start_local_server
from tests.support.serving import generate_all, random_prompts

SETTINGS = {"quantization": "int8", "kv_dtype": "int8", "kv_blocks": 64, "dtype": "float32"}
OPTIONS = {"max_tokens": 12, "ignore_eos": True, "logprobs": True}


def test_two_ranks_give_the_tokens_of_one(tmp_path):
    folder, prompts = save_tiny(tmp_path), random_prompts([5, 17, 40], 320)
    alone = Engine(folder, **SETTINGS, device="cpu").generate_all([(p, OPTIONS) for p in prompts])
    with start_local_server(folder, **SETTINGS, tp=2, gpu_weights_percent=0.5) as server:
        answers = generate_all(server.address, prompts, **OPTIONS)
    for answer, expected in zip(answers, alone, strict=True):
        assert answer.token_ids == expected.token_ids
        assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
