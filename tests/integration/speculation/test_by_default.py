"""The suffix drafter in a server with default settings, against plain decoding."""

import pytest

from octavo import Client, Completion
from tests.support import parity
from tests.support.checkpoints import tiny_model
from tests.support.draft_layers import MTP_MODELS, Mtp
from tests.support.drafters import PROMPTS, assert_same, num_accepted
from tests.support.forked import forked_scheduler, forked_worker
from tests.support.in_process import Engine
from tests.support.serving import wait_for

LONG = {"max_tokens": 32, "ignore_eos": True, "logprobs": True, "metrics": True}
SAMPLED = {"temperature": 1.0, "seed": 5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_model().save_pretrained(folder := tmp_path_factory.mktemp("tiny"))
    return folder


@pytest.mark.parametrize("sampling", [{}, SAMPLED], ids=["greedy", "seeded"])
def test_an_earlier_answer_is_drafted_for_its_own_tenant_and_salt_only(plain_client, sampling):
    options = LONG | sampling | {"tenant": f"repeats {bool(sampling)}", "min_draft_tokens": 4}
    plain = plain_client.generate(PROMPTS[3], **options | {"max_draft_tokens": 0})
    first, *foreign, second = (
        plain_client.generate(PROMPTS[3], **options | own)
        for own in ({}, {"tenant": f"other {bool(sampling)}"}, {"cache_salt": "other"}, {})
    )
    plain_client.reset_prefix_cache()
    foreign.append(plain_client.generate(PROMPTS[3], **options))
    for answer in (first, *foreign, second):
        assert_same(answer, plain)
    assert max(map(num_accepted, (first, *foreign))) < 8 and num_accepted(second) > 16


def test_the_server_chooses_to_draft_a_repeat(folder):
    engine = Engine(folder, speculation="auto")
    first, second = (engine.generate(PROMPTS[3], **LONG) for _ in range(2))
    assert_same(second, first)
    parity.assert_greedy_match(tiny_model(), PROMPTS[3], second)
    assert num_accepted(second) > 12


def test_guesses_and_the_checkpoints_layer_share_steps_of_a_hybrid_model(tmp_path):
    Mtp(MTP_MODELS["qwen3_5"](), tmp_path)
    engine, steps = Engine(tmp_path, speculation="auto", adaptive_speculation=False), []
    options = LONG | {"temperature": 4.0, "seed": 1, "max_tokens": 24}
    plain = engine.generate_all([(it, options | {"max_draft_tokens": 0}) for it in PROMPTS[:2]])
    engine.generate(PROMPTS[0], **options)
    answers = engine.generate_all(
        [(PROMPTS[0], options), (PROMPTS[1], options | {"tenant": "new"})], steps.append
    )
    for answer, expected in zip(answers, plain, strict=True):
        assert_same(answer, expected)
        assert num_accepted(answer)
    assert any(0 < len(step.guesses) < len(step.drafts) for step in steps)


def test_random_weights_turn_auto_off_but_not_a_named_method(folder):
    options = LONG | {"max_tokens": 8, "min_draft_tokens": 2}
    for method, drafts in (("auto", False), ("suffix", True)):
        engine = Engine(folder, random_weights=True, speculation=method)
        assert bool(engine.generate(PROMPTS[0], **options).metrics.num_draft_tokens) == drafts


def test_a_drafted_stream_keeps_its_answer_when_its_worker_is_lost(folder, tmp_path):
    fuse, settings = tmp_path / "fuse", {"speculation": "auto", "kv_blocks": 64, "adapters": False}
    options = LONG | SAMPLED | {"max_tokens": 70, "min_draft_tokens": 4, "max_draft_tokens": 4}
    options["logit_bias"] = dict.fromkeys((40, 41), 30.0)
    with (
        forked_worker(folder, settings, fuse) as first,
        forked_worker(folder, settings) as second,
        forked_scheduler(first, {"worker_address": [first, second]}) as address,
        Client(address) as client,
    ):
        wait_for(lambda: sum(it.is_live for it in client.status().workers) == 2, "both workers")
        fuse.touch()
        # Each worker gets one of the two.
        streams = [client.stream(prompt, **options) for prompt in PROMPTS[3:5]]
        firsts = [next(stream) for stream in streams]
        answers = [Completion.join([it, *rest]) for it, rest in zip(firsts, streams, strict=True)]
        assert sum(it.is_live for it in client.status().workers) == 1
        for prompt, answer in zip(PROMPTS[3:5], answers, strict=True):
            assert_same(answer, client.generate(prompt, **options | {"max_draft_tokens": 0}))
            assert num_accepted(answer) > 10
