"""The multiplexed stream, through the generated stubs."""

import queue
from collections import defaultdict

import grpc
import pytest

from octavo import Completion
from octavo.client.request import build_request
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.wire.limits import MAX_MESSAGE_BYTES
from octavo_api.wire.multiplex import read_columns
from tests.support.neighbour import assert_same_output, healthy_neighbour
from tests.support.serving import random_prompts, wait_until_idle

OPTIONS = {"ignore_eos": True, "logprobs": True}


def start(tag, prompt, **options):
    return pb.TaggedRequest(tag=tag, request=build_request(prompt, OPTIONS | options, ""))


class Stream:
    def __init__(self, stub):
        self._outbox = queue.Queue()
        self.call = stub.Multiplex(iter(self._outbox.get, None), timeout=120)
        self.pieces, self.errors = defaultdict(list), defaultdict(list)
        self.num_messages = 0
        self.tags_in_columns = set()

    def send(self, *starts, **fields):
        self._outbox.put(pb.MultiplexRequest(starts=starts, **fields))

    def half_close(self):
        self._outbox.put(None)

    def read_until(self, condition):
        while not condition():
            self._record(next(self.call))

    def finish(self):
        self.half_close()
        for message in self.call:
            self._record(message)
        assert self.call.code() == grpc.StatusCode.OK

    def has_finished(self, tag):
        return any(piece.finish_reason for piece in self.pieces.get(tag, ()))

    def completion(self, tag):
        *earlier, last = self.pieces[tag]
        assert last.finish_reason and not any(piece.finish_reason for piece in earlier)
        return Completion.join(self.pieces[tag])

    def _record(self, message):
        self.num_messages += 1
        for tagged in message.responses:
            if tagged.HasField("error"):
                self.errors[tagged.tag].append(tagged.error)
            else:
                self.pieces[tagged.tag] += Completion.split(tagged.response)
        for tag, (token_ids, text) in read_columns(message.token_columns):
            self.tags_in_columns.add(tag)
            self.pieces[tag].append(Completion(text, token_ids))


@pytest.fixture
def stream(plain_server, plain_stub):
    stream = Stream(plain_stub)
    yield stream
    stream.half_close()
    stream.call.cancel()
    wait_until_idle(plain_server.address)


def test_a_stream_with_no_requests_ends_cleanly(stream):
    stream.send()
    stream.finish()
    assert stream.num_messages == 0


def test_hundreds_of_requests_finish_after_a_half_close(stream, plain_client):
    prompts = random_prompts([5, 20, 40, 9, 33], 320)
    expected = [plain_client.generate(prompt, max_tokens=8, **OPTIONS) for prompt in prompts]
    # More than a step has rows, so some wait.
    starts = [start(tag, prompts[tag % 5], max_tokens=8) for tag in range(600)]
    stream.send(*starts[:300])
    stream.send(*starts[300:])
    stream.finish()
    for tag in range(600):
        assert_same_output(stream.completion(tag), expected[tag % 5])
    assert not stream.errors
    assert stream.num_messages < sum(map(len, stream.pieces.values()))


@pytest.mark.parametrize("accepts", [False, True])
def test_only_plain_tokens_come_in_columns_and_only_if_accepted(stream, plain_client, accepts):
    plain = {"max_tokens": 30, "logprobs": False, "temperature": 1, "seed": 3}
    extras = [{}, {"seed": 4}, {"logprobs": True}, {"num_sequences": 2}, {"client_id": 0}]
    extras += [{"prompt_logprobs": True}, {"generation_logits": True}]
    starts = [start(tag, [5, 6], **plain | own) for tag, own in enumerate(extras)]
    stream.send(*starts, accepts_token_columns=accepts)
    stream.finish()
    assert stream.tags_in_columns == ({0, 1} if accepts else set())
    for tag, own in enumerate(extras):
        ours = Completion.join(stream.pieces[tag])
        expected = plain_client.generate([5, 6], **OPTIONS | plain | own)
        for one, other in zip(ours.sequences, expected.sequences, strict=True):
            assert (one.token_ids, one.finish_reason) == (other.token_ids, other.finish_reason)
        assert ours.usage.num_output_tokens == expected.usage.num_output_tokens


def test_a_bad_request_fails_alone(stream, plain_client):
    stream.send(
        start(0, [5, 6], max_tokens=8),
        start(1, []),
        start(2, [5], top_p=2),
        pb.TaggedRequest(tag=3),
        start(2**64 - 1, [5, 6], max_tokens=8),
    )
    stream.finish()
    invalid = grpc.StatusCode.INVALID_ARGUMENT.value[0]
    assert {tag: [(e.code, e.field) for e in errors] for tag, errors in stream.errors.items()} == {
        1: [(invalid, "prompt")],
        2: [(invalid, "sampling.top_p")],
        3: [(invalid, "prompt")],
    }
    assert stream.pieces.keys() == {0, 2**64 - 1}
    expected = plain_client.generate([5, 6], max_tokens=8, **OPTIONS)
    for tag in stream.pieces:
        assert_same_output(stream.completion(tag), expected)


def test_every_refusal_of_a_flood_is_answered(stream):
    stream.send(*(pb.TaggedRequest(tag=tag) for tag in range(3000)))
    stream.finish()
    assert [len(stream.errors[tag]) for tag in range(3000)] == [1] * 3000


def test_a_cancel_tag_ends_only_its_request(stream):
    stream.send(start(1, [5]), start(2, [5]))
    stream.read_until(lambda: stream.pieces.keys() == {1, 2})
    stream.send(cancel_tags=[1, 1, 99])
    stream.read_until(lambda: stream.has_finished(1))
    num_pieces = len(stream.pieces[2])
    stream.read_until(lambda: len(stream.pieces[2]) > num_pieces + 2)
    assert not stream.has_finished(2)
    stream.send(cancel_tags=[1, 2])
    stream.finish()
    assert [stream.completion(tag).finish_reason for tag in (1, 2)] == ["cancelled"] * 2
    assert not stream.errors


def test_a_request_can_be_cancelled_in_the_message_that_starts_it(stream):
    stream.send(start(1, [5]), cancel_tags=[1])
    stream.finish()
    assert stream.completion(1).finish_reason == "cancelled"


def test_a_duplicate_tag_is_refused_and_its_holder_goes_on(stream, plain_client):
    stream.send(start(1, [5]), start(1, [6], max_tokens=1))
    stream.read_until(lambda: stream.errors and len(stream.pieces[1]) > 3)
    stream.send(cancel_tags=[1])
    stream.finish()
    (error,) = stream.errors[1]
    assert error.is_duplicate_tag and error.code == grpc.StatusCode.ALREADY_EXISTS.value[0]
    held = stream.completion(1)
    assert_same_output(held, plain_client.generate([5], max_tokens=len(held.token_ids), **OPTIONS))


def test_a_tag_is_free_again_after_its_last_response(stream):
    stream.send(start(1, [5], max_tokens=2))
    stream.read_until(lambda: stream.has_finished(1))
    stream.pieces.clear()
    stream.send(start(1, [5], max_tokens=3))
    stream.finish()
    assert len(stream.completion(1).token_ids) == 3


@pytest.mark.parametrize("is_half_closed", [False, True])
def test_cancelling_the_stream_stops_its_requests(stream, plain_server, is_half_closed):
    stream.send(*(start(tag, [5]) for tag in range(4)))
    if is_half_closed:
        stream.half_close()
    stream.read_until(lambda: len(stream.pieces) == 4)
    assert stream.call.cancel()
    wait_until_idle(plain_server.address)


def test_an_oversized_message_ends_only_its_stream(stream, plain_server):
    with healthy_neighbour(plain_server.address):
        stream.send(start(1, [5]))
        stream.send(start(2, "a" * MAX_MESSAGE_BYTES))
        with pytest.raises(grpc.RpcError, match=str(MAX_MESSAGE_BYTES)) as caught:
            stream.finish()
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
