"""Connections that break in mid-stream: a scheduler's to its worker, and a client's to that."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import pytest

from octavo import AsyncClient, Client, Completion, OctavoError
from octavo.bench.vocabulary import write_tokenizer
from octavo.client.request import build_request
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from octavo_api.v1.request_pb2 import Resume, ResumedSequence
from octavo_api.wire.columns import pack_ints
from tests.support.adapters import save_peft
from tests.support.checkpoints import save_tiny, tiny_model
from tests.support.http import openai_client
from tests.support.programs import OCTAVO, Program, bound_socket, start_scheduler, start_worker
from tests.support.proxy import Proxy
from tests.support.serving import wait_for, wait_until_idle, worker_status

PROMPT = list(range(20, 60))
SAMPLED = {"max_tokens": 60, "ignore_eos": True, "temperature": 1, "seed": 7, "logprobs": True}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "minLength": 60} for name in "ab"},
    "required": ["a", "b"],
}
KINDS = [
    SAMPLED | {"frequency_penalty": 1, "json_schema": SCHEMA, "min_tokens": 30},
    SAMPLED | {"num_sequences": 3, "top_p": 0.9, "top_p_decay": 0.99, "logit_bias": {30: 2}},
    SAMPLED | {"prompt_logprobs": True, "prompt_token_ids": True, "top_logprobs": 2},
    {"max_tokens": 30, "ignore_eos": True, "beam_width": 2},
]


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("model"), vocab_size=1500, eos_token_id=1499)
    write_tokenizer(folder, 1500)
    with ExitStack() as stack:
        # The proxies cut after so many bytes, and drafts would leave too few to cut.
        flags = ("--kv-blocks", 256, "--speculation", "off")
        worker = stack.enter_context(start_worker(folder, *flags))
        inner = stack.enter_context(Proxy(worker.wait_until_ready()))
        scheduler = stack.enter_context(start_scheduler(inner.address))
        address = scheduler.wait_until_ready()
        outer = stack.enter_context(Proxy(address))
        client = stack.enter_context(Client(address))
        expected = [client.generate(PROMPT, **options) for options in KINDS]
        yield SimpleNamespace(**locals())
        assert "Traceback" not in scheduler.output + worker.output


@pytest.fixture(autouse=True)
def mend(services):
    yield
    for proxy in (services.inner, services.outer):
        proxy.mend()
    wait_for(lambda: worker_status(services.address).is_live, "the worker")
    wait_until_idle(services.address)


def assert_same(ours, theirs):
    assert isinstance(ours, Completion), ours
    for one, other in zip(ours.sequences, theirs.sequences, strict=True):
        assert (one.token_ids, one.text) == (other.token_ids, other.text)
        assert one.finish_reason == other.finish_reason
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-3)
        assert one.cumulative_logprob == pytest.approx(other.cumulative_logprob, abs=1e-2)
    assert ours.prompt_token_ids == theirs.prompt_token_ids
    assert ours.prompt_logprobs == pytest.approx(theirs.prompt_logprobs, abs=1e-3)
    assert ours.usage.num_output_tokens == theirs.usage.num_output_tokens


def multiplexed(address, requests, **settings):
    async def streamed(stream, prompt, options):
        return Completion.join([it async for it in stream.stream(prompt, **options)])

    async def send():
        async with AsyncClient(address, **settings) as client, client.multiplex() as stream:
            calls = (streamed(stream, *request) for request in requests)
            return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(asyncio.wait_for(send(), 60))


def test_every_kind_of_request_goes_on_when_its_worker_is_lost(services):
    def keep(token_ids, logits):
        logits[7] = float("-inf")

    with_logits = [
        SAMPLED | {"generation_logits": True},
        SAMPLED | {"max_tokens": 30, "logits_callback": keep},
    ]
    requests = [(PROMPT, options) for options in KINDS + with_logits]
    expected = multiplexed(services.address, requests)
    services.inner.max_bytes, services.inner.max_cuts = 150_000, 2
    for ours, theirs in zip(multiplexed(services.address, requests), expected, strict=True):
        assert_same(ours, theirs)
        if theirs.generation_logits is not None:
            assert ours.generation_logits == pytest.approx(theirs.generation_logits, abs=1e-3)
    assert services.inner.num_cuts == 2


@pytest.mark.parametrize("lost", ["inner", "outer"], ids=["worker", "scheduler"])
def test_a_budget_for_reasoning_holds_whenever_a_service_is_lost(services, lost):
    """The sequences close their reasoning at different steps, on both sides of the losses."""
    markers = {"opening": "<think>", "closing": "</think>"}
    budgets = range(2, 50, 3)
    requests = [("<think>", SAMPLED | {"reasoning": markers | {"max_tokens": n}}) for n in budgets]
    expected = multiplexed(services.address, requests)
    proxy = getattr(services, lost)
    proxy.max_bytes, proxy.max_cuts = {"inner": 4000, "outer": 8000}[lost], 2
    found = multiplexed(services.outer.address, requests, resume_seconds=30)
    assert proxy.num_cuts == 2
    for ours, theirs, budget in zip(found, expected, budgets, strict=True):
        assert_same(ours, theirs)
        assert ours.usage.num_reasoning_tokens == budget and ours.text.count("</think>") == 1


def test_a_request_that_keeps_killing_workers_fails_alone(services):
    poison = [1001, 1002, 1003, 1004]
    services.inner.poison = pack_ints(poison)
    requests = [(PROMPT, KINDS[0]), (poison, SAMPLED), (PROMPT, KINDS[1])]
    before, error, after = multiplexed(services.address, requests)
    assert error.code == grpc.StatusCode.ABORTED and "3 workers in a row" in error.message
    assert_same(before, services.expected[0])
    assert_same(after, services.expected[1])


@pytest.mark.parametrize("kind", range(len(KINDS)))
def test_a_stream_resumes_when_its_scheduler_is_lost(services, kind):
    services.outer.max_bytes, services.outer.max_cuts = 1000, 3
    with Client(services.outer.address, resume_seconds=30) as client:
        result = Completion.join([*client.stream(PROMPT, request_id="again", **KINDS[kind])])
    assert_same(result, services.expected[kind])
    assert services.outer.num_cuts


def test_a_stream_in_columns_resumes_with_the_same_text(services):
    options = SAMPLED | {"logprobs": False, "max_tokens": 150, "stop": ["e z", "t q"]}
    expected = services.client.generate(PROMPT, **options)
    services.outer.max_bytes, services.outer.max_cuts = 1200, 2
    (result,) = multiplexed(services.outer.address, [(PROMPT, options)], resume_seconds=30)
    assert_same(result, expected)
    assert result.text and services.outer.num_cuts


def test_asyncio_requests_pass_over_a_dead_scheduler_and_resume(services):
    services.outer.max_bytes = 3000
    with bound_socket() as dead:
        addresses = f"127.0.0.1:{dead.getsockname()[1]},{services.outer.address}"
        results = multiplexed(addresses, [(PROMPT, options) for options in KINDS[:3]])
        num_cuts = services.outer.num_cuts
        # A whole result comes in few messages, and so in fewer bytes.
        services.outer.max_bytes = 1500

        async def send():
            async with AsyncClient(addresses) as client:
                assert (await client.model_info()).vocab_size == 1500
                return await client.generate(PROMPT, **KINDS[1])

        assert_same(asyncio.run(send()), services.expected[1])
    for ours, theirs in zip(results, services.expected, strict=False):
        assert_same(ours, theirs)
    assert 0 < num_cuts < services.outer.num_cuts


def test_the_gateway_resumes_its_streams(services):
    flags = ("--server", services.outer.address, "--http-port", 0, "--resume-seconds", 30)
    with Program(*OCTAVO, "gateway", *flags) as gateway:
        client = openai_client(gateway.wait_until_ready())
        asked = {"model": "", "prompt": PROMPT, "max_tokens": 150, "seed": 3, "n": 2}
        asked |= {"model": client.models.list().data[0].id, "extra_body": {"ignore_eos": True}}
        expected = [choice.text for choice in client.completions.create(**asked).choices]
        services.outer.max_bytes, texts = 2000, ["", ""]
        chunks = client.completions.create(**asked, stream=True)
        # It has to drain, too.
        gateway.process.terminate()
        for chunk in chunks:
            for choice in chunk.choices:
                texts[choice.index] += choice.text
        assert gateway.wait() == 0
    assert texts == expected and services.outer.num_cuts


def test_a_stream_resumes_on_the_adapter_that_it_began_with(services, tmp_path):
    model = tiny_model(vocab_size=1500)
    for seed in range(2):
        save_peft(tmp_path / str(seed), model, seed, target_modules="all-linear")
    options = SAMPLED | {"adapter": "a", "max_tokens": 300}
    services.client.add_adapter("a", tmp_path / "0")
    expected = services.client.generate(PROMPT, **options)
    with Client(services.outer.address, resume_seconds=30) as client:
        services.outer.max_bytes, services.outer.max_cuts = 1000, 1
        stream = client.stream(PROMPT, **options)
        first = next(stream)
        services.client.add_adapter("a", tmp_path / "1")
        assert_same(Completion.join([first, *stream]), expected)
    assert services.outer.num_cuts == 1
    assert services.client.generate(PROMPT, **options).token_ids != expected.token_ids


def resumed(services, request, **fields):
    """The rest of a stream, as a client in another language would ask for it."""
    with grpc.insecure_channel(services.address) as channel:
        stub = ExecutorStub(channel)
        origin = stub.Generate(request).origin
        request.resume.CopyFrom(Resume(**{"origin": origin, **fields}))
        return Completion.join(Completion.split(stub.Generate(request)))


def test_a_stop_string_and_a_drawn_seed_carry_over_from_every_token(services):
    options = {"max_tokens": 12, "ignore_eos": True, "temperature": 1}
    with grpc.insecure_channel(services.address) as channel:
        stub, request = ExecutorStub(channel), build_request(PROMPT, options, "")
        whole = stub.Generate(request)
        request.resume.origin.CopyFrom(whole.origin)
        request.stop.append(whole.outputs[0].text[-9:-1])
        (expected,) = stub.Generate(request).outputs
        assert whole.outputs[0].text.startswith(expected.text + request.stop[0])
        received = request.resume.sequences.add()
        for count, token_id in enumerate(expected.token_ids, 1):
            received.token_ids.append(token_id)
            (rest,) = stub.Generate(request).outputs
            assert rest.token_ids == expected.token_ids[count:]
            assert (rest.text, rest.finish_reason) == (expected.text, expected.finish_reason)


@pytest.mark.parametrize(
    ("options", "sequences", "problem"),
    [
        ({}, [ResumedSequence(token_ids=[1500])], "ids must be from 0 to 1499"),
        ({}, [ResumedSequence(token_ids=[5] * 5)], "past its end"),
        ({}, [ResumedSequence(token_ids=[5], num_text_bytes=99)], "num_text_bytes"),
        ({}, [ResumedSequence(index=1)], "index of its own"),
        ({}, [ResumedSequence(), ResumedSequence()], "index of its own"),
        ({"beam_width": 2}, [ResumedSequence()], "starts again"),
    ],
)
def test_a_bad_resume_is_refused(services, options, sequences, problem):
    request = build_request(PROMPT, {"max_tokens": 4, **options}, "")
    with pytest.raises(grpc.RpcError, match=problem) as caught:
        resumed(services, request, sequences=sequences)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_resumed_request_that_ends_before_it_starts_keeps_its_count(services):
    guide = {"regex": "(ab|cd){999}[e-k]{1,999}"}
    request = build_request(PROMPT, {"num_sequences": 2, "temperature": 1, **guide}, "")
    with grpc.insecure_channel(services.address) as channel:
        stub = ExecutorStub(channel)
        origin = stub.Generate(build_request(PROMPT, {"max_tokens": 1}, "")).origin
        ended = ResumedSequence(index=1, token_ids=[5, 6], has_ended=True)
        request.resume.CopyFrom(Resume(origin=origin, sequences=[ended]))
        # Less than its guide takes to compile.
        request.allotted_time_ms = 1
        response = stub.Generate(request)
    assert [output.index for output in response.outputs] == [0]
    assert response.usage.num_output_tokens == 2 + len(response.outputs[0].token_ids)


def test_other_weights_and_logits_are_not_resumed(services):
    request = build_request(PROMPT, {"max_tokens": 4}, "")
    with pytest.raises(grpc.RpcError, match="other weights"):
        resumed(services, request, origin={"model_digest": b"other"})
    services.outer.max_bytes = 20_000
    with Client(services.outer.address, resume_seconds=30) as client:
        with pytest.raises(OctavoError) as caught:
            client.generate(PROMPT, **SAMPLED, generation_logits=True)
        assert caught.value.code == grpc.StatusCode.UNAVAILABLE
