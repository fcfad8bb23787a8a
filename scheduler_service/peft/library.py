"""The registered adapters, for the event loop. File work runs on threads."""

import asyncio
import bisect
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import grpc

from octavo_api.errors import OctavoError
from octavo_api.process import StartupError
from octavo_api.v1 import adapter_pb2, worker_pb2
from scheduler_service.peft import sources
from scheduler_service.peft.adapter import Adapter
from scheduler_service.peft.refusals import disk_failure, unknown_name
from scheduler_service.peft.registration import Registration
from scheduler_service.peft.store import AdapterStore
from scheduler_service.peft.verdicts import Verdicts

MAX_NAME_CHARS = 128
_NAME = re.compile(r"\w[\w.:@+=-]*(/\w[\w.:@+=-]*)*", re.ASCII)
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
        self._store = AdapterStore(state_dir / "adapters" if state_dir else None, quota_bytes)
        self._capacity = capacity
        self._verdicts = Verdicts(self._store, worker_pb2.AdapterCapacity())
        # Apart, so that neither a request nor an upload's next piece waits for a conversion.
        self._short_work = ThreadPoolExecutor(_NUM_THREADS, "adapter-files")
        self._long_work = ThreadPoolExecutor(_NUM_THREADS, "adapter-import")
        self._turns = asyncio.Semaphore(_MAX_REGISTRATIONS)
        self._is_collection_queued = False
        self._is_closed = False

    async def add(self, name: str, files: AsyncIterator[adapter_pb2.AdapterFile]) -> Adapter:
        """Registers an upload, and takes a hold on it for the caller to release."""

        async def spool(registration: Registration) -> None:
            while (piece := await _next_piece(files)) is not None:
                await _run(self._short_work, registration.append, piece)

        return await self._register(name, spool)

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
                except (OctavoError, OSError) as error:
                    logger.warning("Skipping the adapter in %s: %s", subfolder, error)

        async with asyncio.TaskGroup() as group:
            for _ in range(_NUM_THREADS):
                group.create_task(work())
        return sorted(names)

    async def acquire(self, name: str) -> Adapter:
        """Takes a hold on what the name points at now, for the caller to release."""
        verdicts = self._current_verdicts()
        digest = self._store.hold(name)
        if digest is None and _is_valid(name):
            # Another process may have registered it.
            await _run(self._short_work, self._store.read_name, name)
            digest = self._store.hold(name)
        if digest is None:
            raise unknown_name(name, "lora")
        try:
            verdict = verdicts.known(digest) or await _run(self._short_work, verdicts.judge, digest)
            if verdict.problem:
                raise OctavoError(verdict.code, f"adapter {name!r}: {verdict.problem}", "lora")
        except BaseException:
            self._store.release(digest)
            self._collect_soon()
            raise
        return verdict.adapter

    def release(self, adapter: Adapter) -> None:
        self._store.release(adapter.digest)
        self._collect_soon()

    async def remove(self, name: str) -> None:
        """Forgets the name. Its version lasts while it is held."""
        if not _is_valid(name) or not await _run(self._short_work, self._remove, name):
            raise unknown_name(name, "name")

    async def describe(
        self, after: str, limit: int, name: str = ""
    ) -> list[adapter_pb2.AdapterInfo]:
        """Up to `limit` names that sort after `after`, without their residency."""
        names = []
        if not name:
            names = await _run(self._long_work, self._store.read_names)
        elif _is_valid(name):
            record = await _run(self._short_work, self._store.read_name, name)
            names = [name] if record else []
        names = names[bisect.bisect_right(names, after) :]
        if not names:
            return []
        threads = self._short_work if name else self._long_work
        infos = await _run(threads, self._describe, names, limit, self._current_verdicts())
        self._collect_soon()
        return infos

    def close(self) -> None:
        """Waits for file work that is under way."""
        self._is_closed = True
        self._long_work.shutdown(cancel_futures=True)
        self._short_work.shutdown()
        self._store.close()

    async def _register(
        self, name: str, fill: Callable[[Registration], Awaitable[None]]
    ) -> Adapter:
        if not _is_valid(name):
            raise OctavoError.invalid(
                "name",
                f"must have 1 to {MAX_NAME_CHARS} characters: ASCII letters, digits and "
                '"_.:@+=-", in parts that "/" joins and that start with a letter, a digit or "_"',
            )
        # If nothing could be served, the caller need not send the files to find out.
        self._current_verdicts()
        async with self._turns:
            registration = Registration(self._store, name)
            try:
                await fill(registration)
                verdicts = self._current_verdicts()
                adapter = await _run(self._long_work, registration.finish, verdicts.capacity)
            except BaseException:
                await self._abandon(registration)
                raise
        verdicts.approve(adapter)
        self._collect_soon()
        return adapter

    async def _abandon(self, registration: Registration) -> None:
        def clean_up() -> None:
            registration.abandon()
            self._collect()

        registration.cancel()
        if self._is_closed:
            registration.abandon()
        else:
            # Shielded, so that a second cancellation cannot leave the files or the hold behind.
            await asyncio.shield(asyncio.wrap_future(self._short_work.submit(clean_up)))

    async def _add_subfolder(self, folder: Path, verdicts: Verdicts) -> None:
        def survey() -> tuple[dict[str, Path], str, bool]:
            files = sources.find_files(folder)
            fingerprint = sources.fingerprint(files, verdicts.capacity)
            record = self._store.read_name(folder.name) if _is_valid(folder.name) else None
            is_same = record is not None and record.fingerprint == fingerprint
            infos = self._describe([folder.name], 1, verdicts) if is_same else []
            return files, fingerprint, any(not info.problem for info in infos)

        async def fill(registration: Registration) -> None:
            await _run(self._long_work, registration.use_files, files, fingerprint)

        files, fingerprint, is_stored = await asyncio.wrap_future(self._long_work.submit(survey))
        if not is_stored:
            self.release(await self._register(folder.name, fill))

    def _current_verdicts(self) -> Verdicts:
        capacity = self._capacity()
        if capacity != self._verdicts.capacity:
            self._verdicts = Verdicts(self._store, capacity)
        return self._verdicts

    def _describe(
        self, names: list[str], limit: int, verdicts: Verdicts
    ) -> list[adapter_pb2.AdapterInfo]:
        """Names removed meanwhile do not count, or a short page would pass for the last."""
        infos: list[adapter_pb2.AdapterInfo] = []
        for name in names:
            if len(infos) == limit:
                break
            if digest := self._store.hold(name):
                try:
                    verdict = verdicts.judge(digest)
                finally:
                    self._store.release(digest)
                info = adapter_pb2.AdapterInfo(
                    name=name,
                    digest=digest,
                    num_bytes=verdict.adapter.num_bytes,
                    max_rank=verdict.adapter.max_rank,
                    num_pages=verdict.adapter.num_pages,
                    problem=verdict.problem,
                )
                infos.append(info)
        return infos

    def _remove(self, name: str) -> bool:
        was_there = self._store.remove(name)
        self._collect()
        return was_there

    def _collect_soon(self) -> None:
        def collect() -> None:
            self._is_collection_queued = False
            self._collect()

        if self._store.has_garbage and not self._is_collection_queued and not self._is_closed:
            self._is_collection_queued = True
            self._short_work.submit(collect)

    def _collect(self) -> None:
        if self._store.has_garbage:
            self._store.collect()
            self._verdicts.forget_unused()


async def _run(threads: ThreadPoolExecutor, work: Callable[..., _T], *arguments: Any) -> _T:
    try:
        return await asyncio.wrap_future(threads.submit(work, *arguments))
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


def _is_valid(name: str) -> bool:
    return len(name) <= MAX_NAME_CHARS and _NAME.fullmatch(name) is not None


def _subfolders(folder: Path) -> list[Path]:
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(path for path in visible if path.is_dir())
