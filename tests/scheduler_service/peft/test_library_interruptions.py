"""What other callers, and callers that vanish, do to a call in progress."""

import asyncio

import grpc

from scheduler_service.peft.store import library
from scheduler_service.peft.store.owners import Ownership
from scheduler_service.peft.store.store import AdapterStore
from tests.scheduler_service.peft.shelf import failure
from tests.support.adapters import pieces


def test_a_stalled_upload_is_dropped(shelf, sample, monkeypatch):
    async def stalling():
        yield next(pieces(sample))
        await asyncio.Future()

    monkeypatch.setattr(library, "MAX_UPLOAD_PAUSE_SECONDS", 0.01)
    error = failure(
        asyncio.run, asyncio.wait_for(shelf.library.add("a", stalling(), Ownership()), 60)
    )
    assert error.code == grpc.StatusCode.DEADLINE_EXCEEDED
    assert not shelf.files("uploads")


def test_a_removal_during_a_listing_does_not_shorten_the_page(shelf, sample, monkeypatch):
    for name in "abcd":
        shelf.add(sample, name)
    read_names = AdapterStore.read_names

    def read_then_remove(store, tenant, after):
        records = read_names(store, tenant, after)
        yield next(records)
        store.remove("b", "")
        yield from records

    monkeypatch.setattr(AdapterStore, "read_names", read_then_remove)
    assert [info.name for info in shelf.describe(limit=2)] == ["a", "c"]
