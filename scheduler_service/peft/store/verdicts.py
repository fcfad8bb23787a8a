"""Remembers which stored versions can be served, so that each header is read once."""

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
    """Not the error itself, whose traceback would keep the whole header alive."""

    adapter: Adapter
    problem: str = ""
    code: grpc.StatusCode = grpc.StatusCode.OK


class Verdicts:
    """They hold for one capacity. Threads may share it: a race only repeats some work."""

    def __init__(self, store: AdapterStore, capacity: AdapterCapacity) -> None:
        self._store = store
        self._by_digest: dict[str, Verdict] = {}
        # Threads read it while its owner may be changing the original.
        self.capacity = AdapterCapacity()
        self.capacity.CopyFrom(capacity)

    def known(self, digest: str) -> Verdict | None:
        return self._by_digest.get(digest)

    def approve(self, adapter: Adapter) -> None:
        self._by_digest[adapter.digest] = Verdict(adapter)

    def judge(self, digest: str) -> Verdict:
        """May read the file, on which the caller must have a hold."""
        if verdict := self.known(digest):
            return verdict
        path = self._store.path(digest)
        try:
            header, num_bytes = read_stored(path)
            modules, adapter = read_modules(header), describe_stored(path, header, num_bytes, 0)
        except (AdapterFormatError, OSError) as error:
            # Not remembered, as the disk may recover.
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
