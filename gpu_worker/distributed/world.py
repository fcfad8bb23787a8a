"""A rank's device, and its connections to the worker's other ranks."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gpu_worker.device.driver import unusable_gpu_problem
from gpu_worker.distributed.link import Frame, Kind, RankLink
from gpu_worker.distributed.place import ALONE, LOOPBACK, Place, end_process
from gpu_worker.distributed.shard import Shard
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings

# A rank may have to wait for another's download. The links' heartbeats detect a lost rank.
_PATIENCE = timedelta(days=30)
# A machine that vanishes closes no connection, and is known only by its missing heartbeats.
_MAX_SILENCE = timedelta(seconds=120)
# Threads that share the default group use different tags, so as not to take each other's messages.
_BULK_TAG = 0
_CHAIN_TAGS = (1, 2)
_SUM_TAGS = range(3, 1 << 20)


class World:
    """Every rank must call the same methods in the same order. A lone rank opens no connection."""

    device: torch.device  # once `use_device` has returned

    def __init__(self, settings: WorkerSettings, place: Place = ALONE) -> None:
        self.place = place
        self.shard = Shard(settings.tp, settings.pp, place.rank)
        self.on_frame: Callable[[int, Frame], None] = lambda rank, frame: None
        # Rank 0 has a link to each other rank, and they have one to it. Adapters and KV blocks go
        # over separate bulk links, so that no step waits behind them.
        self.links: dict[int, RankLink] = {}
        self.bulk_links: dict[int, RankLink] = {}
        # Hidden states pass between pipeline stages in this group.
        self.pipeline: dist.ProcessGroup | None = None
        self._settings = settings
        assert place.size == settings.tp * settings.pp
        if place.size > 1:
            self._connect()

    def use_device(self) -> None:
        """Choose the device and join its process groups, on the thread that will launch steps."""
        settings = self._settings
        if settings.device != "cpu":
            _refuse_unusable_gpu()
        has_gpu = torch.cuda.is_available() or settings.device_ids
        self.device = torch.device("cpu")
        if settings.device != "cpu" and (settings.device != "auto" or has_gpu):
            self.device = _use_gpu(self.place.device_index(settings))
        if self.place.size > 1:
            self.require_same({"the kind of device": self.device.type})
            self._connect_devices()

    def gather(self, data: bytes) -> list[bytes]:
        """Return the data of every rank, in the order of the ranks."""
        if self.place.size == 1:
            return [data]
        sizes = torch.zeros(self.place.size, dtype=torch.int64)
        sizes[self.place.rank] = len(data)
        dist.all_reduce(sizes)
        padded = bytearray(data.ljust(int(sizes.max()) + 1, b"\0"))
        own = torch.frombuffer(padded, dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in sizes]
        dist.all_gather(parts, own)
        return [part[:size].numpy().tobytes() for part, size in zip(parts, sizes, strict=True)]

    def gather_json(self, value: object) -> list[Any]:
        return [json.loads(data) for data in self.gather(json.dumps(value).encode())]

    def least(self, number: int) -> int:
        return int(min(self.gather_json(number)))

    def require_same(self, facts: Mapping[str, object]) -> None:
        first, *others = self.gather_json(facts)
        for rank, theirs in enumerate(others, 1):
            for name, value in first.items():
                if theirs.get(name) != value:
                    raise StartupError(
                        f"ranks differ in {name}: rank 0 has {value}, "
                        f"and rank {rank} has {theirs.get(name)}"
                    )

    def all_reduce_on_host(self, values: Tensor, number: int) -> Tensor:
        """Sum over the stage's ranks, from any thread. All must give the sum the same `number`."""
        tag, ranks = _SUM_TAGS[number % len(_SUM_TAGS)], self._stage_ranks()
        others = [rank for rank in ranks if rank != self.place.rank]
        sends = [dist.isend(values, rank, tag=tag) for rank in others]
        parts = {rank: values.clone() for rank in ranks}
        for rank in others:
            dist.recv(parts[rank], rank, tag=tag)
        for send in filter(None, sends):
            send.wait()
        return torch.stack(list(parts.values())).sum(dim=0)

    def chain(self, chunks: Iterable[Tensor], channel: int) -> Iterator[Tensor]:
        """Yield the chunks of all a stage's ranks, in order, on its first. The rest yield none."""
        first, *others = self._stage_ranks()
        tag, size = _CHAIN_TAGS[channel], torch.zeros(1, dtype=torch.int64)
        if self.place.rank != first:
            for chunk in chunks:
                dist.send(size.fill_(len(chunk)), first, tag=tag)
                dist.send(chunk, first, tag=tag)
            dist.send(size.zero_(), first, tag=tag)
            return
        yield from chunks
        for rank in others:
            dist.recv(size, rank, tag=tag)
            while size:
                chunk = torch.empty(int(size), dtype=torch.uint8)
                dist.recv(chunk, rank, tag=tag)
                yield chunk
                dist.recv(size, rank, tag=tag)

    def _stage_ranks(self) -> range:
        first = self.place.rank - self.shard.tp_rank
        return range(first, first + self.shard.tp)

    def _connect(self) -> None:
        place, store = self.place, None
        if not place.is_torchrun:
            store = dist.TCPStore(  # type: ignore[attr-defined]
                LOOPBACK,
                place.port,
                place.size,
                is_master=place.rank == 0,
                timeout=_PATIENCE,
                master_listen_fd=place.listener,
            )
        dist.init_process_group(
            "gloo", store=store, rank=place.rank, world_size=place.size, timeout=_PATIENCE
        )
        watched, default = dist.new_group(timeout=_MAX_SILENCE), dist.group.WORLD
        assert default is not None
        for peer in [0] if place.rank else range(1, place.size):
            self.links[peer] = RankLink(peer, watched, 0, self._hear, self._lose)
            self.bulk_links[peer] = RankLink(peer, default, _BULK_TAG, self._hear, self._lose)

    def _connect_devices(self) -> None:
        """Make separate process groups for steps, so that their collectives keep their order."""
        tp, pp, rank = self.shard.tp, self.shard.pp, self.place.rank
        options: dict[str, Any] = {"backend": "gloo", "timeout": _PATIENCE}
        if self.device.type == "cuda":
            options = {"backend": "nccl"}
        # NCCL connects and allocates its buffers at first use, which must precede sizing the pools.
        probe = torch.zeros(1, device=self.device)
        if tp == self.place.size or tp > 1:
            stages = [list(range(first, first + tp)) for first in range(0, tp * pp, tp)]
            peers = [dist.new_group(ranks, **options) for ranks in stages][rank // tp]
            self.shard = Shard(tp, pp, rank, peers)
            self.shard.all_reduce(probe)
        if pp > 1:
            lanes = [list(range(lane, tp * pp, tp)) for lane in range(tp)]
            self.pipeline = [dist.new_group(ranks, **options) for ranks in lanes][rank % tp]
            if not self.shard.is_first:
                dist.recv(probe, rank + tp, self.pipeline)
            if not self.shard.is_last:
                dist.send(probe, rank - tp, self.pipeline)

    def _hear(self, rank: int, frame: Frame) -> None:
        if frame.kind == Kind.FATAL:
            end_process(f"rank {rank}: {frame.message.decode()}")
        self.on_frame(rank, frame)

    def _lose(self, rank: int) -> None:
        # A spawned rank shares its log with rank 0, which has said why it ended.
        is_told = rank == 0 and not self.place.is_torchrun
        end_process("" if is_told else f"rank {rank} has ended, or cannot be reached")


def _refuse_unusable_gpu() -> None:
    """Serving on the CPU instead would look like success, and be a hundred times slower."""
    if not torch.cuda.is_available() and (problem := unusable_gpu_problem()):
        raise StartupError(
            f"this host has a GPU that cannot be used: {problem} "
            "To serve on the CPU, give --device cpu."
        )


def _use_gpu(index: int) -> torch.device:
    if index >= torch.cuda.device_count():
        raise StartupError(
            f"there is no cuda:{index}: torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} GPUs. "
            "Check --device, --device-ids, --workers, --tp and --pp."
        )
    torch.cuda.set_device(index)
    # The default stream cannot be captured, and one stream for all keeps one cuBLAS workspace.
    torch.cuda.set_stream(torch.cuda.Stream())
    return torch.device("cuda", index)
