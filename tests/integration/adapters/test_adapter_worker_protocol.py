"""The Worker's adapter calls, with the test in a scheduler's place."""

import json

import grpc
import pytest

from octavo_api.adapter_format import LENGTH_BYTES, header_size
from octavo_api.v1 import worker_pb2 as pb
from octavo_api.v1.worker_pb2_grpc import WorkerStub
from octavo_api.wire.columns import pack_ints, unpack_floats, unpack_ints
from tests.integration.api.test_worker_protocol import (
    connect,
    first_step,
    refusal,
    run_steps,
    take_lease,
)
from tests.support import parity
from tests.support.checkpoints import tiny_model
from tests.support.served_adapters import make_sample

INVALID = grpc.StatusCode.INVALID_ARGUMENT
PROMPT = [5, 6, 7]
MODULE = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def stub(plain_model):
    with connect(plain_model, ttl_seconds=3600) as channel:
        yield WorkerStub(channel)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """It takes two pages."""
    return make_sample(tmp_path_factory.mktemp("sample"), tiny_model(), use_dora=True)


@pytest.fixture(scope="module")
def data(stub, sample):
    return sample.stored(stub.GetInfo(pb.GetInfoRequest()).adapters)


@pytest.fixture(scope="module")
def expected(sample):
    best = parity.teacher_forced(sample.model, PROMPT, [0])[0].max(dim=0)
    return int(best.indices), pytest.approx(float(best.values), abs=1e-3)


@pytest.fixture
def token(stub, data, expected):
    """Whatever the test did with the lease, the worker must then load and run an adapter."""
    token = take_lease(stub)
    yield token
    put(stub, token, data)
    ensure(stub, token)
    step = first_step(token, PROMPT)
    step.new_sequences[0].adapter_slot = 1
    (result,) = run_steps(stub, step)
    assert (*unpack_ints(result.token_ids), *unpack_floats(result.logprobs)) == expected


def put(stub, token, data, pages=(3, 0), **overrides):
    fields = {"host_pages": pack_ints(pages), "num_bytes": len(data)} | overrides
    header = pb.PutAdapterRequest(fencing_token=token, **fields)
    stub.PutAdapter(iter([header, pb.PutAdapterRequest(data=data)]), timeout=60)


def ensure(stub, token, host=(3, 0), device=(7, 2), slot=1):
    request = pb.EnsureAdapterRequest(
        fencing_token=token, host_pages=pack_ints(host), device_pages=pack_ints(device), slot=slot
    )
    stub.EnsureAdapter(request, timeout=60)


def with_entry(data, part, **changes):
    """The file with a tensor's entry changed, or with no changes dropped."""
    header = json.loads(data[LENGTH_BYTES : header_size(data)])
    entry = header.pop(f"{MODULE}.{part}")
    if changes:
        header[f"{MODULE}.{part}"] = entry | changes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text + data[header_size(data) :]


def test_a_wrong_fencing_token_is_refused(stub, token, data):
    put(stub, token, data)
    with refusal(grpc.StatusCode.FAILED_PRECONDITION, "fencing_token"):
        put(stub, token - 1, data)
    with refusal(grpc.StatusCode.FAILED_PRECONDITION, "fencing_token"):
        ensure(stub, token + 1)


def test_a_new_lease_starts_with_no_adapters(stub, token):
    with refusal(INVALID, "do not hold an adapter"):
        ensure(stub, token)


def test_bad_pages_and_slots_are_refused(stub, token, data):
    put(stub, token, data)
    for pages in ([], [1], [1, 2, 4], [1, 1], [-1, 1], [1, 2**31 - 1]):
        with refusal(INVALID, "host_pages"):
            put(stub, token, data, pages)
        with refusal(INVALID, "host_pages"):
            ensure(stub, token, host=pages)
        with refusal(INVALID, "device_pages"):
            ensure(stub, token, device=pages)
    with refusal(INVALID, "host_pages"):
        put(stub, token, data, host_pages=b"odd")
    for slot in (-1, 1024):
        with refusal(INVALID, "slot"):
            ensure(stub, token, slot=slot)


def test_an_adapter_that_is_partly_overwritten_is_gone(stub, token, data):
    put(stub, token, data, [3, 0])
    put(stub, token, data, [1, 0])
    with refusal(INVALID, "do not hold an adapter"):
        ensure(stub, token, host=[3, 0])


def test_a_size_that_is_not_the_files_is_refused(stub, token, data):
    for num_bytes in (0, -1, 1 << 60, len(data) - 1, len(data) + 1):
        with refusal(INVALID, "num_bytes"):
            put(stub, token, data, num_bytes=num_bytes)


FLAWS = {
    "not safetensors": lambda data: b"rubbish",
    "cut short": lambda data: data[:-8],
    "a later version": lambda data: data.replace(b'version\\":1', b'version\\":9'),
    "another model's": lambda data: data.replace(b"q_proj", b"x_proj"),
    "no A": lambda data: with_entry(data, "a"),
    "no B": lambda data: with_entry(data, "b"),
    "integers": lambda data: with_entry(data, "a", dtype="I32"),
    "transposed": lambda data: with_entry(data, "b", shape=[4, 96]),
    "a short magnitude": lambda data: with_entry(data, "magnitude", shape=[1], data_offsets=[0, 4]),
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_bad_file_is_refused(stub, token, data, flaw):
    with refusal(INVALID):
        put(stub, token, FLAWS[flaw](data))
    with refusal(INVALID, "do not hold an adapter"):
        ensure(stub, token)
