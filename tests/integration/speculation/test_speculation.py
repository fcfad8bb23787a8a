"""Each way of drafting in a real server, against plain decoding and against transformers."""

from collections import Counter
from contextlib import ExitStack
from functools import cache

import grpc
import numpy as np
import pytest
import torch

from octavo import Client, Completion, LocalServer, OctavoError
from tests.support import parity
from tests.support.drafters import (
    FEW_TOKENS,
    PROMPTS,
    VOCAB_SIZE,
    assert_same,
    make_drafters,
    num_accepted,
    varied_requests,
    without_drafts,
)
from tests.support.option_servers import connect
from tests.support.programs import start_scheduler, start_worker
from tests.support.rig import RiggedWorker
from tests.support.served_adapters import make_sample
from tests.support.serving import wait_for, wait_until_idle

METHODS = ("suffix", "ngram", "draft-model", "lookahead", "medusa", "eagle")
LONG = {"max_tokens": 40, "ignore_eos": True, "logprobs": True, "metrics": True}
SIZES = {"kv_blocks": 300, "tokens_per_block": 4, "max_batch_tokens": 128, "dtype": "float32"}
PROMPT = PROMPTS[1]


@pytest.fixture(scope="module")
def drafters(tmp_path_factory):
    return make_drafters(tmp_path_factory.mktemp("drafters"))


@pytest.fixture(scope="module")
def served_by(drafters):
    @cache
    def start(method):
        # EAGLE's KV is in the blocks, so they go to the host and back.
        settings = drafters.settings(method) | SIZES | {"kv_host_bytes": 1 << 22}
        server = stack.enter_context(LocalServer(drafters.base, **settings))
        return stack.enter_context(connect(server.address, drafters.model))

    with ExitStack() as stack:
        yield start


@pytest.fixture
def served(served_by):
    return served_by("ngram")


def p_value(counts, probabilities):
    """Returns the p-value of Pearson's chi-square test. Rare outcomes are pooled."""
    total = sum(counts.values())
    assert counts.keys() <= probabilities.keys()
    pairs = [(counts[key], total * p) for key, p in probabilities.items()]
    rare = [pair for pair in pairs if pair[1] < 5]
    pairs = [pair for pair in pairs if pair[1] >= 5] + ([np.sum(rare, axis=0)] if rare else [])
    statistic = sum((seen - expected) ** 2 / expected for seen, expected in pairs)
    return float(torch.special.gammaincc(*torch.tensor([len(pairs) - 1, statistic]) / 2))


def next_probabilities(model, token_ids, top_k, bias=()):
    scores = parity.teacher_forced(model, token_ids, [0])[0].clone()
    scores[list(bias)] += 30
    values, ids = scores.topk(top_k)
    return dict(zip(ids.tolist(), values.softmax(0).tolist(), strict=True))


@pytest.mark.parametrize("method", METHODS)
def test_drafts_change_no_answer(served_by, drafters, method, tmp_path):
    served, sample = served_by(method), make_sample(tmp_path, drafters.model, lora_alpha=0.2)
    served.client.add_adapter("slight", sample.folder)
    requests = varied_requests() | {"adapter": (PROMPT, LONG | {"adapter": "slight"})}
    requests["few with an adapter"] = (PROMPT, requests["adapter"][1] | {"logit_bias": FEW_TOKENS})
    sent = [
        (prompt, own | {"logprobs": True, "metrics": True}) for prompt, own in requests.values()
    ]
    answers = dict(zip(requests, served.generate_each(sent), strict=True))
    for name, plain in zip(requests, served.generate_each(without_drafts(sent)), strict=True):
        assert_same(answers[name], plain, name)
        assert not plain.metrics.num_draft_tokens
    parity.assert_greedy_match(drafters.model, requests["greedy"][0], answers["greedy"])
    parity.assert_greedy_match(sample.model, PROMPT, answers["adapter"])
    assert num_accepted(answers["adapter"], answers["few with an adapter"]) > 0
    assert served.worker().num_accepted_draft_tokens == num_accepted(*answers.values()) > 20
    wait_until_idle(served.address)


@pytest.mark.parametrize("method", METHODS)
def test_sampled_output_keeps_the_models_distribution(served_by, drafters, method):
    bias = list(FEW_TOKENS)[:2] if method in ("suffix", "ngram", "lookahead") else []
    prompt, expected = PROMPT + bias, {(): 1.0}
    for _ in range(4):
        expected = {
            (*path, token_id): p * q
            for path, p in expected.items()
            for token_id, q in next_probabilities(drafters.model, [*prompt, *path], 2, bias).items()
        }
    options = LONG | {"max_tokens": 4, "top_k": 2, "logit_bias": dict.fromkeys(bias, 30)}
    answers = [
        served_by(method).generate(prompt, **options, num_sequences=40, seed=40 * index)
        for index in range(12)
    ]
    counts = Counter(tuple(it.token_ids) for answer in answers for it in answer.sequences)
    assert num_accepted(*answers) > 40
    assert p_value(counts, expected) > 1e-3


def test_eagle_drafts_as_well_from_blocks_that_were_on_the_host(served_by):
    served, options = served_by("eagle"), LONG | {"tenant": "offloaded"}
    cold = served.generate(PROMPTS[5], **options)
    served.generate_each([([token_id] * 400, {"max_tokens": 1}) for token_id in range(5, 9)])
    warm = served.generate(PROMPTS[5], **options)
    assert warm.metrics.num_onboarded_blocks > 15
    assert_same(warm, cold)
    assert num_accepted(warm) >= num_accepted(cold) - 2 > 10


def test_a_stream_keeps_its_answer_across_workers_that_draft_in_different_ways(served, drafters):
    """It is handed over after its prompt, and goes back when that worker is killed."""
    options = LONG | {"max_tokens": 700, "logit_bias": FEW_TOKENS, "top_k": 2, "seed": 1}
    flags = ("--role", "context", "--kv-blocks", 64, "--speculation", "lookahead")
    drafting = {"speculation": "draft-model", "draft_model": str(drafters.folder / "draft-model")}
    with (
        start_worker(drafters.base, *flags) as context,
        RiggedWorker(drafters.base, role="generation", kv_blocks=64, **drafting) as generation,
        start_scheduler(
            context.wait_until_ready(),
            *("--worker-address", generation.wait_until_ready(), "--no-adaptive-speculation"),
        ) as scheduler,
        Client(scheduler.wait_until_ready()) as client,
    ):

        def worker(role):
            return next((it for it in client.status().workers if it.role == role), None)

        wait_for(lambda: worker("context") and worker("generation"), "both workers")
        (generation.controls / "hold.20").touch()
        stream = client.stream(PROMPTS[5], **options)
        pieces = [next(stream)]
        wait_for(lambda: worker("generation").num_draft_tokens, "a verified draft")
        assert worker("generation").transfer_bytes
        generation.process.kill()
        answer = Completion.join([*pieces, *stream])
        assert worker("context").num_accepted_draft_tokens
    assert_same(answer, served.generate(PROMPTS[5], **options, max_draft_tokens=0))


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "seed": 4, "frequency_penalty": 1}])
def test_a_round_of_external_drafts_gives_the_right_ones_and_one_more(served, options):
    whole = served.generate(PROMPT, **LONG, **options, top_logprobs=2)
    for num_right in (0, 3, 20):
        drafts = [i if n != num_right else i ^ 1 for n, i in enumerate(whole.token_ids[:20])]
        answer = served.generate(PROMPT, **LONG, **options, top_logprobs=2, draft_token_ids=drafts)
        assert answer.token_ids == whole.token_ids[: num_right + 1]
        assert (
            list(map(list, answer.top_logprobs))
            == list(map(list, whole.top_logprobs))[: num_right + 1]
        )
        assert answer.finish_reason == "length"
        assert (answer.metrics.num_draft_tokens, num_accepted(answer)) == (20, num_right)


@pytest.mark.parametrize("length", [124, 127, 128, 129, 256])
def test_external_drafts_are_verified_after_a_prompt_that_fills_its_step(served, length):
    prompt = (PROMPTS[5] * 3)[:length]
    whole = served.generate(prompt, **LONG | {"max_tokens": 6}).token_ids
    assert (
        served.generate(prompt, tenant=f"cold {length}", draft_token_ids=whole[:5]).token_ids
        == whole
    )


def test_rejection_sampling_keeps_the_distribution_unless_a_threshold_replaces_it(served, drafters):
    first = next_probabilities(drafters.model, PROMPT, 4)
    best, *_, last = first
    # The caller's model prefers what this one likes least, and also drafts what top_k bans.
    choices, q = [*first, next(i for i in range(9) if i not in first)], [0.1, 0.1, 0.2, 0.5, 0.1]
    second = next_probabilities(drafters.model, [*PROMPT, last], 4)
    logits = np.full((2, VOCAB_SIZE), -np.inf)
    logits[0, choices], logits[1, list(second)] = np.log(q), np.log([0.1, 0.2, 0.3, 0.4])
    generator, options = np.random.default_rng(0), {"top_k": 4, "draft_logits": logits}
    drafts = zip(
        generator.choice(choices, 500, p=q).tolist(),
        generator.choice(list(second), 500, p=[0.1, 0.2, 0.3, 0.4]).tolist(),
        strict=True,
    )
    sent = [(PROMPT, options | {"seed": n, "draft_token_ids": own}) for n, own in enumerate(drafts)]
    outputs = [answer.token_ids for answer in served.generate_each(sent)]
    assert p_value(Counter(output[0] for output in outputs), first) > 1e-3
    later = Counter(output[1] for output in outputs if output[0] == last and len(output) > 1)
    assert later.total() > 40 and p_value(later, second) > 1e-3

    def firsts(draft, threshold):
        own = options | {"draft_token_ids": [draft, best], "acceptance_threshold": threshold}
        answers = served.generate_each([(PROMPT, own | {"seed": seed}) for seed in range(10)])
        return {answer.token_ids[0] for answer in answers}

    ratio = first[last] / 0.5
    assert firsts(last, 0.99 * ratio) == {last}
    assert last not in firsts(last, 1.01 * ratio) and choices[4] not in firsts(choices[4], 1e-9)


def test_typical_acceptance_never_picks_below_its_threshold(served, drafters):
    p = parity.teacher_forced(drafters.model, PROMPT, [0])[0].exp()
    is_kept = p >= min(0.5, 0.5**0.5 * torch.special.entr(p).sum().neg().exp())
    assert 0.3 < p[is_kept].sum() < 0.9
    expected = {int(i): float(p[i] / p[is_kept].sum()) for i in is_kept.nonzero()}
    options = {"max_tokens": 1, "temperature": 1, "posterior_threshold": 0.5, "num_sequences": 100}
    answers = [served.generate(PROMPT, **options, seed=100 * index) for index in range(6)]
    counts = Counter(it.token_ids[0] for answer in answers for it in answer.sequences)
    assert p_value(counts, expected) > 1e-3


@pytest.mark.parametrize(
    ("options", "field", "problem"),
    [
        ({"draft_token_ids": []}, "drafts.token_ids", "must have 1 to 127 ids"),
        ({"draft_token_ids": [5] * 128}, "drafts.token_ids", "must have 1 to 127 ids"),
        ({"draft_token_ids": [VOCAB_SIZE]}, "drafts.token_ids", "ids must be from 0"),
        ({"draft_token_ids": [5], "draft_logits": [[0.0] * 9]}, "drafts.logits", "rows of 320"),
        ({"draft_token_ids": [5], "draft_logits": [[np.nan] * 320]}, "drafts.logits", "NaN"),
        ({"draft_token_ids": [5], "draft_logits": [[-np.inf] * 320]}, "drafts.logits", "finite"),
        ({"draft_token_ids": [5], "acceptance_threshold": 1}, "drafts.acceptance_threshold", "log"),
        ({"draft_token_ids": [5], "beam_width": 2}, "drafts", "with beam search"),
        ({"draft_token_ids": [5], "request_type": "context_only"}, "drafts", "with request_type"),
        ({"min_draft_tokens": 128}, "min_draft_tokens", "from 0 to 127"),
        ({"max_draft_tokens": 128}, "max_draft_tokens", "from 0 to 127"),
        ({"lookahead": (1, 2, 1)}, "lookahead", "needs a server with --speculation lookahead"),
        ({"posterior_threshold": 0.1}, "posterior_threshold", "needs a temperature"),
        ({"posterior_threshold": np.nan, "top_k": 5}, "posterior_threshold", "not nan"),
    ],
)
def test_a_bad_request_is_refused_by_name(served, options, field, problem):
    with pytest.raises(OctavoError, match=problem) as refusal:
        served.generate(PROMPT, max_tokens=4, **options)
    assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT
    assert refusal.value.field == f"speculation.{field}"


def test_a_request_that_cannot_have_drafts_goes_without_them(served):
    few = LONG | {"logit_bias": FEW_TOKENS, "max_tokens": 12}
    few |= {"min_draft_tokens": 2, "max_draft_tokens": 4}
    others = [{"beam_width": 2}, {"generation_logits": True}, {"top_p": 0.9, "top_p_decay": 0.5}]
    *answers, plain = served.generate_each([(PROMPT, few | own) for own in (*others, {})])
    assert [answer.metrics.num_draft_tokens for answer in answers] == [0, 0, 0]
    assert answers[1].token_ids == plain.token_ids and num_accepted(plain)
