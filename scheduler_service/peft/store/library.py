"""The event loop's interface to the adapter store. All file I/O runs on threads."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import grpc

from octavo_api.adapter_folder import find_files, read_owners
from octavo_api.auth.key_files import TenantRules
from octavo_api.errors import OctavoError
from octavo_api.runtime.process import StartupError
from octavo_api.v1 import adapter_pb2, worker_pb2
from scheduler_service.adapter import Adapter
from scheduler_service.peft.formats.generation import BaseVocabulary
from scheduler_service.peft.refusals import (
    disk_failure,
    is_disk_full,
    unknown_name,
    unknown_version,
)
from scheduler_service.peft.store.adapter_dir import Subfolder, find_inside, list_subfolders
from scheduler_service.peft.store.base_model import BaseModel
from scheduler_service.peft.store.listing import Listing, describe_damaged
from scheduler_service.peft.store.location import STORE_FOLDER, find_store
from scheduler_service.peft.store.name_record import NameRecord, NameUpdate
from scheduler_service.peft.store.names import (
    DIGEST,
    is_valid_name,
    managing_tenant,
    name_to_write,
    short_name,
)
from scheduler_service.peft.store.owners import IfUnclaimed, Ownership, checked_tenants
from scheduler_service.peft.store.registration import Registration
from scheduler_service.peft.store.rollout import AsCanary, apply_update
from scheduler_service.peft.store.store import AdapterStore, Match
from scheduler_service.peft.store.verdicts import Verdict, Verdicts

COLLECT_SECONDS = 60.0
_NUM_THREADS = 4
# Each registration keeps a file open, so any beyond this number wait.
_MAX_REGISTRATIONS = 64
# One tenant's uploads must take neither all of those places nor all the converting threads.
_MAX_TENANT_REGISTRATIONS = _NUM_THREADS // 2
# Without this limit, a client that has vanished would keep its share of the quota for hours.
MAX_UPLOAD_PAUSE_SECONDS = 300.0

_T = TypeVar("_T")
logger = logging.getLogger(__name__)


class Manager(NamedTuple):
    """Who makes a change. A tenant reaches only its own adapters, and an administrator all."""

    identity: str = ""
    tenant: str | None = None


_ANONYMOUS = Manager()
_ADAPTER_DIR = Manager("--adapter-dir")


class Registered(NamedTuple):
    adapter: Adapter
    info: adapter_pb2.AdapterInfo  # This describes the name after the registration.


class AdapterLibrary:
    """The store depends on the base model, so calls wait until `open` has been given that."""

    def __init__(
        self,
        quota_bytes: int,
        capacity: Callable[[], worker_pb2.AdapterCapacity],
        is_known_tenant: Callable[[str], bool] = lambda tenant: True,
        rules_of: Callable[[str], TenantRules] = lambda tenant: TenantRules(),
        vocabulary: Callable[[], BaseVocabulary] = BaseVocabulary,
    ) -> None:
        """`capacity` raises OctavoError while no worker can serve adapters."""
        self._quota_bytes = quota_bytes
        self._capacity = capacity
        self._vocabulary = vocabulary
        self._is_known_tenant = is_known_tenant
        self._rules_of = rules_of
        self._store: AdapterStore
        self._listing: Listing
        self._verdicts: Verdicts
        self._model_names: Collection[str] = ()
        # The pools are separate so that a request never waits for the store's lock, and
        # neither a list nor an upload's next piece waits for a conversion.
        self._lookups = ThreadPoolExecutor(_NUM_THREADS, "adapter-names")
        self._lists = ThreadPoolExecutor(_NUM_THREADS, "adapter-lists")
        self._short_work = ThreadPoolExecutor(_NUM_THREADS, "adapter-files")
        self._long_work = ThreadPoolExecutor(_NUM_THREADS, "adapter-import")
        self._registration_slots = asyncio.Semaphore(_MAX_REGISTRATIONS)
        self._tenant_slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._tenant_turns: WeakValueDictionary[str | None, asyncio.Lock] = WeakValueDictionary()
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
            self._store = AdapterStore(root, model, self._quota_bytes, self._rules_of)
            self._listing = Listing(self._store)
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
        self,
        name: str,
        files: AsyncIterator[adapter_pb2.AdapterFile],
        ownership: Ownership,
        manager: Manager = _ANONYMOUS,
        canary_percent: float | None = None,
    ) -> Registered:
        """Registers an upload, and takes a hold on it for the caller to release."""

        def update_for(ownership: Ownership) -> NameUpdate:
            # A tenant must not learn from a refusal which other tenants exist.
            checked = ownership if manager.tenant else ownership.checked(self._is_known_tenant)
            return checked if canary_percent is None else AsCanary(checked, canary_percent)

        async def spool(registration: Registration) -> NameUpdate:
            while (piece := await _next_piece(files)) is not None:
                await _run(self._short_work, registration.append, piece)
            stated = await _run(self._short_work, registration.take_owners)
            if stated is None or ownership != Ownership():
                return update
            return update_for(Ownership(stated))

        await self._wait_until_open()
        stored_name, update = self._name_to_write(name, manager), update_for(ownership)
        return await self._register(stored_name, manager, spool)

    async def load(
        self, request: adapter_pb2.LoadAdapterRequest, adapter_dir: Path | None, manager: Manager
    ) -> Registered:
        """Registers a folder inside `adapter_dir`, and takes a hold for the caller to release."""

        def read(registration: Registration) -> NameUpdate:
            folder = find_inside(adapter_dir, request.path)
            try:
                files, owners = find_files(folder), read_owners(folder)
            except (OSError, ValueError) as error:
                raise OctavoError.invalid("path", str(error)) from None
            registration.use_files(files)
            ownership = Ownership(owners).checked(self._is_known_tenant)
            return ownership if request.may_replace else IfUnclaimed(ownership)

        await self._wait_until_open()
        name = self._name_to_write(request.name, manager)
        return await self._register(name, manager, lambda it: _run(self._long_work, read, it))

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

    async def acquire(
        self,
        name: str,
        tenant: str | None = "",
        digest: str = "",
        conversation_key: Callable[[], bytes] | None = None,
        *,
        is_new_request: bool = False,
        on_found: Callable[[str], None] = lambda stored_name: None,
    ) -> Adapter:
        """Takes a hold on the version that `AdapterStore.find` gives, for the caller to release.

        A version that the tenant may not use is refused just like one that is not there.
        """
        await self._wait_until_open()
        verdicts = self._current_verdicts()
        if digest and not DIGEST.fullmatch(digest):
            raise OctavoError.invalid("lora", "a digest must be 64 lower-case hex digits")

        def hold() -> tuple[Match, Adapter]:
            store = self._store
            match = store.hold(lambda: store.find(name, tenant, digest, conversation_key))
            if match is None:
                raise unknown_version(name, digest) if digest else unknown_name(name, "lora")
            try:
                return match, _servable(name, verdicts.judge(match.digest))
            except BaseException:
                store.holds.release(match.digest)
                store.holds.unlock_released()
                raise

        lookup = self._lookups.submit(hold)
        try:
            match, adapter = await _result(lookup)
        except asyncio.CancelledError:
            # The thread goes on, and nobody is left to release what it gets.
            lookup.add_done_callback(self._release_unclaimed)
            raise
        if is_new_request:
            self._listing.count_request(match)
        on_found(match.record.name)
        return adapter

    def release(self, adapter: Adapter) -> None:
        if self._store.holds.release(adapter.digest):
            with suppress(RuntimeError):  # The library is closing, which unlocks everything.
                self._lookups.submit(self._store.holds.unlock_released)

    async def update(
        self, request: adapter_pb2.UpdateAdapterRequest, manager: Manager = _ANONYMOUS
    ) -> adapter_pb2.AdapterInfo:
        """Rolls a name back, splits its traffic or promotes its canary, and describes it."""
        await self._wait_until_open()
        verdicts = self._current_verdicts()

        def change(record: NameRecord) -> NameRecord:
            if not record.admits(manager.tenant):
                raise unknown_name(request.name, "name")
            changed = apply_update(record, request)
            for digest in changed.serving.keys() - record.serving.keys():
                _servable(request.name, verdicts.judge(digest))
            return changed

        def run() -> adapter_pb2.AdapterInfo:
            name = self._store.managed_name(request.name, manager.tenant)
            action = request.WhichOneof("change") or ""
            record = self._store.update(name, change, manager.identity, action)
            return self._describe_change(record, manager, verdicts)

        return await self._change(manager, run)

    async def remove(self, name: str, manager: Manager = _ANONYMOUS) -> None:
        """Forgets a name and its history. Its files last for the grace period, and while held."""
        await self._wait_until_open()

        def run() -> None:
            self._store.remove(self._store.managed_name(name, manager.tenant), manager.identity)

        await self._change(manager, run)

    async def describe(
        self,
        after: str,
        limit: int,
        name: str = "",
        tenant: str | None = None,
        with_versions: bool = False,
    ) -> list[adapter_pb2.AdapterInfo]:
        """Lists up to `limit` names that sort after `after`, without their residency.

        A tenant's list has only the names that it may use, and shows no other owner.
        """
        await self._wait_until_open()
        if name:
            matches = self._find_one(name, tenant) if name > after else iter(())
        else:
            records = self._store.read_names(tenant, after)
            matches = (Match(it, it.current.digest if it.current else "") for it in records)
        threads = self._lookups if name else self._lists
        if not (page := await _run(threads, lambda: list(islice(matches, limit)))):
            return []
        verdicts = self._current_verdicts()

        def describe_page() -> list[adapter_pb2.AdapterInfo]:
            sizes = self._store.space.version_sizes() if with_versions else None
            return [
                self._listing.describe(record, verdicts.judge(digest), tenant, sizes)
                if digest
                else describe_damaged(record.name)
                for record, digest in page
            ]

        return await _run(threads, describe_page)

    def collect(self) -> None:
        """Deletes the files that no scheduler needs. It blocks, and it also runs on a timer."""
        self._store.collect()
        self._verdicts.forget_deleted()
        with suppress(OSError, OctavoError):  # The store has logged what is wrong with it.
            self._listing.forget_deleted()

    def close(self) -> None:
        """Waits for the I/O that is under way, and drops every hold."""
        self._closed.set()
        self._long_work.shutdown(cancel_futures=True)
        self._short_work.shutdown()
        self._lists.shutdown(cancel_futures=True)
        self._lookups.shutdown()
        if self._collector.ident:
            self._collector.join()
            self._store.close()

    def _release_unclaimed(self, lookup: Future[tuple[Match, Adapter]]) -> None:
        if not lookup.cancelled() and not lookup.exception():
            self.release(lookup.result()[1])

    async def _wait_until_open(self) -> None:
        if not self._opened.is_set():
            # This raises while there is no worker, so only the opening itself is waited for.
            self._capacity()
            await self._opened.wait()

    async def _change(self, manager: Manager, work: Callable[[], _T]) -> _T:
        """Queues one change of each tenant at a time, so that many cannot delay another's."""
        turn = self._tenant_turns.setdefault(manager.tenant, asyncio.Lock())
        async with turn:
            return await _run(self._short_work, work)

    def _name_to_write(self, name: str, manager: Manager) -> str:
        stored_name = name_to_write(name, manager.tenant)
        if tenant := managing_tenant(stored_name):
            checked_tenants([tenant], self._is_known_tenant)
        if short_name(stored_name) in self._model_names:
            problem = (
                f"{name!r} is the served model's name, so a request for it would get the model"
            )
            raise OctavoError.invalid("name", problem)
        return stored_name

    async def _register(
        self, name: str, manager: Manager, fill: Callable[[Registration], Awaitable[NameUpdate]]
    ) -> Registered:
        """`fill` gives the registration its files, and says what they do to the name."""
        # If no worker can serve adapters, the caller finds out before it sends the files.
        self._current_verdicts()
        own_slots = asyncio.Semaphore(_MAX_TENANT_REGISTRATIONS)
        if manager.tenant:
            own_slots = self._tenant_slots.setdefault(manager.tenant, own_slots)
        async with own_slots, self._registration_slots:
            registration = Registration(self._store, name, manager.identity)
            try:
                update = await fill(registration)
                verdicts = self._current_verdicts()
                adapter, record = await _run(
                    self._long_work,
                    registration.finish,
                    verdicts.capacity,
                    self._vocabulary(),
                    update,
                )
                verdicts.approve(adapter)
                info = await _run(self._lookups, self._describe_change, record, manager, verdicts)
            except BaseException as error:
                await self._abandon(registration, is_disk_full(error.__cause__))
                raise
        return Registered(adapter, info)

    async def _abandon(self, registration: Registration, needs_room: bool) -> None:
        def clean_up() -> None:
            registration.abandon()
            self._store.holds.unlock_released()
            if needs_room:
                # The disk may be smaller than the quota. An upload briefly takes twice its size,
                # so this lets the caller's next try get further.
                self._store.collect(2 * registration.num_received_bytes + 1)

        registration.cancel()
        if self._closed.is_set():
            registration.abandon()
        else:
            # The shield keeps a second cancellation from leaving the files or the hold behind.
            await asyncio.shield(asyncio.wrap_future(self._short_work.submit(clean_up)))

    async def _add_subfolder(self, folder: Path, verdicts: Verdicts) -> bool:
        """Returns False if the name is left as the API made it."""
        name = self._name_to_write(folder.name, _ADAPTER_DIR)

        def inspect() -> tuple[Subfolder, bool, bool]:
            subfolder = Subfolder(folder, verdicts.capacity, self._is_known_tenant)
            record = self._store.read(name)
            current = record.current if subfolder.is_current(record) else None
            if current and not verdicts.judge(current.digest).problem:
                return subfolder, True, False
            # Hashing the files here keeps that work from being done under the store's lock.
            is_noted = subfolder.contents_hash == record.folder_hash
            is_overridden = subfolder.is_overridden(record)
            if is_overridden and not is_noted:
                self._store.update(name, subfolder.noted_in, _ADAPTER_DIR.identity, "")
            return subfolder, False, is_overridden

        async def fill(registration: Registration) -> NameUpdate:
            await _run(self._long_work, registration.use_files, subfolder.files)
            return subfolder

        inspection = asyncio.wrap_future(self._long_work.submit(inspect))
        subfolder, is_stored, is_overridden = await inspection
        if is_overridden:
            logger.info("%s was replaced or removed since %s changed, and stays so", name, folder)
        elif not is_stored:
            self.release((await self._register(name, _ADAPTER_DIR, fill)).adapter)
        return not is_overridden

    def _current_verdicts(self) -> Verdicts:
        capacity = self._capacity()
        if capacity != self._verdicts.capacity:
            self._verdicts = Verdicts(self._store, capacity)
        return self._verdicts

    def _find_one(self, name: str, tenant: str | None) -> Iterator[Match]:
        try:
            if match := self._store.find(name, tenant):
                yield match
        except OctavoError as error:
            if error.code != grpc.StatusCode.DATA_LOSS:
                raise
            # The owners are unknown, so only an administrator is shown the name.
            if tenant is None:
                yield Match(NameRecord.damaged(name), "")

    def _describe_change(
        self, record: NameRecord, manager: Manager, verdicts: Verdicts
    ) -> adapter_pb2.AdapterInfo:
        if not record.current:
            # A subfolder leaves a name removed if that happened while it was being converted.
            return adapter_pb2.AdapterInfo(name=record.name)
        verdict, sizes = verdicts.judge(record.current.digest), self._store.space.version_sizes()
        return self._listing.describe(record, verdict, manager.tenant, sizes)

    def _collect_until_closed(self) -> None:
        while not self._closed.wait(COLLECT_SECONDS):
            self.collect()


def _servable(name: str, verdict: Verdict) -> Adapter:
    if verdict.problem:
        raise OctavoError(verdict.code, f"adapter {name!r}: {verdict.problem}", "lora")
    return verdict.adapter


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
