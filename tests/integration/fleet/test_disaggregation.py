"""Split requests, whose KV goes over gRPC."""

from dataclasses import replace
from pathlib import Path

import grpc
import pytest

import octavo
from gpu_worker.kv.tiers import TierPlan
from octavo import OctavoError, RequestType
from octavo_api.rpc.channels import Credentials, open_channel
from octavo_api.runtime.process import StartupError
from octavo_api.settings.kv import KvPoolSettings
from octavo_api.v1 import worker_pb2, worker_pb2_grpc
from octavo_api.v1.request_pb2 import ContextPhaseParams
from tests.support.access import make_certificate
from tests.support.adapters import save_peft
from tests.support.checkpoints import TINY, save_tiny, tiny_model
from tests.support.disaggregation import ROLES, SAMPLED, assert_same, growth, new_prompt, start_pair
from tests.support.serving import generate_all, wait_for

BLOCK = 16


@pytest.fixture(scope="module")
def shared_pair(tmp_path_factory):
    """One layer has a window, so there are two cache groups."""
    sizes = ("--kv-blocks", 128, "--kv-host-bytes", 2 << 20, "--max-attention-window", "40,2048")
    with start_pair(save_tiny(tmp_path_factory.mktemp("model")), "--device", "cpu", *sizes) as pair:
        yield pair


@pytest.fixture
def pair(shared_pair):
    yield shared_pair
    shared_pair.settle()
    assert [shared_pair.status(role).num_held_blocks for role in ROLES] == [0, 0]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "top_logprobs": 2},
        {"repetition_penalty": 1.5, "frequency_penalty": 1.0, "logit_bias": {7: 3.0}},
    ],
)
def test_split_output_equals_ordinary_output(pair, options):
    prompts, options = [new_prompt(n) for n in (16, 17, 47, 96, 300)], SAMPLED | options
    with growth(pair, "context") as context, growth(pair, "generation") as generation:
        results = generate_all(pair.address, prompts, **options)
        assert context("num_new_tokens") == len(prompts)
        # Only what follows each prompt's last full block is computed there.
        tails = sum(len(prompt) % BLOCK + options["max_tokens"] - 1 for prompt in prompts)
        assert generation("num_step_tokens") == tails
        assert generation("transfer_bytes") > 0
        assert generation("transfer_seconds") > 0
    for prompt, result in zip(prompts, results, strict=True):
        assert_same(result, pair.ordinary(prompt, **options))
        assert result.usage.num_cached_tokens == 0


def test_an_adapters_request_is_split(pair, tmp_path):
    save_peft(tmp_path, tiny_model())
    pair.client.add_adapter("tuned", tmp_path)
    prompt = new_prompt()
    base = pair.client.generate(prompt, **SAMPLED)
    with growth(pair, "generation") as generation:
        result = pair.client.generate(prompt, adapter="tuned", **SAMPLED)
        assert generation("transfer_bytes") > 0
    assert_same(result, pair.ordinary(prompt, adapter="tuned", **SAMPLED))
    assert result.logprobs != pytest.approx(base.logprobs, abs=1e-3)


def test_the_two_request_types_add_up_to_an_ordinary_request(pair):
    prompt = new_prompt()
    expected = pair.ordinary(prompt, **SAMPLED)
    first = pair.client.generate(prompt, request_type="context_only", **SAMPLED)
    assert first.token_ids == expected.token_ids[:1]
    assert pair.status("context").num_held_blocks > 0
    result = pair.generation_only(prompt, first.context_phase_params, **SAMPLED)
    assert_same(result, expected)
    assert result.usage.num_cached_tokens == 96


def test_a_first_token_that_ends_the_output_holds_nothing(pair):
    prompt = new_prompt()
    options = SAMPLED | {"stop_token_ids": pair.ordinary(prompt, **SAMPLED).token_ids[:1]}
    params = pair.context_only(prompt, **options)
    assert params.hold_id == 0
    assert_same(pair.generation_only(prompt, params, **options), pair.ordinary(prompt, **options))


def test_the_executor_has_both_request_types(pair):
    request = octavo.Request(new_prompt(), 8, output_config=octavo.OutputConfig(True))
    with octavo.Executor.connect(pair.address) as executor:

        def run(**changes):
            request_id = executor.enqueue_request(replace(request, **changes))
            return executor.await_responses(request_id)[0].result

        params = run(request_type=RequestType.REQUEST_TYPE_CONTEXT_ONLY).context_phase_params
        kind = RequestType.REQUEST_TYPE_GENERATION_ONLY
        with growth(pair, "generation") as generation:
            result = run(request_type=kind, context_phase_params=params)
            assert generation("transfer_bytes") > 0
        expected = run(cache_salt="other", return_block_ids=True)
    assert result.output_token_ids == expected.output_token_ids
    assert result.log_probs[0] == pytest.approx(expected.log_probs[0], abs=1e-3)


def test_params_give_only_the_blocks_of_the_same_tenant_and_prompt(pair):
    prompt, other = new_prompt(), new_prompt()
    params = pair.context_only(prompt, tenant="a", **SAMPLED)
    with growth(pair, "generation") as generation:
        stranger = pair.generation_only(prompt, params, tenant="b", **SAMPLED)
        assert pair.status("context").num_held_blocks > 0
        expected = pair.ordinary(other, **SAMPLED)
        params.first_token_id, params.first_logprob = expected.token_ids[0], expected.logprobs[0]
        assert_same(pair.generation_only(other, params, tenant="a", **SAMPLED), expected)
        assert generation("transfer_bytes") == 0
    assert_same(stranger, pair.ordinary(prompt, **SAMPLED))
    assert stranger.usage.num_cached_tokens == 0


def test_blocks_that_are_gone_are_computed_again(pair):
    prompt = new_prompt()
    params = pair.context_only(prompt, **SAMPLED)
    pair.client.reset_prefix_cache()
    result = pair.generation_only(prompt, params, **SAMPLED)
    assert_same(result, pair.ordinary(prompt, **SAMPLED))
    assert result.usage.num_cached_tokens == 0


def test_a_broken_transfer_falls_back_to_computing(pair):
    prompt = new_prompt(300)
    pair.proxies["context"].max_bytes = 20_000
    with growth(pair, "generation") as generation:
        result = pair.client.generate(prompt, **SAMPLED)
        assert generation("num_failed_transfers") > 0
        assert generation("num_step_tokens") > len(prompt)
    assert_same(result, pair.ordinary(prompt, **SAMPLED))


def test_calls_to_fetch_that_fail_do_not_hold_up_later_transfers(pair):
    # Only a call to fetch names the other worker, so the step stream lives on.
    pair.proxies["generation"].poison = pair.proxies["context"].address.encode()
    prompts = [new_prompt(20) for _ in range(5)]
    with growth(pair, "generation") as generation:
        results = generate_all(pair.address, prompts, **SAMPLED)
        assert generation("num_failed_transfers") >= len(prompts)
        pair.proxies["generation"].mend()
        pair.client.generate(new_prompt(), **SAMPLED)
        assert generation("transfer_bytes") > 0
    assert_same(results[0], pair.ordinary(prompts[0], **SAMPLED))


def test_a_request_can_end_between_its_workers(pair):
    stream = pair.client.stream(new_prompt(), request_id="short", max_tokens=1500, ignore_eos=True)
    next(stream)
    pair.client.cancel("short")
    assert list(stream)[-1].finish_reason == "cancelled"


@pytest.mark.parametrize("lost", ROLES)
def test_the_kind_that_is_left_serves_everything(pair, lost):
    prompt = new_prompt()
    expected, params = pair.ordinary(prompt, **SAMPLED), pair.context_only(prompt, **SAMPLED)
    pair.proxies[lost].max_bytes = 1
    pair.client.generate(new_prompt(), **SAMPLED)
    wait_for(lambda: not pair.status(lost).is_live, "the worker to be lost")
    assert_same(pair.generation_only(prompt, params, **SAMPLED), expected)
    assert_same(pair.client.generate(prompt, cache_salt="new", **SAMPLED), expected)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"beam_width": 2}, "sampling.beam_width"),
        ({"num_sequences": 2, "temperature": 1.0}, "sampling.num_sequences"),
        ({"prompt_logprobs": True, "logprobs": True}, "output.prompt_logprobs"),
        ({"return_block_ids": True}, "kv_cache.return_block_ids"),
    ],
)
def test_what_cannot_be_split_is_served_whole_or_refused_by_name(pair, options, field):
    with growth(pair, "context") as context:
        result = pair.client.generate(new_prompt(), max_tokens=3, ignore_eos=True, **options)
        assert (len(result.token_ids), context("num_steps")) == (3, 0)
    with pytest.raises(OctavoError) as refusal:
        pair.context_only(new_prompt(), max_tokens=3, **options)
    assert (refusal.value.code, refusal.value.field) == (grpc.StatusCode.INVALID_ARGUMENT, field)


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("generation_only", None),
        (None, ContextPhaseParams()),
        ("context_only", ContextPhaseParams()),
        ("generation_only", ContextPhaseParams(first_token_id=TINY["vocab_size"])),
        ("generation_only", ContextPhaseParams(first_logprob=float("nan"))),
    ],
)
def test_bad_params_are_refused(pair, kind, params):
    with pytest.raises(OctavoError, match=r"^context_phase_params"):
        pair.client.generate(new_prompt(), request_type=kind, context_phase_params=params)


def test_blocks_are_read_and_written_only_under_the_lease(pair):
    with open_channel(pair.proxies["context"].address, Credentials()) as channel:
        stub = worker_pb2_grpc.WorkerStub(channel)
        read = worker_pb2.ReadBlocksRequest(fencing_token=1, host_block_ids=bytes(4))
        pull = worker_pb2.PullBlocksRequest(
            fencing_token=1, source_address=pair.proxies["generation"].address, source=read
        )
        for call in (lambda: list(stub.ReadBlocks(read)), lambda: stub.PullBlocks(pull)):
            with pytest.raises(grpc.RpcError) as refusal:
                call()
            assert refusal.value.code() == grpc.StatusCode.FAILED_PRECONDITION


def test_kv_moves_under_tls_with_the_files_that_were_read_at_start_up(tmp_path, monkeypatch):
    ca, secret = make_certificate(tmp_path, "ca"), "hush-" + "a" * 16
    (tmp_path / "secret").write_text(secret)
    # The name is not a service's, so each call needs the certificate and the secret too.
    own = make_certificate(tmp_path, "node", "DNS:node", ca)
    trust = {"tls_ca": ca["tls_cert"], "tls_server_name": "node"}
    for name, value in (make_certificate(tmp_path, "user", "DNS:user", ca) | trust).items():
        monkeypatch.setenv(f"OCTAVO_{name.upper()}", value)
    monkeypatch.setenv("OCTAVO_API_KEY", secret)
    access = [f"--{name.replace('_', '-')}={value}" for name, value in (own | trust).items()]
    access += ["--tls-client-ca", ca["tls_cert"], "--service-secret-file", tmp_path / "secret"]
    flags = ("--device", "cpu", "--kv-blocks", 128, "--kv-host-bytes", 2 << 20)
    with start_pair(save_tiny(tmp_path / "model"), *flags, access=access) as pair:
        Path(own["tls_key"]).unlink()
        prompt = new_prompt()
        assert_same(pair.client.generate(prompt, **SAMPLED), pair.ordinary(prompt, **SAMPLED))
        status = pair.status("generation")
    assert status.transfer_bytes > 0 and not status.num_failed_transfers


def test_a_role_needs_a_host_pool():
    assert TierPlan(KvPoolSettings(role="generation")).host_bytes > 0
    with pytest.raises(StartupError, match="--role context needs a host pool"):
        TierPlan(KvPoolSettings(role="context", kv_host_bytes=0))
