"""The adapters that tenants manage themselves."""

import asyncio

import pytest
from grpc import StatusCode

from octavo_api.auth.key_files import TenantRules
from octavo_api.v1.adapter_pb2 import AdapterFile, UpdateAdapterRequest
from scheduler_service.peft.store import library
from scheduler_service.peft.store.library import Manager
from scheduler_service.peft.store.owners import Ownership
from tests.scheduler_service.peft.shelf import failure, stream
from tests.support.adapters import pieces

RED, BLUE = Manager("red's key", "red"), Manager("blue's key", "b/l ü")


def test_tenants_use_one_name_without_seeing_each_other(shelf, samples):
    shared, reds, blues = (
        shelf.add(sample, manager=manager).digest
        for sample, manager in zip(samples, (Manager(), RED, BLUE), strict=True)
    )
    assert [shelf.served("a", it) for it in ("red", BLUE.tenant, "x")] == [reds, blues, shared]
    (info,) = shelf.describe(tenant="red")
    assert (info.name, info.digest, info.managing_tenant) == ("a", reds, "red")
    assert shelf.owners() == {"@b%2Fl%20%C3%BC/a": [BLUE.tenant], "@red/a": ["red"], "a": []}
    for name in ("@red/a", f"a@{reds}", f"@red/a@{reds}"):
        assert failure(shelf.served, name, BLUE.tenant).code == StatusCode.NOT_FOUND
    assert failure(shelf.acquire, "a", BLUE.tenant, reds).code == StatusCode.NOT_FOUND
    # A stream that began on the shared adapter still resumes on it.
    assert shelf.acquire("a", "red", shared).digest == shared
    shelf.remove("@red/a")
    assert (shelf.served("a", "red"), shelf.served("a", BLUE.tenant)) == (shared, blues)


def test_a_tenant_changes_only_its_own_adapters(shelf, samples):
    for sample in samples[:2]:
        for name, tenants in {
            "public": (),
            "given": ["red"],
            "hidden": ["x"],
            "@x/own": None,
        }.items():
            shelf.add(sample, name, tenants, manager=Manager("ops"))
    before = shelf.audit()
    denied, unknown = StatusCode.PERMISSION_DENIED, StatusCode.NOT_FOUND
    cases = {
        "public": denied,
        "given": denied,
        "hidden": unknown,
        "@x/own": unknown,
        "own": unknown,
    }
    for name, code in cases.items():
        assert failure(shelf.remove, name, RED).code == code
        assert failure(lambda it: shelf.update(it, RED, rollback={}), name).code == code
    for name, tenants in (("@x/own", None), ("mine", ()), ("mine", ["x"]), ("served", None)):
        failure(lambda *it: shelf.add(samples[2], *it, manager=RED), name, tenants)
    assert shelf.audit() == before
    assert [it.added_by for it in shelf.describe(tenant="red", with_versions=True)[0].versions] == [
        "",
        "",
    ]


def test_a_tenants_names_are_limited(open_shelf, samples):
    shelf = open_shelf(rules=TenantRules(max_adapters=1))
    shelf.add(samples[0], manager=RED)
    assert "max_adapters of 1" in failure(lambda: shelf.add(samples[0], "b", manager=RED)).message
    shelf.add(samples[1], manager=RED)
    shelf.add(samples[1], "b", manager=BLUE)
    shelf.remove("a", RED)
    shelf.add(samples[0], "b", manager=RED)
    assert shelf.names("red") == ["b"]


def test_a_tenants_history_gives_way_to_its_own_uploads_and_to_no_one_elses(open_shelf, samples):
    size = open_shelf(state=None).add(samples[0]).num_bytes
    shelf = open_shelf(rules=TenantRules(max_adapter_bytes=size * 5 // 2))
    _, second, third = (shelf.add(sample, manager=RED).digest for sample in samples)
    assert (shelf.history(tenant="red"), len(shelf.files("versions"))) == ([third, second], 2)
    shelf.add(samples[0], "b", manager=RED)
    assert second not in shelf.history(tenant="red")
    error = failure(lambda: shelf.add(samples[1], manager=RED, canary_percent=5))
    assert (error.code, error.field) == (StatusCode.RESOURCE_EXHAUSTED, "max_adapter_bytes")
    assert shelf.add(samples[1], manager=BLUE).digest == second


def test_an_endless_upload_stops_at_the_tenants_quota(open_shelf):
    async def endless():
        while True:
            yield AdapterFile(name="adapter_model.safetensors", data=bytes(1000))

    shelf = open_shelf(rules=TenantRules(max_adapter_bytes=10_000))
    error = failure(asyncio.run, shelf.library.add("a", endless(), Ownership(), RED))
    assert (error.field, shelf.files("uploads")) == ("max_adapter_bytes", [])


def test_a_tenants_stalled_uploads_do_not_hold_up_another(open_shelf, sample, monkeypatch):
    async def stalling():
        yield await asyncio.Future()

    async def race(add):
        stalled = [asyncio.create_task(add("a", stalling(), Ownership(), RED)) for _ in range(8)]
        await asyncio.sleep(0)
        await asyncio.wait_for(add("a", stream(pieces(sample)), Ownership(), BLUE), 60)
        assert not any(task.done() for task in stalled)

    monkeypatch.setattr(library, "_MAX_REGISTRATIONS", 5)
    asyncio.run(race(open_shelf().library.add))


def test_a_tenants_many_changes_do_not_hold_up_anothers(shelf, samples):
    for manager in (RED, BLUE):
        shelf.add(samples[0], manager=manager)
        shelf.add(samples[1], manager=manager, canary_percent=0)

    async def race():
        changes = (
            shelf.library.update(UpdateAdapterRequest(name="a", split={"percent": share}), manager)
            for share, manager in enumerate([*[RED] * 30, BLUE], 1)
        )
        await asyncio.gather(*changes)

    asyncio.run(race())
    order = [line["who"] for line in shelf.audit() if line["action"] == "split"]
    assert order.index(BLUE.identity) < 20


@pytest.mark.parametrize(("given", "owners"), [(None, ["red"]), ((), []), (["x"], ["x"])])
def test_an_uploaded_owners_file_counts_unless_owners_are_given(given, owners, shelf, sample):
    files = [*pieces(sample), AdapterFile(name="owners.toml", data=b'tenants = ["red"]')]
    asyncio.run(shelf.library.add("a", stream(files), Ownership(given)))
    assert shelf.owners() == {"a": owners}
