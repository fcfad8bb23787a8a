"""Speculative decoding on several ranks, against plain decoding on one and against transformers."""

import pytest

from tests.support import parity
from tests.support.drafters import (
    METHODS,
    PROMPTS,
    assert_same,
    make_drafters,
    num_accepted,
    varied_requests,
)
from tests.support.forked import forked_server
from tests.support.in_process import Engine
from tests.support.serving import generate_each, wait_until_idle

SMALL = {"tokens_per_block": 4, "kv_blocks": 24, "max_batch_tokens": 32, "max_batch_size": 6}
# Between them these sample, repeat themselves, and edit the logits on rank 0 alone.
CASES = ("greedy", "few tokens", "sampled", "grammar")
REQUESTS = [(prompt, own | {"max_tokens": 22}) for prompt, own in map(varied_requests().get, CASES)]


@pytest.fixture(scope="module")
def drafters(tmp_path_factory):
    return make_drafters(tmp_path_factory.mktemp("drafters"))


@pytest.fixture(scope="module")
def plain_answers(drafters):
    return Engine(drafters.base, has_tokenizer=True, device="cpu").generate_all(REQUESTS)


@pytest.mark.parametrize(
    ("method", "tp", "pp"),
    [*((method, 2, 1) for method in METHODS), ("ngram", 1, 2), ("suffix", 2, 1), ("auto", 1, 2)],
)
def test_drafts_change_no_answer(drafters, plain_answers, method, tp, pp):
    settings = drafters.settings(method) | SMALL | {"tp": tp, "pp": pp, "adapters": False}
    settings |= {"shared_prefix_attention": "always", "kv_host_bytes": 1 << 20}
    if method == "draft-model":
        settings["draft_model"] = str(drafters.base)
    requests = [(prompt, own | {"logprobs": True, "metrics": True}) for prompt, own in REQUESTS]
    with forked_server(drafters.base, settings, {"adaptive_speculation": False}) as address:
        answers = generate_each(address, requests)
        wait_until_idle(address)
    for name, drafted, plain in zip(CASES, answers, plain_answers, strict=True):
        assert_same(drafted, plain, name)
    parity.assert_greedy_match(drafters.model, PROMPTS[0], answers[0])
    assert num_accepted(*answers) > 10
