"""Runs the connector's calls on threads, to and from the host pools."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

import numpy as np

from gpu_worker.kv.connector import BlockKey, KvConnector
from gpu_worker.kv.host_pool import HostPool
from gpu_worker.kv.ids import pool_of, read_ids
from gpu_worker.kv.whole_blocks import WholeBlocks
from octavo_api.block_hash import HASH_BYTES
from octavo_api.errors import OctavoError
from octavo_api.v1.worker_pb2 import StoredBlocksRequest

_BLOCKS_PER_JOB = 8
_WARNING_PERIOD_SECONDS = 30.0

# The jobs' results, joined in order, are the outcomes of a request's blocks.
Jobs = list[Future[list[bool]]]

logger = logging.getLogger(__name__)


class StoredBlocks:
    """Saves and loads blocks through the KV connector.

    A bad request raises OctavoError before any of it runs.
    """

    def __init__(
        self, connector: KvConnector, pools: Sequence[HostPool], whole: WholeBlocks | None
    ) -> None:
        """With `whole`, the pools hold only this rank's part of each block."""
        self._whole = whole
        self._connector = connector
        self._pools = pools
        # The threads are separate, so that no request waits behind saves.
        self._finders = ThreadPoolExecutor(4, "find")
        self._loaders = ThreadPoolExecutor(8, "load")
        self._savers = ThreadPoolExecutor(2, "save")
        self._jobs: set[Future[list[bool]]] = set()
        self._is_resetting = False
        self._next_warning = 0.0

    def find(self, request: StoredBlocksRequest) -> Jobs:
        calls = [partial(self._connector.has, key) for key in self._keys(request)]
        return self._submit(self._finders, calls)

    def load(self, request: StoredBlocksRequest) -> Jobs:
        calls = [partial(self._load, *block) for block in self._blocks(request)]
        return self._submit(self._loaders, calls)

    def save(self, request: StoredBlocksRequest) -> Jobs:
        calls = [partial(self._save, *block) for block in self._blocks(request)]
        return self._submit(self._savers, calls)

    def reset(self) -> None:
        """Waits for the last lease's calls that have begun, and fails the rest."""
        self._is_resetting = True
        wait(self._jobs.copy())
        self._is_resetting = False

    def _load(self, key: BlockKey, block_id: int) -> bool:
        if not self._whole:
            return self._connector.load(key, self._pools[key.group].block(block_id))
        block = np.empty(self._whole.block_bytes[key.group], np.uint8)
        if is_loaded := self._connector.load(key, block.data):
            self._whole.write(key.group, [block_id], block)
        return is_loaded

    def _save(self, key: BlockKey, block_id: int) -> bool:
        if self._whole:
            block = self._whole.read(key.group, [block_id]).data
        else:
            block = self._pools[key.group].block(block_id)
        return self._connector.save(key, block.toreadonly())

    def _keys(self, request: StoredBlocksRequest) -> list[BlockKey]:
        pool_of(self._pools, request.group)
        hashes = request.hashes
        if len(hashes) % HASH_BYTES:
            raise OctavoError.invalid("hashes", f"each must have {HASH_BYTES} bytes")
        starts = range(0, len(hashes), HASH_BYTES)
        return [BlockKey(request.group, hashes[start : start + HASH_BYTES]) for start in starts]

    def _blocks(self, request: StoredBlocksRequest) -> list[tuple[BlockKey, int]]:
        keys, pool = self._keys(request), self._pools[request.group]
        ids = read_ids("host_block_ids", request.host_block_ids, len(keys), pool.num_blocks)
        return list(zip(keys, ids.tolist(), strict=True))

    def _submit(self, threads: ThreadPoolExecutor, calls: Sequence[Callable[[], bool]]) -> Jobs:
        jobs = []
        for first in range(0, len(calls), _BLOCKS_PER_JOB):
            job = threads.submit(self._run, calls[first : first + _BLOCKS_PER_JOB])
            self._jobs.add(job)
            job.add_done_callback(self._jobs.discard)
            jobs.append(job)
        return jobs

    def _run(self, calls: Sequence[Callable[[], bool]]) -> list[bool]:
        return [not self._is_resetting and self._attempt(call) for call in calls]

    def _attempt(self, call: Callable[[], bool]) -> bool:
        try:
            return bool(call())
        except Exception as error:
            if time.monotonic() >= self._next_warning:
                self._next_warning = time.monotonic() + _WARNING_PERIOD_SECONDS
                logger.warning("warning: the KV connector failed: %r", error)
            return False
