"""The event loop's interface to the adapter store. All file I/O runs on threads."""

import asyncio
import bisect
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import grpc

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
from scheduler_service.peft.store.adapter_dir import Subfolder, list_subfolders
from scheduler_service.peft.store.base_model import BaseModel
from scheduler_service.peft.store.location import STORE_FOLDER, find_store
from scheduler_service.peft.store.name_record import DIGEST, NameUpdate, check_name, is_valid_name
from scheduler_service.peft.store.owners import Ownership
from scheduler_service.peft.store.registration import Registration
from scheduler_service.peft.store.store import AdapterStore
from scheduler_service.peft.store.verdicts import Verdicts

COLLECT_SECONDS = 60.0
_NUM_THREADS = 4
# Each registration keeps a file open, so any beyond this number wait.
_MAX_REGISTRATIONS = 64
# Without this limit, a client that has vanished would keep its share of the quota for hours.
MAX_UPLOAD_PAUSE_SECONDS = 300.0

_T = TypeVar("_T")
logger = logging.getLogger(__name__)


class Registered(NamedTuple):
    adapter: Adapter
    tenants: tuple[str, ...]  # These are the name's owners after the registration.


class AdapterLibrary:
    """The store depends on the base model, so calls wait until `open` has been given that."""

    def __init__(
        self,
        quota_bytes: int,
        capacity: Callable[[], worker_pb2.AdapterCapacity],
        is_known_tenant: Callable[[str], bool] = lambda tenant: True,
    ) -> None:
        """`capacity` raises OctavoError while no worker can serve adapters."""
        self._quota_bytes = quota_bytes
        self._capacity = capacity
        self._is_known_tenant = is_known_tenant
        self._store: AdapterStore
        self._verdicts: Verdicts
        self._model_names: Collection[str] = ()
        # The pools are separate so that a request never waits for the store's lock, and an
        # upload's next piece never waits for a conversion.
        self._lookups = ThreadPoolExecutor(_NUM_THREADS, "adapter-names")
        self._short_work = ThreadPoolExecutor(_NUM_THREADS, "adapter-files")
        self._long_work = ThreadPoolExecutor(_NUM_THREADS, "adapter-import")
        self._registration_slots = asyncio.Semaphore(_MAX_REGISTRATIONS)
        self._opened = asyncio.Event()
        self._closed = threading.Event()
        # It runs on a timer, as nothing announces the end of a grace period or a scheduler's death.
        self._collector = threading.Thread(
            target=self._collect_until_closed, name="adapter-collector", daemon=True
        )

    async def open(
        self,
        model: BaseModel,
        model_names: Collection[str] = (),
        state_dir: Path | None = None,
        state_home: Path | None = None,
    ) -> None:
        """Opens the store in `state_dir`, or else the model's own under `state_home`.

        With neither, adapters are kept in a temporary folder until `close`. No adapter may take
        one of the `model_names`, under which the base model is served.
        """

        def open_store() -> None:
            root = state_dir / STORE_FOLDER if state_dir else None
            if state_home and not root:
                root = find_store(state_home, model)
            self._store = AdapterStore(root, model, self._quota_bytes)
            self._verdicts = Verdicts(self._store, worker_pb2.AdapterCapacity())
            self._collector.start()
            if root:
                logger.info("the adapters of %s are kept in %s", model.name, root)
            for name in filter(is_valid_name, model_names):
                if self._store.read(name).current:
                    logger.warning("over HTTP, the model's name %s hides an adapter", name)

        try:
            await asyncio.wrap_future(self._short_work.submit(open_store))
        except OSError as error:
            raise StartupError(f"cannot read the adapter store: {error}") from None
        except OctavoError as error:
            raise StartupError(error.message) from None
        self._model_names = model_names
        self._opened.set()

    async def add(
        self, name: str, files: AsyncIterator[adapter_pb2.AdapterFile], ownership: Ownership
    ) -> Registered:
        """Registers an upload, and takes a hold on it for the caller to release."""

        async def spool(registration: Registration) -> None:
            while (piece := await _next_piece(files)) is not None:
                await _run(self._short_work, registration.append, piece)

        await self._wait_until_open()
        self._check_name(name)
        return await self._register(name, ownership.checked(self._is_known_tenant), spool)

    async def add_folder(self, folder: Path) -> list[str]:
        """Registers each subfolder under its name, and returns the names that now serve one.

        It skips those that are broken, and those whose name the API has since replaced or removed.
        """
        await self._wait_until_open()
        verdicts = self._current_verdicts()
        try:
            subfolders = await asyncio.wrap_future(self._short_work.submit(list_subfolders, folder))
        except OSError as error:
            raise StartupError(f"cannot read the adapter folder {folder}: {error}") from None
        waiting, names = iter(subfolders), []

        async def work() -> None:
            for subfolder in waiting:
                try:
                    if await self._add_subfolder(subfolder, verdicts):
                        names.append(subfolder.name)
                except (OctavoError, OSError, ValueError) as error:
                    logger.warning("Skipping the adapter in %s: %s", subfolder, error)

        async with asyncio.TaskGroup() as group:
            for _ in range(_NUM_THREADS):
                group.create_task(work())
        return sorted(names)

    async def acquire(self, name: str, tenant: str | None = "", digest: str = "") -> Adapter:
        """Takes a hold on what the name points at now, for the caller to release.

        With `digest` it is that version, if the name points at it or did within the grace period.
        Either way, one that the tenant may not use is refused just like one that is not there.
        A tenant of None may use any.
        """
        await self._wait_until_open()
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
                self._lookups.submit(self._store.holds.unlock_released)

    async def remove(self, name: str) -> None:
        """Forgets the name. Its version lasts for the grace period, and while it is held."""
        await self._wait_until_open()
        if not is_valid_name(name) or not await _run(self._short_work, self._store.remove, name):
            raise unknown_name(name, "name")

    async def describe(
        self, after: str, limit: int, name: str = "", tenant: str | None = None
    ) -> list[adapter_pb2.AdapterInfo]:
        """Lists up to `limit` names that sort after `after`, without their residency.

        A tenant's list has only the names that it may use, and shows no other owner.
        """
        await self._wait_until_open()
        names = []
        if not name:
            names = await _run(self._long_work, self._store.read_names, tenant)
        elif is_valid_name(name):
            record = await _run(self._lookups, self._store.read, name)
            names = [name] if record.current or record.is_damaged else []
        names = names[bisect.bisect_right(names, after) :]
        if not names:
            return []
        threads = self._lookups if name else self._long_work
        return await _run(threads, self._describe, names, limit, tenant, self._current_verdicts())

    def collect(self) -> None:
        """Deletes the files that no scheduler needs. It blocks, and it also runs on a timer."""
        self._store.collect()
        self._verdicts.forget_deleted()

    def close(self) -> None:
        """Waits for the I/O that is under way, and drops every hold."""
        self._closed.set()
        self._long_work.shutdown(cancel_futures=True)
        self._short_work.shutdown()
        self._lookups.shutdown()
        if self._collector.ident:
            self._collector.join()
            self._store.close()

    def _acquire(self, name: str, tenant: str | None, digest: str, verdicts: Verdicts) -> Adapter:
        pointer = self._store.hold(name, tenant, digest) if is_valid_name(name) else None
        if pointer is None:
            raise unknown_version(name, digest) if digest else unknown_name(name, "lora")
        try:
            verdict = verdicts.judge(pointer.digest)
            if verdict.problem:
                raise OctavoError(verdict.code, f"adapter {name!r}: {verdict.problem}", "lora")
        except BaseException:
            self._store.holds.release(pointer.digest)
            self._store.holds.unlock_released()
            raise
        return verdict.adapter

    def _release_unclaimed(self, lookup: Future[Adapter]) -> None:
        if not lookup.cancelled() and not lookup.exception():
            self.release(lookup.result())

    async def _wait_until_open(self) -> None:
        if not self._opened.is_set():
            # This raises while there is no worker, so only the opening itself is waited for.
            self._capacity()
            await self._opened.wait()

    def _check_name(self, name: str) -> None:
        check_name(name)
        if name in self._model_names:
            problem = (
                f"{name!r} is the served model's name, so a request for it would get the model"
            )
            raise OctavoError.invalid("name", problem)

    async def _register(
        self, name: str, update: NameUpdate, fill: Callable[[Registration], Awaitable[None]]
    ) -> Registered:
        # If no worker can serve adapters, the caller finds out before it sends the files.
        self._current_verdicts()
        async with self._registration_slots:
            registration = Registration(self._store, name, update)
            try:
                await fill(registration)
                verdicts = self._current_verdicts()
                adapter, record = await _run(
                    self._long_work, registration.finish, verdicts.capacity
                )
            except BaseException as error:
                await self._abandon(registration, is_disk_full(error.__cause__))
                raise
        verdicts.approve(adapter)
        return Registered(adapter, record.last_tenants or ())

    async def _abandon(self, registration: Registration, needs_room: bool) -> None:
        def clean_up() -> None:
            registration.abandon()
            self._store.holds.unlock_released()
            if needs_room:
                # The disk may be smaller than the quota. This lets the caller's next try fit.
                self._store.collect(keeps_retired=False)

        registration.cancel()
        if self._closed.is_set():
            registration.abandon()
        else:
            # The shield keeps a second cancellation from leaving the files or the hold behind.
            await asyncio.shield(asyncio.wrap_future(self._short_work.submit(clean_up)))

    async def _add_subfolder(self, folder: Path, verdicts: Verdicts) -> bool:
        """Returns False if the name is left as the API made it."""
        name = folder.name
        self._check_name(name)

        def inspect() -> tuple[Subfolder, bool, bool]:
            subfolder = Subfolder(folder, verdicts.capacity, self._is_known_tenant)
            record = self._store.read(name)
            if subfolder.is_current(record):
                info = self._describe_one(name, None, verdicts)
                if info and not info.problem:
                    return subfolder, True, False
            # Hashing the files here keeps that work from being done under the store's lock.
            is_noted = subfolder.contents_hash == record.folder_hash
            is_overridden = subfolder.is_overridden(record)
            if is_overridden and not is_noted:
                self._store.update(name, subfolder.noted_in)
            return subfolder, False, is_overridden

        async def fill(registration: Registration) -> None:
            await _run(self._long_work, registration.use_files, subfolder.files)

        inspection = asyncio.wrap_future(self._long_work.submit(inspect))
        subfolder, is_stored, is_overridden = await inspection
        if is_overridden:
            logger.info("%s was replaced or removed since %s changed, and stays so", name, folder)
        elif not is_stored:
            self.release((await self._register(name, subfolder, fill)).adapter)
        return not is_overridden

    def _current_verdicts(self) -> Verdicts:
        capacity = self._capacity()
        if capacity != self._verdicts.capacity:
            self._verdicts = Verdicts(self._store, capacity)
        return self._verdicts

    def _describe(
        self, names: list[str], limit: int, tenant: str | None, verdicts: Verdicts
    ) -> list[adapter_pb2.AdapterInfo]:
        """Names that are removed meanwhile do not count, as a short page would mean the last."""
        infos = (self._describe_one(name, tenant, verdicts) for name in names)
        return list(islice(filter(None, infos), limit))

    def _describe_one(
        self, name: str, tenant: str | None, verdicts: Verdicts
    ) -> adapter_pb2.AdapterInfo | None:
        try:
            pointer = self._store.hold(name, tenant)
        except OctavoError as error:
            if error.code != grpc.StatusCode.DATA_LOSS:
                raise
            # The owners are unknown, so only an administrator is shown the name.
            info = adapter_pb2.AdapterInfo(name=name, problem=error.message)
            return info if tenant is None else None
        if pointer is None:
            return None
        try:
            verdict = verdicts.judge(pointer.digest)
        finally:
            self._store.holds.release(pointer.digest)
            self._store.holds.unlock_released()
        owners = [owner for owner in pointer.tenants if tenant in (None, owner)]
        return adapter_info(name, verdict.adapter, owners, verdict.problem)

    def _collect_until_closed(self) -> None:
        while not self._closed.wait(COLLECT_SECONDS):
            self.collect()


def adapter_info(
    name: str, adapter: Adapter, tenants: Iterable[str], problem: str = ""
) -> adapter_pb2.AdapterInfo:
    return adapter_pb2.AdapterInfo(
        name=name,
        digest=adapter.digest,
        tenants=tenants,
        num_bytes=adapter.num_bytes,
        max_rank=adapter.max_rank,
        num_pages=adapter.num_pages,
        problem=problem,
    )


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
