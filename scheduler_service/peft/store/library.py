"""The registered adapters, for the event loop. File work runs on threads."""

import asyncio
import bisect
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import grpc

from octavo_api.adapter_folder import find_files
from octavo_api.errors import OctavoError
from octavo_api.runtime.process import StartupError
from octavo_api.v1 import adapter_pb2, worker_pb2
from scheduler_service.adapter import Adapter
from scheduler_service.peft.refusals import (
    disk_failure,
    is_disk_full,
    unknown_name,
    unknown_version,
)
from scheduler_service.peft.store import adapter_dir
from scheduler_service.peft.store.name_record import (
    DIGEST,
    check_name,
    checked_tenants,
    is_valid_name,
)
from scheduler_service.peft.store.registration import Registration
from scheduler_service.peft.store.store import AdapterStore
from scheduler_service.peft.store.verdicts import Verdicts

# How long a replaced or removed version can still be had by its digest, to resume a stream.
GRACE_SECONDS = 600.0
COLLECT_SECONDS = 60.0
_NUM_THREADS = 4
# Each keeps a file open. Others wait their turn.
_MAX_REGISTRATIONS = 64
# A client that has silently gone would keep its turn, and its share of the quota, for hours.
MAX_UPLOAD_PAUSE_SECONDS = 300.0

_T = TypeVar("_T")
logger = logging.getLogger(__name__)


class AdapterLibrary:
    def __init__(
        self,
        state_dir: Path | None,
        quota_bytes: int,
        capacity: Callable[[], worker_pb2.AdapterCapacity],
    ) -> None:
        """Without `state_dir`, adapters lie in a temporary folder until `close`."""
        root = state_dir / "adapters" if state_dir else None
        self._store = AdapterStore(root, quota_bytes, GRACE_SECONDS)
        self._capacity = capacity
        self._verdicts = Verdicts(self._store, worker_pb2.AdapterCapacity())
        # Apart, so that a request never waits for the store's lock, nor an upload's next piece
        # for a conversion.
        self._lookups = ThreadPoolExecutor(_NUM_THREADS, "adapter-names")
        self._short_work = ThreadPoolExecutor(_NUM_THREADS, "adapter-files")
        self._long_work = ThreadPoolExecutor(_NUM_THREADS, "adapter-import")
        self._turns = asyncio.Semaphore(_MAX_REGISTRATIONS)
        self._closed = threading.Event()
        # On a timer, as nothing announces the end of a grace time or another scheduler's death.
        self._collector = threading.Thread(
            target=self._collect_until_closed, name="adapter-collector", daemon=True
        )
        self._collector.start()

    async def add(
        self, name: str, files: AsyncIterator[adapter_pb2.AdapterFile], tenants: Iterable[str] = ()
    ) -> Adapter:
        """Registers an upload, and takes a hold on it for the caller to release.

        It is public unless `tenants` are given. It replaces whatever has the name, whoever owns it.
        """

        async def spool(registration: Registration) -> None:
            while (piece := await _next_piece(files)) is not None:
                await _run(self._short_work, registration.append, piece)

        return await self._register(name, checked_tenants(tenants), spool)

    async def add_folder(self, folder: Path) -> list[str]:
        """Registers each subfolder under its name, skipping broken ones. Returns the names."""
        verdicts = self._current_verdicts()
        try:
            subfolders = await asyncio.wrap_future(self._short_work.submit(_subfolders, folder))
        except OSError as error:
            raise StartupError(f"cannot read the adapter folder {folder}: {error}") from None
        waiting, names = iter(subfolders), []

        async def work() -> None:
            for subfolder in waiting:
                try:
                    await self._add_subfolder(subfolder, verdicts)
                    names.append(subfolder.name)
                except (OctavoError, OSError, ValueError) as error:
                    logger.warning("Skipping the adapter in %s: %s", subfolder, error)

        async with asyncio.TaskGroup() as group:
            for _ in range(_NUM_THREADS):
                group.create_task(work())
        return sorted(names)

    async def acquire(self, name: str, tenant: str = "", digest: str = "") -> Adapter:
        """Takes a hold on what the name points at now, for the caller to release.

        With `digest` it is that version, if the name points at it or did within the grace time.
        Either way, one that the tenant may not use is refused just like one that is not there.
        """
        verdicts = self._current_verdicts()
        if digest and not DIGEST.fullmatch(digest):
            raise OctavoError.invalid("lora", "a digest must be 64 lower-case hex digits")
        lookup = self._lookups.submit(self._acquire, name, tenant, digest, verdicts)
        try:
            return await _result(lookup)
        except asyncio.CancelledError:
            # The thread goes on, and nobody is left to release what it gets.
            lookup.add_done_callback(self._release_unclaimed)
            raise

    def release(self, adapter: Adapter) -> None:
        if self._store.holds.release(adapter.digest):
            with suppress(RuntimeError):  # The library is closing, which unlocks everything.
                self._lookups.submit(self._store.holds.settle)

    async def remove(self, name: str) -> None:
        """Forgets the name. Its version lasts for the grace time, and while it is held."""
        if not is_valid_name(name) or not await _run(self._short_work, self._store.remove, name):
            raise unknown_name(name, "name")

    async def describe(
        self, after: str, limit: int, name: str = "", tenant: str | None = None
    ) -> list[adapter_pb2.AdapterInfo]:
        """Up to `limit` names that sort after `after`, without their residency.

        With `tenant`, only those that it may use, and with no other owner shown.
        """
        names = []
        if not name:
            names = await _run(self._long_work, self._store.read_names, tenant)
        elif is_valid_name(name):
            pointer = await _run(self._lookups, self._store.find, name, tenant)
            names = [name] if pointer else []
        names = names[bisect.bisect_right(names, after) :]
        if not names:
            return []
        threads = self._lookups if name else self._long_work
        return await _run(threads, self._describe, names, limit, tenant, self._current_verdicts())

    def collect(self) -> None:
        """Reclaims what no scheduler wants any more. It blocks, and also runs by itself."""
        self._store.collect()
        self._verdicts.forget_deleted()

    def close(self) -> None:
        """Waits for file work that is under way."""
        self._closed.set()
        self._long_work.shutdown(cancel_futures=True)
        self._short_work.shutdown()
        self._lookups.shutdown()
        self._collector.join()
        self._store.close()

    def _acquire(self, name: str, tenant: str, digest: str, verdicts: Verdicts) -> Adapter:
        pointer = self._store.hold(name, tenant, digest) if is_valid_name(name) else None
        if pointer is None:
            raise unknown_version(name, digest) if digest else unknown_name(name, "lora")
        try:
            verdict = verdicts.judge(pointer.digest)
            if verdict.problem:
                raise OctavoError(verdict.code, f"adapter {name!r}: {verdict.problem}", "lora")
        except BaseException:
            self._store.holds.release(pointer.digest)
            self._store.holds.settle()
            raise
        return verdict.adapter

    def _release_unclaimed(self, lookup: Future[Adapter]) -> None:
        if not lookup.cancelled() and not lookup.exception():
            self.release(lookup.result())

    async def _register(
        self, name: str, tenants: tuple[str, ...], fill: Callable[[Registration], Awaitable[None]]
    ) -> Adapter:
        check_name(name)
        # If nothing could be served, the caller need not send the files to find out.
        self._current_verdicts()
        async with self._turns:
            registration = Registration(self._store, name, tenants)
            try:
                await fill(registration)
                verdicts = self._current_verdicts()
                adapter = await _run(self._long_work, registration.finish, verdicts.capacity)
            except BaseException as error:
                await self._abandon(registration, is_disk_full(error.__cause__))
                raise
        verdicts.approve(adapter)
        return adapter

    async def _abandon(self, registration: Registration, needs_room: bool) -> None:
        def clean_up() -> None:
            registration.abandon()
            self._store.holds.settle()
            if needs_room:
                # The disk may be smaller than the quota. This lets the caller's next try fit.
                self._store.collect(keeps_retired=False)

        registration.cancel()
        if self._closed.is_set():
            registration.abandon()
        else:
            # Shielded, so that a second cancellation cannot leave the files or the hold behind.
            await asyncio.shield(asyncio.wrap_future(self._short_work.submit(clean_up)))

    async def _add_subfolder(self, folder: Path, verdicts: Verdicts) -> None:
        def survey() -> tuple[dict[str, Path], str, tuple[str, ...], bool]:
            files = find_files(folder)
            fingerprint = adapter_dir.fingerprint(files, verdicts.capacity)
            old = self._store.find(folder.name) if is_valid_name(folder.name) else None
            is_same = old is not None and old.fingerprint == fingerprint
            infos = self._describe([folder.name], 1, None, verdicts) if is_same else []
            # The owners stay, or any scheduler's restart could make a private name public.
            tenants = old.tenants if old else ()
            return files, fingerprint, tenants, any(not info.problem for info in infos)

        async def fill(registration: Registration) -> None:
            await _run(self._long_work, registration.use_files, files, fingerprint)

        surveyed = asyncio.wrap_future(self._long_work.submit(survey))
        files, fingerprint, tenants, is_stored = await surveyed
        if not is_stored:
            self.release(await self._register(folder.name, tenants, fill))

    def _current_verdicts(self) -> Verdicts:
        capacity = self._capacity()
        if capacity != self._verdicts.capacity:
            self._verdicts = Verdicts(self._store, capacity)
        return self._verdicts

    def _describe(
        self, names: list[str], limit: int, tenant: str | None, verdicts: Verdicts
    ) -> list[adapter_pb2.AdapterInfo]:
        """Names removed meanwhile do not count, or a short page would pass for the last."""
        infos: list[adapter_pb2.AdapterInfo] = []
        for name in names:
            if len(infos) == limit:
                break
            if pointer := self._store.hold(name, tenant):
                try:
                    verdict = verdicts.judge(pointer.digest)
                finally:
                    self._store.holds.release(pointer.digest)
                    self._store.holds.settle()
                info = adapter_pb2.AdapterInfo(
                    name=name,
                    digest=pointer.digest,
                    tenants=[owner for owner in pointer.tenants if tenant in (None, owner)],
                    num_bytes=verdict.adapter.num_bytes,
                    max_rank=verdict.adapter.max_rank,
                    num_pages=verdict.adapter.num_pages,
                    problem=verdict.problem,
                )
                infos.append(info)
        return infos

    def _collect_until_closed(self) -> None:
        while not self._closed.wait(COLLECT_SECONDS):
            self.collect()


async def _run(threads: ThreadPoolExecutor, work: Callable[..., _T], *arguments: Any) -> _T:
    return await _result(threads.submit(work, *arguments))


async def _result(work: Future[_T]) -> _T:
    try:
        return await asyncio.wrap_future(work)
    except OSError as error:
        logger.warning("The adapter store failed: %s", error)
        raise disk_failure(error) from error


async def _next_piece(
    files: AsyncIterator[adapter_pb2.AdapterFile],
) -> adapter_pb2.AdapterFile | None:
    try:
        async with asyncio.timeout(MAX_UPLOAD_PAUSE_SECONDS):
            return await anext(files, None)
    except TimeoutError:
        message = f"files: the upload sent nothing for {MAX_UPLOAD_PAUSE_SECONDS:.0f} s"
        raise OctavoError(grpc.StatusCode.DEADLINE_EXCEEDED, message, "files") from None


def _subfolders(folder: Path) -> list[Path]:
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(path for path in visible if path.is_dir())
