"""Who may use an adapter, by its name and by its digest."""

import asyncio
import time

import pytest
from grpc import StatusCode

from scheduler_service.peft.store import name_record
from scheduler_service.peft.store.owners import Ownership
from tests.scheduler_service.peft.shelf import failure
from tests.support.adapters import pieces


def refusal(shelf, *arguments):
    error = failure(shelf.acquire, *arguments)
    return error.code, error.message, error.field


def test_to_other_tenants_an_adapter_is_as_if_unknown(shelf, samples):
    digest = shelf.add(samples[0], "public").digest
    attempts = [("a", tenant, given) for tenant in ("green", "") for given in ("", digest)]
    unknown = [refusal(shelf, *attempt) for attempt in attempts]
    assert {code for code, _, _ in unknown} == {StatusCode.NOT_FOUND}
    adapter = shelf.add(samples[0], "a", ["red", "blue", "red"])
    assert shelf.acquire("a", "red") == shelf.acquire("public", "green") == adapter
    assert [refusal(shelf, *attempt) for attempt in attempts] == unknown
    shelf.remove("a")
    assert [refusal(shelf, *attempt) for attempt in attempts] == unknown


def test_a_tenants_list_has_only_what_it_may_use(shelf, sample):
    for name, tenants in {"a": ["red", "blue"], "b": ["green"], "c": None, "d": ["red"]}.items():
        shelf.add(sample, name, tenants)
    assert [info.tenants for info in shelf.describe()] == [["blue", "red"], ["green"], [], ["red"]]
    page = shelf.describe(limit=2, tenant="red")
    assert [(info.name, info.tenants) for info in page] == [("a", ["red"]), ("c", [])]
    assert shelf.names("") == ["c"]
    assert shelf.describe(name="b", tenant="red") == []


def test_a_digest_opens_only_what_the_tenant_had_under_that_name(shelf, samples):
    reds = shelf.add(samples[0], "a", ["red"])
    blues = shelf.add(samples[1], "a", ["blue"])
    shelf.add(samples[2], "public")
    assert shelf.acquire("a", "red", reds.digest) == reds
    assert shelf.acquire("a", "blue", blues.digest) == blues
    for attempt in (
        ("a", "red", ""),
        ("a", "red", blues.digest),
        ("a", "blue", reds.digest),
        ("public", "blue", reds.digest),
    ):
        assert refusal(shelf, *attempt)[0] == StatusCode.NOT_FOUND
    assert refusal(shelf, "a", "red", reds.digest[:12])[0] == StatusCode.INVALID_ARGUMENT


def test_a_removed_version_resumes_elsewhere_until_its_grace_ends(open_shelf, sample, monkeypatch):
    one, other = open_shelf(), open_shelf()
    adapter = one.add(sample)
    one.remove("a")
    one.library.close()
    assert other.collected() == [adapter.path]
    assert other.acquire("a", "", adapter.digest) == adapter
    other.library.release(adapter)
    later = time.time() + name_record.GRACE_SECONDS
    monkeypatch.setattr(time, "time", lambda: later)
    assert "kept only for a while" in refusal(other, "a", "", adapter.digest)[1]
    assert other.collected() == other.files("names") == []


def test_a_names_history_is_bounded_and_repeats_take_none_of_it(shelf, samples, monkeypatch):
    monkeypatch.setattr(name_record, "MAX_RETIRED", 1)
    monkeypatch.setattr(name_record, "MAX_VERSIONS", 1)
    first, second, *_ = (shelf.add(samples[index]) for index in (0, 1, 2, 2))
    assert shelf.acquire("a", "", second.digest) == second
    assert refusal(shelf, "a", "", first.digest)[0] == StatusCode.NOT_FOUND


def test_new_weights_keep_the_names_owners_until_others_are_given(open_shelf, samples):
    shelf = open_shelf()
    shelf.add(samples[0], "support", ["acme"])
    second = open_shelf().add(samples[1], "support")
    assert shelf.owners() == {"support": ["acme"]}
    assert shelf.acquire("support", "acme") == second
    for digest in ("", second.digest):
        assert refusal(shelf, "support", "initech", digest)[0] == StatusCode.NOT_FOUND
    shelf.add(samples[1], "support", ["initech"])
    assert shelf.owners() == {"support": ["initech"]}
    shelf.add(samples[1], "support", ())
    assert shelf.acquire("support", "anyone") == second


def test_owners_given_during_an_upload_are_not_undone_by_it(shelf, samples):
    async def overtaken():
        for piece in pieces(samples[1]):
            yield piece
        await asyncio.to_thread(shelf.add, samples[0], "a", ["acme"])

    shelf.add(samples[0], "a")
    assert asyncio.run(shelf.library.add("a", overtaken(), Ownership())).info.tenants == ["acme"]


def test_a_requests_files_own_a_new_name_and_change_no_owners(shelf, samples):
    shelf.add(samples[0], "shared", ["acme", "initech"])
    shelf.add(samples[0], "public")
    for name in ("new", "shared", "public"):
        shelf.add(samples[1], name, sender="acme")
    shelf.add(samples[1], "anonymous", sender="")
    expected = {"anonymous": [], "new": ["acme"], "public": [], "shared": ["acme", "initech"]}
    assert shelf.owners() == expected


@pytest.mark.parametrize("sender", ["initech", ""])
def test_a_requests_files_cannot_replace_another_tenants_adapter(sender, shelf, samples):
    kept = shelf.add(samples[0], "a", ["acme"])
    assert failure(shelf.add, samples[1], "a", None, sender).code == StatusCode.PERMISSION_DENIED
    assert (shelf.acquire("a", "acme"), shelf.files("versions")) == (kept, [kept.path])


def test_an_unknown_owner_is_refused_by_name(shelf, sample):
    assert "no tenant 'nobody'" in failure(shelf.add, sample, "a", ["acme", "nobody"]).message
    assert shelf.names() == []


@pytest.mark.parametrize("tenants", [[""], ["x" * 257], [str(index) for index in range(65)]])
def test_bad_owners_are_refused(shelf, sample, tenants):
    error = failure(shelf.add, sample, "a", tenants)
    assert (error.code, error.field) == (StatusCode.INVALID_ARGUMENT, "tenants")
    assert shelf.names() == []
