"""Caches which stored versions can be served, so that each header is read once."""

from dataclasses import dataclass, replace

import grpc

from octavo_api.adapter_format import AdapterFormatError, read_modules
from octavo_api.errors import OctavoError
from octavo_api.v1.worker_pb2 import AdapterCapacity
from scheduler_service.adapter import Adapter
from scheduler_service.peft.formats.fit import count_pages, describe_stored, read_stored
from scheduler_service.peft.store.store import AdapterStore


@dataclass(frozen=True, slots=True)
class Verdict:
    """A problem is kept as text, because an exception's traceback would keep the header alive."""

    adapter: Adapter
    problem: str = ""
    code: grpc.StatusCode = grpc.StatusCode.OK


class Verdicts:
    """The verdicts for one capacity. Threads may share it, since a race only repeats work."""

    def __init__(self, store: AdapterStore, capacity: AdapterCapacity) -> None:
        self._store = store
        self._by_digest: dict[str, Verdict] = {}
        # Threads read this copy while the event loop may be changing the original.
        self.capacity = AdapterCapacity()
        self.capacity.CopyFrom(capacity)

    def approve(self, adapter: Adapter) -> None:
        self._by_digest[adapter.digest] = Verdict(adapter)

    def judge(self, digest: str) -> Verdict:
        """This may read the version's file. Unless the caller holds that, it may be gone."""
        if verdict := self._by_digest.get(digest):
            return verdict
        path = self._store.path(digest)
        try:
            header, num_bytes = read_stored(path)
            modules, adapter = read_modules(header), describe_stored(path, header, num_bytes, 0)
        except (AdapterFormatError, OSError) as error:
            # This verdict is not cached, because the disk may recover.
            reason = error.strerror if isinstance(error, OSError) else error
            problem = f"the adapter cannot be read ({reason}); add it again"
            return Verdict(Adapter(digest, path, 0, 0, 0), problem, grpc.StatusCode.DATA_LOSS)
        try:
            verdict = Verdict(replace(adapter, num_pages=count_pages(modules, self.capacity)))
        except OctavoError as error:
            verdict = Verdict(adapter, error.message, error.code)
        self._by_digest[digest] = verdict
        return verdict

    def forget_deleted(self) -> None:
        for digest in self._by_digest.copy():
            if not self._store.space.is_stored(digest):
                self._by_digest.pop(digest, None)
