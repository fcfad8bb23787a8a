"""Speculation as the clients, the commands and the metrics show it."""

import asyncio
import json

import numpy as np
import pytest
import torch

import octavo as trtllm
from octavo import AsyncClient, Client, OctavoError, Request
from octavo import ExternalDraftTokensConfig as Drafts
from octavo.bench.report import NO_CLAIM
from octavo.bench.workloads import WORKLOADS, Workload
from octavo.cli.main import app
from tests.support.http import metric
from tests.support.serving import wait_until_idle

PROMPT = [5, 6, 7, 8]
VOCAB = 320
COUNTED = trtllm.OutputConfig(exclude_input_from_output=True, return_perf_metrics=True)
# The bias makes the output one token over and over, which lookahead soon guesses.
REPETITIVE = {"max_tokens": 24, "logit_bias": {9: 100}, "metrics": True}


@pytest.fixture(scope="module")
def lookahead(chat_model):
    """An Executor whose server drafts."""
    decoding = trtllm.DecodingConfig(None, trtllm.LookaheadDecodingConfig(2, 3, 2))
    config = trtllm.ExecutorConfig(decoding_config=decoding, request_stats_max_iterations=8)
    settings = {"device": "cpu", "kv_blocks": 256, "adaptive_speculation": False}
    executor = trtllm.Executor(chat_model, executor_config=config, **settings)
    with executor:
        yield executor


@pytest.fixture
def octavo(lookahead, capsys):
    def run(command):
        app([*command.split(), "--server", lookahead.address], standalone_mode=False)
        return capsys.readouterr().out

    return run


@pytest.fixture
def greedy(plain_client):
    return plain_client.generate(PROMPT, max_tokens=4, ignore_eos=True).token_ids


def result(executor, **options):
    request = Request(PROMPT, 24, output_config=COUNTED, **options)
    (response,) = executor.await_responses(executor.enqueue_request(request))
    return response.result


def test_external_drafts_end_a_request_after_one_round(plain_server, greedy):
    drafts = Drafts([*greedy[:2], (greedy[2] + 1) % VOCAB])
    with trtllm.Executor.connect(plain_server.address) as executor:
        found = result(executor, external_draft_tokens_config=drafts)
        *_, step = (step for step in executor.get_latest_iteration_stats() if step.specdec_stats)
    assert found.output_token_ids == [greedy[:3]]
    assert found.finish_reasons == [trtllm.FinishReason.LENGTH]
    metrics = found.request_perf_metrics
    assert metrics.speculative_decoding == trtllm.SpeculativeDecodingMetrics(3, 2)
    assert metrics.speculative_decoding.acceptance_rate == 2 / 3
    assert metrics.avg_decoded_tokens_per_iter == 3
    assert step.inflight_batching_stats.avg_num_decoded_tokens_per_iter == 3
    counts = json.loads(step.to_json_str())["specDecodingStats"]
    assert counts == {"numDraftTokens": 3, "numAcceptedTokens": 2}


@pytest.mark.parametrize(("threshold", "num_accepted"), [(1e-9, 2), (1, 0)])
def test_logits_and_a_threshold_decide_what_is_accepted(plain_server, threshold, num_accepted):
    # Each draft was certain, so p / q is the model's own probability of it.
    logits = 50 * torch.eye(VOCAB, dtype=torch.bfloat16, requires_grad=True)[[11, 12]]
    with trtllm.Executor.connect(plain_server.address) as executor:
        (tokens,) = result(
            executor,
            external_draft_tokens_config=Drafts([11, 12], logits, threshold),
            sampling_config=trtllm.SamplingConfig(temperature=10, random_seed=1),
        ).output_token_ids
    assert tokens[:-1] == [11, 12][:num_accepted]


def test_the_async_client_sends_drafts_with_their_logits(plain_server, plain_client):
    options = {"temperature": 1, "max_tokens": 4, "ignore_eos": True, "metrics": True}
    own = plain_client.generate(PROMPT, **options, seed=1, generation_logits=True)
    drafts = {"draft_token_ids": np.array(own.token_ids[:3])}
    drafts |= {"draft_logits": own.generation_logits[:3], "acceptance_threshold": 0.9}

    async def run():
        async with AsyncClient(plain_server.address) as client:
            return await client.generate(PROMPT, **options, **drafts, seed=2)

    found = asyncio.run(run())
    assert found.token_ids[:3] == own.token_ids[:3]
    assert (found.metrics.num_accepted_draft_tokens, found.metrics.tokens_per_step) == (3, 4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("drafts.token_ids", {"draft_token_ids": []}),
        ("drafts.token_ids", {"draft_token_ids": ["a"]}),
        ("drafts.token_ids", {"acceptance_threshold": 0.5}),
        ("drafts.logits", {"draft_logits": np.zeros((1, VOCAB))}),
        ("drafts.logits", {"draft_token_ids": [4, 5], "draft_logits": np.zeros((VOCAB, 2))}),
        ("drafts.logits", {"draft_token_ids": [4], "draft_logits": np.zeros((1, 7))}),
        ("lookahead", {"lookahead": (4, 3)}),
        ("lookahead", {"lookahead": (4, 3, 4)}),
        ("max_draft_tokens", {"max_draft_tokens": -1}),
        ("posterior_threshold", {"posterior_threshold": 2}),
    ],
)
def test_a_bad_option_is_named(plain_client, name, options):
    with pytest.raises(OctavoError) as refusal:
        plain_client.generate(PROMPT, max_tokens=4, temperature=1, **options)
    assert refusal.value.field == f"speculation.{name}"


def test_a_request_narrows_the_lookahead_of_its_executor(lookahead):
    with Client(lookahead.address) as client:
        shape = client.model_info().speculation.lookahead
    assert (shape.window_size, shape.ngram_size, shape.verification_set_size) == (2, 3, 2)

    def counts(**options):
        found = result(lookahead, embedding_bias=100.0 * (torch.arange(49152) == 9), **options)
        assert found.output_token_ids == [[9] * 24]
        return found.request_perf_metrics.speculative_decoding

    whole = counts()
    (stats,) = lookahead.get_latest_request_stats()[-1].request_stats
    assert stats.num_accepted_draft_tokens == whole.total_accepted_draft_tokens > 0
    assert stats.num_draft_tokens == whole.total_draft_tokens
    plain = trtllm.LookaheadDecodingConfig(1, 1, 0)
    assert counts(lookahead_config=plain) == counts(max_draft_tokens=0)
    assert counts(lookahead_config=plain).total_draft_tokens == 0
    with pytest.raises(trtllm.ExecutorError, match="window_size"):
        counts(lookahead_config=trtllm.LookaheadDecodingConfig())
    with pytest.raises(trtllm.ExecutorError, match="posterior_threshold"):
        counts(posterior_threshold=2)


def test_prometheus_counts_drafts(chat_server, chat_client):
    names = ("draft_tokens_total", "accepted_draft_tokens_total", "tokens_per_step_sum")
    before = [metric(chat_server.url, f"octavo_{name}") for name in names]
    chat_client.generate(PROMPT, **REPETITIVE, draft_token_ids=[9, 9, 10, 9])
    after = [metric(chat_server.url, f"octavo_{name}") for name in names]
    assert np.subtract(after, before) == pytest.approx([4, 2, 3])


def test_status_shows_drafts(lookahead, octavo):
    with Client(lookahead.address) as client:
        client.generate(PROMPT, **REPETITIVE)
        # A step that was planned ahead may still be running.
        wait_until_idle(lookahead.address)
        (worker,) = client.status().workers
    text = octavo("status")
    assert "Speculation: lookahead, up to 7 drafts a step" in text
    assert f"{worker.num_accepted_draft_tokens:,} of {worker.num_draft_tokens:,} drafts" in text


def test_bench_compares_drafting_on_and_off(octavo):
    cost, *rows = json.loads(octavo("bench quote verify --runs 1 --output-tokens 6 --json"))
    assert [row["task"] for row in rows] == ["repeat", "typo", "rename", "all"]
    *tasks, total = rows
    assert total["num_draft_tokens"] == sum(row["num_draft_tokens"] for row in tasks) > 0
    assert total["speed_up"] == pytest.approx(total["rate"] / total["plain_rate"])
    assert total["outputs_are_equal"] and total["method"] == "lookahead"
    assert (cost["drafts_per_step"], cost["num_plain_steps"]) == (7, 6 + 7 - 1)
    assert cost["ratio"] == pytest.approx(cost["step_ms"] / cost["plain_step_ms"])


def test_bench_prints_its_drafts(octavo):
    text = octavo("bench write verify --runs 1 --output-tokens 3")
    assert "A step with 7 drafts" in text and text.count("equal") == 4


def test_an_ordinary_workload_makes_no_claim_for_accepted_drafts(octavo, monkeypatch):
    workload = Workload("loop", [(8, 16)], options={"logit_bias": REPETITIVE["logit_bias"]})
    monkeypatch.setitem(WORKLOADS, "loop", workload)
    text = octavo("bench loop --runs 1")
    assert "drafts proposed" in text and NO_CLAIM in text


def test_bench_forces_drafts_on_a_server_with_default_settings(plain_server, capsys):
    flags = "--concurrency 3 --input-tokens 20 --output-tokens 12 --runs 1 --json"
    command = ["bench", "verify", "--server", plain_server.address, *flags.split()]
    app(command, standalone_mode=False)
    (cost,) = json.loads(capsys.readouterr().out)
    assert (cost["method"], cost["num_sequences"], cost["drafts_per_step"]) == ("suffix", 3, 4)
