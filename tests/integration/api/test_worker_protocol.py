"""The Worker service, with the test in a scheduler's place."""

import queue
from contextlib import contextmanager, suppress

import grpc
import pytest

from octavo_api.rpc.transport import channel_options
from octavo_api.v1 import worker_pb2 as pb
from octavo_api.v1.worker_pb2_grpc import WorkerStub
from octavo_api.wire.columns import pack_ints, unpack_ints
from tests.support.rig import RiggedWorker
from tests.support.serving import wait_for

NUM_BLOCKS = 8


@contextmanager
def connect(model, ttl_seconds):
    with (
        RiggedWorker(model, ttl_seconds, kv_blocks=NUM_BLOCKS) as worker,
        grpc.insecure_channel(worker.wait_until_ready(), channel_options()) as channel,
    ):
        yield channel


@pytest.fixture(scope="module")
def channel(plain_model):
    """No lease expires here, so one that can be taken was released."""
    with connect(plain_model, ttl_seconds=3600) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return WorkerStub(channel)


def ask_for_lease(stub, holder="test"):
    return stub.Lease(pb.LeaseRequest(holder=holder, num_valid_token_ids=320)).fencing_token


def take_lease(stub):
    def attempt():
        with suppress(grpc.RpcError):
            return ask_for_lease(stub)

    return wait_for(attempt, "the lease")


def first_step(token, token_ids=(5, 6, 7), slot=0, block_id=0, **overrides):
    sequence = pb.NewSequence(slot=slot, epoch=9, token_ids=pack_ints(token_ids), top_p=1)
    blocks = pb.BlockAppends(
        slots=pack_ints([slot]), indices=pack_ints([0]), block_ids=pack_ints([block_id])
    )
    fields = {
        "step_number": 1,
        "new_sequences": [sequence],
        "block_appends": [blocks],
        "slots": pack_ints([slot]),
        "num_tokens": pack_ints([len(token_ids)]),
    }
    return pb.StepRequest(fencing_token=token, **fields | overrides)


def run_steps(stub, *steps):
    return list(stub.Step(iter(steps), timeout=60))


@contextmanager
def open_stream(stub, token):
    """Yields a function that runs a step, once the stream has run its first."""
    outbox = queue.Queue()
    call = stub.Step(iter(outbox.get, None), timeout=120)

    def run(step):
        outbox.put(step)
        return next(call)

    try:
        run(first_step(token))
        yield run
    finally:
        outbox.put(None)
        call.cancel()


@contextmanager
def refusal(code, match=None):
    with pytest.raises(grpc.RpcError, match=match) as caught:
        yield
    assert caught.value.code() == code


def test_steps_are_answered_in_order_and_renewals_are_not(stub):
    token = take_lease(stub)
    decode = first_step(
        token,
        step_number=2,
        new_sequences=[],
        block_appends=[pb.BlockAppends()],
        num_tokens=pack_ints([1]),
    )
    results = run_steps(stub, first_step(token), pb.StepRequest(fencing_token=token), decode)
    assert [result.step_number for result in results] == [1, 2]
    assert [unpack_ints(r.num_computed_tokens).tolist() for r in results] == [[3], [4]]
    assert [unpack_ints(r.epochs).tolist() for r in results] == [[9], [9]]
    assert [len(unpack_ints(r.token_ids)) for r in results] == [1, 1]


def test_a_leased_worker_refuses_a_second_lease_and_a_second_stream(stub):
    token = take_lease(stub)
    with open_stream(stub, token) as run:
        with refusal(grpc.StatusCode.FAILED_PRECONDITION, "leased to test"):
            ask_for_lease(stub, "rival")
        with refusal(grpc.StatusCode.FAILED_PRECONDITION):
            run_steps(stub, first_step(token, step_number=2))
        assert run(first_step(token, step_number=2)).step_number == 2
    later_token = take_lease(stub)
    assert later_token > token
    assert run_steps(stub, first_step(later_token))


def test_a_wrong_fencing_token_is_refused(stub):
    token = take_lease(stub)
    with refusal(grpc.StatusCode.FAILED_PRECONDITION, "fencing_token"):
        run_steps(stub, first_step(token - 1))
    with (
        open_stream(stub, token) as run,
        refusal(grpc.StatusCode.FAILED_PRECONDITION, "fencing_token"),
    ):
        run(first_step(token + 1, step_number=2))


@pytest.mark.parametrize("count", [0, 321])
def test_a_lease_must_give_a_vocabulary_that_the_model_has(stub, count):
    with refusal(grpc.StatusCode.INVALID_ARGUMENT, "num_valid_token_ids must be from 1 to 320"):
        stub.Lease(pb.LeaseRequest(num_valid_token_ids=count))


@pytest.mark.parametrize(
    ("flaw", "field"),
    [
        ({"step_number": 2}, "step_number"),
        ({"token_ids": [320]}, "token_ids"),
        ({"token_ids": [-1]}, "token_ids"),
        ({"token_ids": [5] * 17}, "num_tokens"),
        ({"slot": 256}, "slot"),
        ({"slot": -1}, "slot"),
        ({"block_id": NUM_BLOCKS}, "block_ids"),
        ({"block_appends": []}, "block_appends"),
        ({"new_sequences": []}, "num_tokens"),
        ({"slots": b"odd"}, "slots"),
        ({"slots": b""}, "slots"),
        ({"slots": pack_ints([0, 0]), "num_tokens": pack_ints([1, 1])}, "slots"),
        ({"num_tokens": pack_ints([4])}, "num_tokens"),
        ({"num_tokens": pack_ints([0])}, "num_tokens"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_step_ends_the_lease_and_not_the_worker(stub, flaw, field):
    (before,) = run_steps(stub, first_step(take_lease(stub)))
    with refusal(grpc.StatusCode.INVALID_ARGUMENT, field):
        run_steps(stub, first_step(take_lease(stub), **flaw))
    (after,) = run_steps(stub, first_step(take_lease(stub)))
    assert (after.token_ids, after.logprobs) == (before.token_ids, before.logprobs)


def test_bytes_that_are_no_step_end_the_lease(channel, stub):
    messages = [first_step(take_lease(stub)).SerializeToString(), b"\xff\xff\xff"]
    with refusal(grpc.StatusCode.INVALID_ARGUMENT):
        list(channel.stream_stream("/octavo_api.v1.Worker/Step")(iter(messages), timeout=20))
    assert run_steps(stub, first_step(take_lease(stub)))


def test_an_expired_lease_is_fenced_out_by_the_next(plain_model):
    with connect(plain_model, ttl_seconds=0.2) as channel:
        stub = WorkerStub(channel)
        old_token = take_lease(stub)
        with open_stream(stub, old_token) as run_old:
            new_token = take_lease(stub)
            with open_stream(stub, new_token) as run_new:
                with refusal(grpc.StatusCode.FAILED_PRECONDITION, "fencing_token"):
                    run_old(first_step(old_token, step_number=2))
                assert run_new(first_step(new_token, step_number=2)).step_number == 2
