"""What a scheduler sets up for a worker, with defaults that go by its kind of device."""

from octavo_api.block_hash import root_hash
from octavo_api.settings.core import SchedulerSettings
from octavo_api.v1 import worker_pb2
from octavo_api.v1.kv_pb2 import CACHE_KIND_STATE
from octavo_api.wire.limits import MAX_PIPELINE_DEPTH, MAX_STEP_LOGITS_BYTES
from scheduler_service.batching.conversations import ConversationLimits
from scheduler_service.batching.drafts import DraftLimits
from scheduler_service.batching.planner import PlannerLimits
from scheduler_service.batching.step_times import StepSizes
from scheduler_service.kv.manager import KvManager

_GPU_STEP_TIMEOUT_SECONDS = 30
_CPU_STEP_TIMEOUT_SECONDS = 600
_GPU_STEP_TARGET_MS = 40
# With this many rows, a slow host can take longer over a step's result than the next step takes.
_GPU_WIDE_ROWS = 96
# The same can happen with steps this brief, such as a small or quantised model's.
_GPU_BRIEF_STEP_SECONDS = 0.0035
_GPU_FREE_TOKENS = 256
_CPU_FREE_TOKENS = 8
_GPU_DRAFTS_PER_KV_READ = 8


def step_timeout(info: worker_pb2.GetInfoResponse, settings: SchedulerSettings) -> float:
    default = _CPU_STEP_TIMEOUT_SECONDS if info.is_cpu else _GPU_STEP_TIMEOUT_SECONDS
    return settings.step_timeout_seconds or default


def kv_manager(info: worker_pb2.GetInfoResponse, settings: SchedulerSettings) -> KvManager:
    return KvManager(
        root_hash(info.model_digest, info.dtype, info.tokens_per_block, info.cache_groups),
        info.tokens_per_block,
        info.cache_groups,
        settings,
        max_step_tokens=info.max_batch_tokens,
        has_connector=info.has_connector,
        unlisted_specs=[info.cross_cache_group] if info.HasField("cross_cache_group") else [],
    )


def planner_limits(info: worker_pb2.GetInfoResponse, settings: SchedulerSettings) -> PlannerLimits:
    target_ms, is_gpu = settings.step_target_ms, not info.is_cpu
    if target_ms is None:
        target_ms = _GPU_STEP_TARGET_MS if is_gpu else 0
    num_stages = max(info.world_config.pipeline_parallelism, 1)
    # By default each pipeline stage has a step, and one more is on its way to the worker.
    depth = settings.pipeline_depth or min(num_stages + 1, MAX_PIPELINE_DEPTH)
    may_deepen = is_gpu and num_stages == 1 and not settings.pipeline_depth
    return PlannerLimits(
        info.max_batch_size,
        info.max_batch_tokens,
        depth,
        target_ms / 1000,
        info.min_shared_tokens,
        settings.chunking_policy,
        info.max_scored_tokens,
        max(MAX_STEP_LOGITS_BYTES // (4 * info.vocab_size), 2),
        _GPU_WIDE_ROWS if may_deepen else None,
        _GPU_BRIEF_STEP_SECONDS * may_deepen,
        DraftLimits(
            info.max_drafter_drafts,
            info.max_step_picks,
            settings.adaptive_speculation,
            info.max_suffix_drafts,
            _step_sizes(info),
            info.catch_up_cost,
        ),
        num_stages,
        ConversationLimits.of(settings),
    )


def _step_sizes(info: worker_pb2.GetInfoResponse) -> StepSizes:
    weights = info.weight_sizes
    token_bytes = max(weights.dense_bytes + weights.expert_bytes * weights.expert_share, 1)
    # What a sliding window or a recurrent state reads does not grow with the context.
    full = (it for it in info.cache_groups if not it.window_tokens and it.kind != CACHE_KIND_STATE)
    kv_bytes = sum(group.block_bytes for group in full) / info.tokens_per_block
    return StepSizes(
        kv_bytes / token_bytes,
        weights.expert_bytes / token_bytes,
        weights.expert_share,
        _CPU_FREE_TOKENS if info.is_cpu else _GPU_FREE_TOKENS,
        1 if info.is_cpu else _GPU_DRAFTS_PER_KV_READ,
        info.draft_cost,
    )
