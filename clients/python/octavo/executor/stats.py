"""Stats of steps, requests and memory, with TensorRT-LLM's names and JSON."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import datetime
from enum import Enum
from typing import Any, Self

from octavo.executor.enums import RequestStage
from octavo_api.v1 import stats_pb2 as pb

_IRREGULAR_KEYS = {"iter_latency_ms": "iterLatencyMS", "specdec_stats": "specDecodingStats"}


class _Json:
    __slots__ = ()

    def to_json_str(self) -> str:
        return json.dumps(_plain(self), sort_keys=True, separators=(",", ":"))


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {_key(item.name): _plain(getattr(value, item.name)) for item in fields(value)}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.name if isinstance(value, Enum) else value


def _key(name: str) -> str:
    first, *rest = name.split("_")
    return _IRREGULAR_KEYS.get(name) or first + "".join(map(str.capitalize, rest))


@dataclass(slots=True)
class MemoryCounters(_Json):
    """Bytes that the workers hold. They use no unified memory."""

    gpu: int = 0
    cpu: int = 0
    pinned: int = 0
    uvm: int = 0


@dataclass(slots=True)
class KvCacheStats(_Json):
    """The KV cache's size, use and prefix-cache hits, mostly in blocks."""

    max_num_blocks: int = 0
    free_num_blocks: int = 0
    used_num_blocks: int = 0
    tokens_per_block: int = 0
    alloc_total_blocks: int = 0
    alloc_new_blocks: int = 0
    reused_blocks: int = 0
    missed_blocks: int = 0
    cache_hit_rate: float = 0.0
    num_free_blocks_per_window_size: dict[int, int] = field(default_factory=dict)
    allocated_bytes: int = 0
    # TensorRT-LLM lacks the remaining fields.
    pinned_blocks: int = 0
    max_host_blocks: int = 0
    cached_host_blocks: int = 0
    offloaded_blocks: int = 0
    onboarded_blocks: int = 0
    loaded_blocks: int = 0
    saved_blocks: int = 0

    @classmethod
    def from_protos(cls, workers: Sequence[pb.KvCacheStats], max_seq_len: int) -> Self:
        """Sums the workers' stats. Layers without a sliding window count under `max_seq_len`."""
        counts = (item.name for item in fields(cls) if item.type is int)
        total = cls()
        for name in counts:
            setattr(total, name, sum(getattr(worker, name) for worker in workers))
        total.tokens_per_block = max((worker.tokens_per_block for worker in workers), default=0)
        num_sought = total.reused_blocks + total.missed_blocks
        total.cache_hit_rate = total.reused_blocks / max(num_sought, 1)
        num_free: Counter[int] = Counter()
        for worker in workers:
            for window, count in worker.num_free_blocks_per_window_size.items():
                num_free[window or max_seq_len] += count
        total.num_free_blocks_per_window_size = dict(num_free)
        return total


@dataclass(slots=True)
class StaticBatchingStats(_Json):
    num_scheduled_requests: int = 0
    num_context_requests: int = 0
    num_ctx_tokens: int = 0
    num_gen_tokens: int = 0
    empty_gen_slots: int = 0

    @classmethod
    def from_proto(cls, step: pb.IterationStats) -> Self:
        num_rows = step.num_context_rows + step.num_generation_rows
        return cls(
            num_scheduled_requests=num_rows,
            num_context_requests=step.num_context_rows,
            num_ctx_tokens=step.num_context_tokens,
            num_gen_tokens=step.num_new_tokens,
            empty_gen_slots=max(step.max_num_active - num_rows, 0),
        )


@dataclass(slots=True)
class InflightBatchingStats(_Json):
    num_scheduled_requests: int = 0
    num_context_requests: int = 0
    num_gen_requests: int = 0
    num_paused_requests: int = 0
    num_ctx_tokens: int = 0
    micro_batch_id: int = 0
    avg_num_decoded_tokens_per_iter: float = 0.0

    @classmethod
    def from_proto(cls, step: pb.IterationStats) -> Self:
        num_rows = step.num_context_rows + step.num_generation_rows
        return cls(
            num_scheduled_requests=num_rows,
            num_context_requests=step.num_context_rows,
            num_gen_requests=step.num_generation_rows,
            num_paused_requests=step.num_paused,
            num_ctx_tokens=step.num_context_tokens,
            avg_num_decoded_tokens_per_iter=step.tokens_per_step,
        )


@dataclass(slots=True)
class SpecDecodingStats(_Json):
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0


@dataclass(slots=True)
class IterationStats(_Json):
    """The stats of one step."""

    timestamp: str = ""
    iter: int = 0
    iter_latency_ms: float = 0.0
    num_active_requests: int = 0
    num_queued_requests: int = 0
    max_num_active_requests: int = 0
    gpu_mem_usage: int = 0
    cpu_mem_usage: int = 0
    pinned_mem_usage: int = 0
    kv_cache_stats: KvCacheStats | None = None
    # Only an encoder-decoder model has this.
    cross_kv_cache_stats: KvCacheStats | None = None
    static_batching_stats: StaticBatchingStats | None = None
    inflight_batching_stats: InflightBatchingStats | None = None
    # This is None if the step had no draft tokens.
    specdec_stats: SpecDecodingStats | None = None

    @classmethod
    def from_proto(cls, step: pb.IterationStats, max_seq_len: int) -> Self:
        stats = cls(
            timestamp=datetime.fromtimestamp(step.time).strftime("%m-%d-%Y %H:%M:%S.%f"),
            iter=step.iteration,
            iter_latency_ms=step.latency_ms,
            num_active_requests=step.num_active,
            num_queued_requests=step.num_queued,
            max_num_active_requests=step.max_num_active,
            gpu_mem_usage=step.memory.gpu_bytes,
            cpu_mem_usage=step.memory.cpu_bytes,
            pinned_mem_usage=step.memory.pinned_bytes,
            kv_cache_stats=KvCacheStats.from_protos([step.kv_cache], max_seq_len),
        )
        if step.HasField("cross_kv_cache"):
            stats.cross_kv_cache_stats = KvCacheStats.from_protos(
                [step.cross_kv_cache], max_seq_len
            )
        if step.is_static_batch:
            stats.static_batching_stats = StaticBatchingStats.from_proto(step)
        else:
            stats.inflight_batching_stats = InflightBatchingStats.from_proto(step)
        if num_drafts := step.num_draft_tokens:
            stats.specdec_stats = SpecDecodingStats(num_drafts, step.num_accepted_draft_tokens)
        return stats


@dataclass(slots=True)
class RequestStats(_Json):
    """One request's progress after a step."""

    id: int = 0
    stage: RequestStage = RequestStage.QUEUED
    context_prefill_position: int = 0
    num_generated_tokens: int = 0
    avg_num_decoded_tokens_per_iter: float = 0.0
    scheduled: bool = False
    paused: bool = False
    # TensorRT-LLM lacks these two.
    num_draft_tokens: int = 0
    num_accepted_draft_tokens: int = 0


@dataclass(slots=True)
class RequestStatsPerIteration(_Json):
    iter: int = 0
    request_stats: list[RequestStats] = field(default_factory=list)

    @classmethod
    def from_proto(cls, step: pb.IterationStats, name_prefix: str) -> Self:
        """Converts a step, keeping only the requests whose names start with `name_prefix`."""
        own = [
            RequestStats(
                int(stats.request_id.removeprefix(name_prefix)),
                RequestStage[pb.RequestStage.Name(stats.stage).removeprefix("REQUEST_STAGE_")],
                stats.context_prefill_position,
                stats.num_generated_tokens,
                stats.tokens_per_step,
                stats.scheduled,
                stats.paused,
                stats.num_draft_tokens,
                stats.num_accepted_draft_tokens,
            )
            for stats in step.requests
            if stats.request_id.startswith(name_prefix)
        ]
        return cls(step.iteration, own)
