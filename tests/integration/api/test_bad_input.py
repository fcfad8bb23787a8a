"""A bad request is told why, fails alone, and leaves nothing held."""

import asyncio
from math import inf, nan

import grpc
import pytest

from octavo import AsyncClient, OctavoError
from octavo.client.request import build_request
from octavo_api.rpc.transport import channel_options
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.wire.limits import MAX_MESSAGE_BYTES
from tests.support.neighbour import assert_same_output, healthy_neighbour

VOCAB_SIZE = 49152
CONTEXT = 65536
# The prompt, the options, the field at fault, and the limit that the message must give.
REFUSALS = {
    "nan temperature": ("hi", {"temperature": nan}, "sampling.temperature", "0 to 1000"),
    "infinite temperature": ("hi", {"temperature": inf}, "sampling.temperature", "0 to 1000"),
    "negative temperature": ("hi", {"temperature": -0.1}, "sampling.temperature", "0 to 1000"),
    "nan top_p": ("hi", {"top_p": nan}, "sampling.top_p", "at most 1"),
    "zero top_p": ("hi", {"top_p": 0}, "sampling.top_p", "above 0"),
    "large top_p": ("hi", {"top_p": 1.5}, "sampling.top_p", "at most 1"),
    "negative top_k": ("hi", {"top_k": -1}, "sampling.top_k", "at least 0"),
    "large id": ([5, VOCAB_SIZE], {}, "prompt", f"0 to {VOCAB_SIZE - 1}"),
    "negative id": ([5, -1], {}, "prompt", f"0 to {VOCAB_SIZE - 1}"),
    "large stop id": ("hi", {"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids", "0 to 49151"),
    "negative stop id": ("hi", {"stop_token_ids": [-1]}, "stop_token_ids", "0 to 49151"),
    "many stop ids": ("hi", {"stop_token_ids": range(1025)}, "stop_token_ids", "1024"),
    "no ids": ([], {}, "prompt", f"1 to {CONTEXT - 1}"),
    "many ids": ([5] * CONTEXT, {}, "prompt", str(CONTEXT)),
    "text past the context": ("1" * CONTEXT, {}, "prompt", str(CONTEXT)),
    "text too long to tokenise": ("a" * (2 << 20), {}, "prompt.text", str(1 << 20)),
    "no role": ([{"content": "hi"}], {}, "prompt.chat", "role"),
    "many messages": ([{"role": "user"}] * 4097, {}, "prompt.chat", "4096"),
    "zero max_tokens": ("hi", {"max_tokens": 0}, "max_tokens", "at least 1"),
    "max_tokens one too many": ([5], {"max_tokens": CONTEXT}, "max_tokens", str(CONTEXT)),
    "largest max_tokens": ("hi", {"max_tokens": 2**31 - 1}, "max_tokens", str(CONTEXT)),
    "empty stop": ("hi", {"stop": [""]}, "stop", "1 to 256"),
    "long stop": ("hi", {"stop": "x" * 257}, "stop", "1 to 256"),
    "many stops": ("hi", {"stop": ["x"] * 33}, "stop", "32"),
    "long tenant": ("hi", {"tenant": "t" * 257}, "tenant", "256"),
    "long request id": ("hi", {"request_id": "r" * 257}, "request_id", "256"),
}


def errors_from_every_call(address, prompt, **options):
    async def run():
        async with AsyncClient(address) as client, client.multiplex() as multiplexer:
            errors = await asyncio.gather(
                client.generate(prompt, **options),
                anext(client.stream(prompt, **options)),
                multiplexer.generate(prompt, **options),
                return_exceptions=True,
            )
            assert (await multiplexer.generate([5], max_tokens=1)).token_ids
            return errors

    errors = asyncio.run(run())
    assert all(isinstance(error, OctavoError) for error in errors), errors
    return errors


@pytest.mark.parametrize(("prompt", "options", "field", "limit"), REFUSALS.values(), ids=REFUSALS)
def test_a_bad_value_is_refused_with_its_field_and_limit(
    chat_server, prompt, options, field, limit
):
    with healthy_neighbour(chat_server.address):
        errors = errors_from_every_call(chat_server.address, prompt, **options)
    for error in errors:
        assert (error.code, error.field) == (grpc.StatusCode.INVALID_ARGUMENT, field)
        assert error.message.startswith(f"{field}: ")
        assert limit in error.message


@pytest.mark.parametrize(
    ("prompt", "options", "field"),
    [
        ([2**31], {}, "prompt"),
        ([1.5], {}, "prompt"),
        ([5, "hi"], {}, "prompt"),
        (b"hi", {}, "prompt"),
        (None, {}, "prompt"),
        ("\ud800", {}, "prompt"),
        ([{"role": "user", "text": "hi"}], {}, "prompt"),
        ([5], {"seed": -1}, "sampling.seed"),
        ([5], {"temperature": "hot"}, "sampling.temperature"),
        ([5], {"temperature": 10**400}, "sampling.temperature"),
        ([5], {"max_tokens": 2**80}, "max_tokens"),
        ("hi", {}, "prompt.text"),
        ([5], {"stop": "x"}, "stop"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_the_wire_or_a_model_without_a_tokenizer_cannot_take_is_refused(
    plain_client, prompt, options, field
):
    with pytest.raises(OctavoError) as caught:
        plain_client.generate(prompt, **options)
    assert (caught.value.code, caught.value.field) == (grpc.StatusCode.INVALID_ARGUMENT, field)


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 1e-6}, {"temperature": 1e-40}, {"top_p": 1e-40}, {"top_p": 1e-300}],
    ids=str,
)
def test_tiny_values_act_as_greedy(plain_server, plain_client, sampling):
    options = {"max_tokens": 16, "ignore_eos": True, "logprobs": True}
    with healthy_neighbour(plain_server.address):
        completion = plain_client.generate([7, 8, 9], **options, **sampling)
    assert_same_output(completion, plain_client.generate([7, 8, 9], **options))


@pytest.mark.parametrize("top_k", [320, 1_000_000, 2**31 - 1])
def test_a_top_k_beyond_the_vocabulary_keeps_every_token(plain_server, plain_client, top_k):
    options = {"max_tokens": 16, "ignore_eos": True, "temperature": 1, "seed": 2**64 - 1}
    with healthy_neighbour(plain_server.address):
        completion = plain_client.generate([7, 8, 9], top_k=top_k, **options)
    assert_same_output(completion, plain_client.generate([7, 8, 9], **options))


def test_an_oversized_message_fails_alone_with_the_limit(chat_server):
    with healthy_neighbour(chat_server.address):
        errors = errors_from_every_call(chat_server.address, "a" * MAX_MESSAGE_BYTES)
    for error in errors:
        assert error.code == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert str(MAX_MESSAGE_BYTES) in error.message


def test_a_refusal_that_quotes_a_huge_value_still_arrives(plain_server):
    for error in errors_from_every_call(plain_server.address, [5], model="🦊" * 100_000):
        assert (error.code, error.field) == (grpc.StatusCode.NOT_FOUND, "model")


def test_a_request_with_nothing_in_it_is_refused(plain_stub):
    for call, request, field in [
        (plain_stub.Generate, GenerateRequest(), "prompt"),
        (plain_stub.Tokenize, pb.TokenizeRequest(), "prompt"),
        (plain_stub.Cancel, pb.CancelRequest(), "request_id"),
    ]:
        with pytest.raises(grpc.RpcError) as caught:
            call(request)
        error = OctavoError.from_rpc(caught.value)
        assert (error.code, error.field) == (grpc.StatusCode.INVALID_ARGUMENT, field)


def test_an_adapter_that_cannot_be_applied_is_not_ignored(plain_stub):
    request = build_request([5], {"max_tokens": 1}, "")
    request.lora.SetInParent()
    with pytest.raises(grpc.RpcError) as caught:
        plain_stub.Generate(request)
    assert OctavoError.from_rpc(caught.value).field.startswith("lora")


def test_bytes_that_are_no_message_fail_alone(plain_server):
    with (
        healthy_neighbour(plain_server.address),
        grpc.insecure_channel(plain_server.address, channel_options()) as channel,
    ):
        for method in ("Generate", "GenerateStream", "Multiplex"):
            call = channel.stream_stream(f"/octavo_api.v1.Executor/{method}")
            with pytest.raises(grpc.RpcError, match="parsing message"):
                list(call(iter([b"\xff\xff\xff"]), timeout=60))
