"""Copies blocks from other workers' device pools into this rank's, beside the steps."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_worker.batch.kv_cache import CacheGroup
from gpu_worker.distributed.shard import Shard
from gpu_worker.distributed.world import World
from gpu_worker.kv.block_parts import matching_runs, pieces_of
from gpu_worker.kv.transports import Connection, Transport, TransportError, make_transport
from octavo_api.v1 import worker_pb2 as pb
from octavo_api.wire.columns import unpack_ints

logger = logging.getLogger(__name__)


class _Part(NamedTuple):
    """What this rank reads from one rank of another worker, for each block of one cache group."""

    connection: Connection
    block_bytes: int  # in that rank's pool
    runs: NDArray[np.int64]  # rows of [own offset, their offset, bytes]


class _Source(NamedTuple):
    parts: list[list[_Part]]  # by cache group
    connections: ExitStack


class DirectReader:
    """Its jobs run in order on one thread. A source is known by its lease's fencing token.

    The schedulers let no step write a block while it is copied, so no CUDA event orders them.
    """

    def __init__(self, setting: str, world: World) -> None:
        # This describes the pools of all of this worker's ranks, if they could be shared.
        self.shared = pb.SharePoolsResponse()
        self._world = world
        self._groups: Sequence[CacheGroup] = ()
        self._whole_groups: Sequence[CacheGroup] = ()
        self._sources: dict[int, _Source] = {}
        self._thread = ThreadPoolExecutor(1, "direct")
        self._transport: Transport | None = self._thread.submit(
            make_transport, setting, world.device
        ).result()

    def share(self, groups: Sequence[CacheGroup], whole_groups: Sequence[CacheGroup]) -> None:
        """Opens the pools to other workers. Every rank must call this."""
        self._groups, self._whole_groups = groups, whole_groups
        name, own = "", b""
        if transport := self._transport:
            try:
                own = self._thread.submit(transport.share, [it.pool for it in groups]).result()
                name = transport.name
            except TransportError as error:
                logger.warning("warning: other workers can fetch KV only over gRPC: %s", error)
        names, ranks = self._world.gather_json(name), self._world.gather(own)
        if name and set(names) == {name}:
            self.shared = pb.SharePoolsResponse(
                transport=name,
                tensor_parallelism=self._world.shard.tp,
                ranks=ranks,
                cache_groups=[group.describe() for group in whole_groups],
            )

    def connect(self, source: pb.SharePoolsResponse) -> Future[None]:
        return self._thread.submit(self._connect, source)

    def read(self, request: pb.PullBlocksRequest) -> Future[None]:
        """The ids must be valid in both pools, and no transfer may be touching the targets."""
        return self._thread.submit(self._read, request)

    def disconnect(self, source_token: int) -> Future[None]:
        return self._thread.submit(self._disconnect, source_token)

    def reset(self) -> None:
        """Waits for the last lease's copies, which could land in the next one's blocks."""
        self._thread.submit(lambda: None).result()

    def _connect(self, source: pb.SharePoolsResponse) -> None:
        assert self._transport
        tp, size = source.tensor_parallelism, len(source.ranks)
        shards = [Shard(tp, size // tp, rank) for rank in range(size)]
        num_layers = sum(len(group.layers) for group in self._whole_groups)
        connections: dict[int, Connection] = {}
        parts: list[list[_Part]] = []
        with ExitStack() as stack:
            for group in self._whole_groups:
                theirs = [pieces_of(group, shard, num_layers) for shard in shards]
                own = pieces_of(group, self._world.shard, num_layers)
                parts.append([])
                for rank, runs in matching_runs(own, theirs).items():
                    if rank not in connections:
                        connections[rank] = self._transport.connect(source.ranks[rank])
                        stack.callback(connections[rank].close)
                    block_bytes = sum(piece.num_bytes for piece in theirs[rank])
                    parts[-1].append(_Part(connections[rank], block_bytes, runs))
            self._sources[source.fencing_token] = _Source(parts, stack.pop_all())

    def _read(self, request: pb.PullBlocksRequest) -> None:
        index, group = request.source.group, self._groups[request.source.group]
        own_ids = unpack_ints(request.block_ids).astype(np.int64)
        their_ids = unpack_ints(request.source_block_ids).astype(np.int64)
        group.is_onboarded[own_ids] = True
        targets = group.pool.data_ptr() + own_ids * group.pool[0].nbytes
        for part in self._sources[request.source.fencing_token].parts[index]:
            sources = part.connection.addresses[index] + their_ids * part.block_bytes
            starts = np.column_stack([targets, sources, np.zeros_like(targets)])
            copies = (starts[:, None] + part.runs).reshape(-1, 3)
            part.connection.read(copies, request.timeout_seconds)

    def _disconnect(self, source_token: int) -> None:
        if source := self._sources.pop(source_token, None):
            # A transport may have dropped the connection itself, when the other worker ended.
            with suppress(TransportError):
                source.connections.close()
