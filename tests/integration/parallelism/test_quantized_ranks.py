"""Quantised weights, a quantised cache and streaming, all on ranks."""

import numpy as np

from tests.support.checkpoints import save_tiny
from tests.support.in_process import Engine
from tests.support.programs import start_local_server
from tests.support.serving import generate_all, random_prompts

SETTINGS = {"quantization": "int8", "kv_blocks": 64, "dtype": "float32"}
OPTIONS = {"max_tokens": 12, "ignore_eos": True, "logprobs": True}
LENGTHS = [5, 17, 40, 1, 2, 3, 4, 6, 7]


def errors(folder, **settings):
    """For each prompt, how far the log-probabilities of two ranks are from those of one."""
    save_tiny(folder)
    prompts, settings = random_prompts(LENGTHS, 320), SETTINGS | settings
    alone = Engine(folder, **settings, device="cpu").generate_all([(p, OPTIONS) for p in prompts])
    with start_local_server(folder, **settings, tp=2, gpu_weights_percent=0.5) as server:
        answers = generate_all(server.address, prompts, **OPTIONS)
    assert [it.token_ids for it in answers] == [it.token_ids for it in alone]
    return [
        np.abs(np.subtract(answer.logprobs, expected.logprobs)).max()
        for answer, expected in zip(answers, alone, strict=True)
    ]


def test_two_ranks_give_the_tokens_of_one(tmp_path):
    assert np.max(errors(tmp_path)) < 1e-3


def test_two_ranks_round_the_cache_as_one_does(tmp_path):
    """Ranks sum in another order, so a value on the edge between two codes may go either way.

    That moves all that follows it in its sequence, and which sequences have one depends on the CPU.
    """
    ordered = np.sort(errors(tmp_path, kv_dtype="int8"))
    assert ordered[-4] < 1e-3 and ordered[-1] < 1e-2
