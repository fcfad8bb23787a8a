"""Loads adapters into the host cache and on to the device, without holding up any step."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle

import numpy as np
import torch
from numpy.typing import NDArray

from gpu_worker.device.host_pages import HostPages
from gpu_worker.device.transfer import staged
from gpu_worker.distributed.world import World
from gpu_worker.lora.packing import check_module, check_tensors, pack, split_norms
from gpu_worker.lora.saved_classifiers import PackedClassifier, pack_classifier
from gpu_worker.lora.step import LoraStep
from octavo_api.adapter_format import AdapterFormatError, StoredModule, read_modules
from octavo_api.adapter_pages import classifier_of, exceeds_rank, lay_out, stored_classifier_problem
from octavo_api.settings.core import AdapterSettings
from octavo_api.v1 import worker_pb2

# A job names each page or slot that it reads or writes by its kind and its number.
_Places = set[tuple[str, int]]


@dataclass(frozen=True)
class _HostAdapter:
    pages: list[int]
    num_used_pages: int  # fewer, if this rank holds only a part of it
    directory: NDArray[np.int32]
    classifier: PackedClassifier


class AdapterCaches:
    """The scheduler owns the pages, so eviction is only the next adapter's write over them.

    A job that is given bad pages or a bad file raises AdapterFormatError.
    """

    def __init__(
        self,
        step: LoraStep,
        settings: AdapterSettings,
        modules: list[worker_pb2.AdapterModule],
        world: World,
    ) -> None:
        """`modules` lists the modules of every pipeline stage, at their whole sizes."""
        pool, targets, limits = step.pool, step.targets, step.limits
        self._pool = pool
        self._saved_classifiers = step.saved_classifiers
        self._step = step
        self._targets = targets
        self._settings = settings
        self._world = world
        self._put_numbers = count()  # the same on every rank
        is_cuda = pool.pages.is_cuda
        self._host = HostPages(
            limits.num_host_pages,
            limits.page_elements,
            settings.peft_max_pages_per_block_host,
            pool.pages.dtype,
            is_pinned=is_cuda,
        )
        self._by_page: dict[int, _HostAdapter] = {}
        self._putters = ThreadPoolExecutor(settings.peft_num_put_workers, "put")
        self._ensurers = ThreadPoolExecutor(settings.peft_num_ensure_workers, "ensure")
        self._jobs: dict[Future[None], _Places] = {}
        streams = range(settings.peft_num_copy_streams)
        self._copy_streams = cycle([torch.cuda.Stream() if is_cuda else None for _ in streams])
        self._put_stream = torch.cuda.Stream() if is_cuda else None
        self.capacity = worker_pb2.AdapterCapacity(
            modules=modules,
            page_elements=limits.page_elements,
            num_host_pages=limits.num_host_pages,
            num_device_pages=limits.num_device_pages,
            num_device_slots=limits.num_device_slots,
            max_rank=limits.max_rank,
            num_put_workers=settings.peft_num_put_workers,
            lent=limits.lent,
            classifier_layers=targets.classifier_layers,
        )
        self._own_capacity = worker_pb2.AdapterCapacity(page_elements=limits.page_elements)
        for it in targets.modules:
            self._own_capacity.modules.add(
                name=it.name,
                num_inputs=it.num_inputs,
                num_outputs=it.num_outputs,
                num_experts=it.layer.num_experts,
            )

    @property
    def max_file_bytes(self) -> int:
        """Return the size of the largest float32 file that could fit the caches, with a header."""
        pages = min(self.capacity.num_host_pages, self.capacity.num_device_pages)
        return 4 * pages * self.capacity.page_elements + (16 << 20)

    def put(self, host_pages: list[int], data: memoryview) -> Future[None]:
        places = {("host", page) for page in host_pages}
        job = partial(self._put, host_pages, data, next(self._put_numbers))
        return self._submit(self._putters, self._put_stream, places, job)

    def ensure(self, host_pages: list[int], device_pages: list[int], slot: int) -> Future[None]:
        stream = next(self._copy_streams)
        places = {("host", page) for page in host_pages} | {("slot", slot)}
        places |= {("device", page) for page in device_pages}
        return self._submit(
            self._ensurers, stream, places, lambda: self._ensure(host_pages, device_pages, slot)
        )

    @property
    def num_host_bytes(self) -> int:
        return self._host.num_bytes

    def reset(self) -> None:
        """Wait for the previous lease's jobs, which could overwrite the next lease's pages."""
        wait(self._jobs.copy())
        if self._pool.pages.is_cuda:
            # Its steps could also still be reading pages that the next lease loads.
            torch.cuda.current_stream().synchronize()
        self._by_page.clear()

    def _submit(
        self,
        threads: ThreadPoolExecutor,
        stream: torch.cuda.Stream | None,
        places: _Places,
        job: Callable[[], None],
    ) -> Future[None]:
        # A job keeps running if its call is cancelled, when the scheduler may give its pages to
        # another adapter. So jobs that touch the same pages run in order.
        earlier = [other for other, own in self._jobs.copy().items() if not places.isdisjoint(own)]

        @torch.inference_mode()
        def run() -> None:
            wait(earlier)
            if stream is None:
                return job()
            torch.cuda.set_device(stream.device)
            with torch.cuda.stream(stream):
                job()
                # Steps are sent only after the answer, so they need no event to wait on.
                return stream.synchronize()

        future = threads.submit(run)
        self._jobs[future] = places
        future.add_done_callback(self._jobs.pop)
        return future

    def _put(self, pages: list[int], data: memoryview, number: int) -> None:
        stored = self._read_checked(pages, data)
        norms = split_norms(
            data, stored, self._targets, partial(self._world.all_reduce_on_host, number=number)
        )
        own = {it.name: stored[it.name] for it in self._targets.modules if it.name in stored}
        layout = lay_out(own | (head := classifier_of(stored)), self._own_capacity)
        if layout.num_pages > len(pages):
            raise AdapterFormatError("a rank's part takes more pages than the whole adapter")
        for page in pages:
            self._by_page.pop(page, None)
        views = [self._host.view(page)[0] for page in pages[: layout.num_pages]]
        directory = pack(data, own, layout, self._targets, norms, views.__getitem__)
        classifier = PackedClassifier(head, layout.classifier_pages)
        if head:
            pack_classifier(data, classifier, views.__getitem__)
        adapter = _HostAdapter(pages, len(views), directory, classifier)
        self._by_page.update(dict.fromkeys(pages, adapter))

    def _read_checked(self, pages: list[int], data: memoryview) -> dict[str, StoredModule]:
        """Check a file against the whole model, so that every rank refuses the same files."""
        stored = read_modules(data)
        targets = {target.name: target for target in self.capacity.modules}
        if problem := stored_classifier_problem(stored, self.capacity):
            raise AdapterFormatError(": ".join(problem))
        for name, module in stored.items():
            if module.is_classifier:
                check_tensors(name, module, len(data))
                continue
            if name not in targets:
                raise AdapterFormatError(f"the model has no module {name}")
            check_module(targets[name], module, len(data))
            if exceeds_rank(targets[name], module, self.capacity.max_rank):
                raise AdapterFormatError(f"{name} exceeds rank {self.capacity.max_rank}")
        layout = lay_out(stored, self.capacity)
        _check_pages("host_pages", pages, layout.num_pages, self.capacity.num_host_pages)
        return stored

    def _ensure(self, host_pages: list[int], device_pages: list[int], slot: int) -> None:
        adapter = self._by_page.get(host_pages[0]) if host_pages else None
        is_intact = all(self._by_page.get(page) is adapter for page in host_pages)
        if adapter is None or adapter.pages != host_pages or not is_intact:
            raise AdapterFormatError("host_pages do not hold an adapter")
        _check_pages("device_pages", device_pages, len(host_pages), self.capacity.num_device_pages)
        _check_pages("slot", [slot], 1, self.capacity.num_device_slots)
        pool, device = self._pool, self._pool.pages.device
        max_pages = self._settings.peft_max_pages_per_block_device
        used = host_pages[: adapter.num_used_pages]
        for source, first in self._host.runs(used, device_pages, max_pages):
            pool.pages[first : first + len(source)].copy_(source, non_blocking=True)
        table = staged(np.array(device_pages, np.int32), device)
        pool.page_tables[slot, : len(table)].copy_(table, non_blocking=True)
        pool.directory[slot].copy_(staged(adapter.directory, device), non_blocking=True)
        self._saved_classifiers.fill_slot(slot, device_pages, adapter.classifier)
        self._step.note_slot(slot, adapter.directory)


def _check_pages(name: str, pages: list[int], count: int, limit: int) -> None:
    if len(set(pages)) != count or len(pages) != count or min(pages) < 0 or max(pages) >= limit:
        raise AdapterFormatError(f"{name} must be {count} different numbers below {limit}")
