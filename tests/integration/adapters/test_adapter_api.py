"""Registering, naming and listing adapters on a server with room for them all."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from octavo import (
    AsyncClient,
    LoraCacheFullException,
    OctavoError,
    PeftTaskNotCachedException,
)
from octavo_api.v1 import adapter_pb2
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from octavo_api.wire.limits import MAX_MESSAGE_BYTES
from tests.support.adapters import pieces
from tests.support.checkpoints import tiny_model
from tests.support.neighbour import healthy_neighbour
from tests.support.served_adapters import OPTIONS, PROMPT, listed, make_sample
from tests.support.serving import wait_for


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def samples(model, tmp_path_factory):
    return [make_sample(tmp_path_factory.mktemp("sample"), model, seed) for seed in range(2)]


@pytest.fixture
def client(plain_client):
    """Other tests share the server, so it is left with no names."""
    yield plain_client
    for name in listed(plain_client):
        plain_client.remove_adapter(name)


def test_an_adapter_with_owners_is_theirs_alone(client, plain_server, samples):
    added = client.add_adapter("a", samples[0].folder, tenants=["red", "blue"])
    assert added.tenants == listed(client)["a"].tenants == ["blue", "red"]
    samples[0].assert_served_as(client, "a", tenant="red")
    with pytest.raises(PeftTaskNotCachedException):
        client.generate(PROMPT, adapter="a", tenant="green", **OPTIONS)
    with pytest.raises(OctavoError, match="must be a list"):
        client.add_adapter("a", samples[0].folder, tenants="red")
    with grpc.insecure_channel(plain_server.address) as channel:
        stub = ExecutorStub(channel)
        for tenant, owners in {"red": [["red"]], "green": [], "": []}.items():
            request = adapter_pb2.ListAdaptersRequest(tenant=tenant, is_for_tenant=True)
            assert [info.tenants for info in stub.ListAdapters(request).adapters] == owners
        late = [adapter_pb2.AddAdapterRequest(name="b", tenants=given) for given in ([], ["red"])]
        with pytest.raises(grpc.RpcError, match="first message"):
            stub.AddAdapter(iter(late))


def test_only_an_explicit_request_changes_who_may_use_a_name(client, samples):
    client.add_adapter("support", samples[0].folder, tenants=["acme"])
    assert client.add_adapter("support", samples[1].folder).tenants == ["acme"]
    for name in ("support", "new"):
        samples[0].assert_served_as(client, name, adapter_files=samples[0].files, tenant="acme")
        assert listed(client)[name].tenants == ["acme"]
    with pytest.raises(OctavoError, match="belongs to other tenants"):
        client.generate(PROMPT, adapter="new", adapter_files=samples[1].files, **OPTIONS)
    with pytest.raises(OctavoError, match="one or the other"):
        client.add_adapter("support", samples[1].folder, tenants=["acme"], public=True)
    assert client.add_adapter("support", samples[1].folder, public=True).tenants == []
    samples[1].assert_served_as(client, "support", tenant="initech")


@pytest.mark.parametrize("task_id", [0, 2**64 - 1])
def test_a_task_id_is_the_name_that_spells_it(client, samples, task_id):
    assert client.add_adapter(task_id, samples[0].folder).name == str(task_id)
    samples[0].assert_served_as(client, task_id)
    samples[0].assert_served_as(client, str(task_id))
    client.remove_adapter(task_id)
    with pytest.raises(PeftTaskNotCachedException, match=str(task_id)):
        client.generate(PROMPT, adapter=task_id, **OPTIONS)


def test_files_sent_with_a_request_register_it(client, samples):
    for sample in samples:
        sample.assert_served_as(client, 7, adapter_files=sample.files)
        sample.assert_served_as(client, 7)
    with pytest.raises(OctavoError, match="one of name and task_id"):
        client.generate(PROMPT, adapter_files=samples[0].files, **OPTIONS)


def test_requests_that_race_for_one_name_each_get_the_weights_they_sent(client, samples):
    def send(sample):
        return client.generate(PROMPT, adapter="contested", adapter_files=sample.files, **OPTIONS)

    with ThreadPoolExecutor(6) as threads:
        completions = list(threads.map(send, samples * 3))
    for sample, completion in zip(samples * 3, completions, strict=True):
        sample.assert_gave(completion)


def test_a_pickle_and_safetensors_are_one_adapter(client, samples, tmp_path):
    folder = samples[0].folder
    torch.save(load_file(folder / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    (tmp_path / "adapter_config.json").write_bytes(samples[0].files["adapter_config.json"])
    assert client.add_adapter("bin", tmp_path).digest == client.add_adapter("safe", folder).digest
    samples[0].assert_served_as(client, "bin")


def test_broken_files_fail_alone_and_leave_the_name_as_it_was(
    plain_server, client, samples, tmp_path
):
    good, weights = samples[0].files, "adapter_model.safetensors"
    foreign = make_sample(
        tmp_path, tiny_model("gpt2"), target_modules=["c_attn"], fan_in_fan_out=True
    )
    broken = {
        weights: good | {weights: good[weights][:-100]},
        "c_attn": foreign.files,
        "pickles are not accepted": {"adapter_model.bin": b"pickle"},
        "is not a known file": good | {"../adapter_config.json": b"{}"},
    }
    client.add_adapter("a", samples[1].folder)
    with healthy_neighbour(plain_server.address):
        for reason, files in broken.items():
            with pytest.raises(OctavoError, match=reason) as at_upload:
                client.add_adapter("a", files.items())
            with pytest.raises(OctavoError, match=reason) as in_request:
                client.generate(PROMPT, adapter="a", adapter_files=files, **OPTIONS)
            assert at_upload.value.code == in_request.value.code == grpc.StatusCode.INVALID_ARGUMENT
    samples[1].assert_served_as(client, "a")


def test_a_source_that_fails_midway_raises_its_own_error(client, samples):
    def failing():
        yield from samples[0].files.items()
        raise OSError("the share went away")

    with pytest.raises(OSError, match="the share went away"):
        client.add_adapter("a", failing())
    assert not listed(client)


def test_the_typed_errors_on_every_kind_of_call(plain_server, client, model, samples, tmp_path):
    huge = make_sample(tmp_path, model, r=257, target_modules=["q_proj"])
    cases = {
        PeftTaskNotCachedException: {"adapter": "unknown"},
        LoraCacheFullException: {"adapter": "huge", "adapter_files": huge.files},
    }
    with pytest.raises(LoraCacheFullException, match="rank 257"):
        client.add_adapter("huge", huge.folder)
    for kind, options in cases.items():
        with pytest.raises(kind):
            client.generate(PROMPT, **options, **OPTIONS)
        with pytest.raises(kind):
            next(client.stream(PROMPT, **options, **OPTIONS))

    async def multiplexed():
        requests = [*cases.values(), {"adapter": "a", "adapter_files": samples[0].files}]
        async with AsyncClient(plain_server.address) as own, own.multiplex() as multiplexer:
            calls = (multiplexer.generate(PROMPT, **options, **OPTIONS) for options in requests)
            return await asyncio.gather(*calls, return_exceptions=True)

    *errors, completion = asyncio.run(multiplexed())
    assert [type(error) for error in errors] == list(cases)
    samples[0].assert_gave(completion)


def test_the_async_clients_calls(plain_server, client, samples):
    async def run():
        async with AsyncClient(plain_server.address) as own:
            added = await own.add_adapter("a", samples[0].folder)
            samples[0].assert_gave(await own.generate(PROMPT, adapter="a", **OPTIONS))
            assert await own.reset_adapter_device_cache() >= 1
            (adapter,) = await own.list_adapters()
            assert (adapter.digest, adapter.residency[0].is_on_device) == (added.digest, False)
            await own.remove_adapter("a")
            with pytest.raises(OctavoError, match="no adapter is named 'a'"):
                await own.remove_adapter("a")

    asyncio.run(run())


def test_cancelling_an_async_upload_stops_it(plain_server, client, samples):
    has_begun, is_cancelled = threading.Event(), threading.Event()

    def slow():
        has_begun.set()
        is_cancelled.wait(60)
        yield from samples[0].files.items()

    async def run():
        async with AsyncClient(plain_server.address) as own:
            upload = asyncio.create_task(own.add_adapter("a", slow()))
            await asyncio.to_thread(wait_for, has_begun.is_set, "the upload")
            upload.cancel()
            await asyncio.wait([upload])
            is_cancelled.set()

    # This waits for the upload's thread.
    asyncio.run(run())
    assert not listed(client)


def test_tens_of_megabytes_pass_through_a_default_client(
    chat_model, chat_server, chat_client, tmp_path
):
    model = AutoModelForCausalLM.from_pretrained(chat_model)
    large = make_sample(tmp_path, model, r=64, target_modules=["embed_tokens", "lm_head"])
    messages = (adapter_pb2.AddAdapterRequest(name="large", files=[p]) for p in pieces(tmp_path))
    with grpc.insecure_channel(chat_server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        added = ExecutorStub(channel).AddAdapter(messages).adapter
    assert added.num_bytes > 24 << 20
    large.assert_served_as(chat_client, "large")
    assert chat_client.add_adapter("large", large.files.items()).digest == added.digest
    with pytest.raises(OctavoError, match=str(MAX_MESSAGE_BYTES)):
        chat_client.generate(PROMPT, adapter="large", adapter_files=large.files, **OPTIONS)
    chat_client.remove_adapter("large")
