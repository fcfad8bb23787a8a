"""Sizes the KV pools and the context from the memory that the weights leave."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from gpu_worker.batch.groups import (
    DraftKv,
    Groups,
    group_layers,
    longest_context,
    pool_bytes,
    share_memory,
)
from gpu_worker.batch.layout import at_most_cost
from gpu_worker.batch.lent_pages import lend_pages
from gpu_worker.batch.limits import LEAST_GRAPH_TOKENS, Limits
from gpu_worker.batch.lora_limits import least_limits, sized_limits
from gpu_worker.distributed.world import World
from gpu_worker.models.base import ModelSpec
from gpu_worker.models.encoders import EncoderSpec
from gpu_worker.models.features import Feature
from gpu_worker.runner.runner import Runner
from gpu_worker.startup.encoder_sizing import cross_share, with_cross_pool, with_encoder
from gpu_worker.startup.state_sizing import count_slots, count_snapshots, describe_slots
from octavo_api.runtime.process import StartupError
from octavo_api.runtime.resources import free_memory, usable_cores
from octavo_api.settings.core import DEFAULT_BATCH_SIZE, LARGEST_DEFAULT_BATCH_SIZE, WorkerSettings
from octavo_api.v1.worker_pb2 import AdapterModule
from octavo_api.wire.limits import MAX_DRAFT_GRAPH_TOKENS
from octavo_kernels.runtime.hardware import count_sms

# This is kept for what the driver takes outside torch's allocator: graphs, and kernels that load on
# first use.
_DRIVER_RESERVE_BYTES = 768 << 20
# The slot mapping is int32.
_MAX_POOL_TOKENS = (1 << 31) - 1
# The scheduler keeps a record of each block, which matters for a tiny model's tiny blocks.
_MAX_DEFAULT_BLOCKS = 1 << 20
# By default, cascade attention is used once it saves a layer from reading this much KV, which takes
# about the time that it adds.
_SHARED_BYTES_GPU = 32 << 20
_SHARED_BYTES_CPU = 2 << 20
# A card with fewer SMs gains little from a larger batch, and its steps would take too long.
_LARGE_CARD_SMS = 100
# The default batch must fit the KV pool when its sequences have this length.
_SHORT_SEQUENCE_TOKENS = 512
# A slot has 4 bytes for each possible token, and all of those should take under 1% of the memory.
_TOKEN_TABLE_COST = 4 * 100
# At this many tokens times the hidden size squared, a layer takes an H200 about the millisecond
# that the host needs to launch it.
_LAUNCH_BOUND_WORK = 1 << 34

logger = logging.getLogger(__name__)


def choose_limits(
    settings: WorkerSettings,
    spec: ModelSpec,
    modules: Sequence[AdapterModule],
    draft_kv: DraftKv,
    dtype: torch.dtype,
    world: World,
    make_runner: Callable[[Limits], Runner],
) -> Limits:
    """Choose limits that are the same on every rank.

    Their groups are the whole model's, but each block is priced at what it costs the fullest rank.
    """
    is_cuda, num_layers = world.device.type == "cuda", spec.num_layers
    max_model_len = settings.max_model_len or spec.default_context

    def group(max_len: int) -> Groups:
        whole = group_layers(settings, spec, max_len, dtype.itemsize, draft_kv)
        return at_most_cost(whole, world.shard, len(spec.layer_windows))

    groups = group(max_model_len)
    snapshot_bytes = sum(it.num_bytes(dtype) for it in spec.share_of(world.shard).states)
    num_slots = settings.max_batch_size or _default_batch_size(spec, groups, max_model_len, world)
    if snapshot_bytes:
        num_slots = count_slots(settings, snapshot_bytes, _free_after_weights(world))
    limits = Limits(
        max_batch_size=num_slots,
        max_batch_tokens=settings.max_batch_tokens or (8192 if is_cuda else 512),
        max_model_len=max_model_len,
        tokens_per_block=settings.tokens_per_block,
        groups=groups,
        min_shared_tokens=_min_shared_tokens(settings, spec, groups, is_cuda),
        max_scored_tokens=512 if is_cuda else 128,
        adapters=least_limits(settings, modules, num_layers) if settings.adapters else None,
        max_graph_tokens=_max_graph_tokens(spec, settings.tp),
    )
    # The default batch is larger than the KV of long contexts allows, but a given one may fill.
    if settings.max_batch_size and spec.max_drafts and settings.speculation != "off":
        limits = replace(limits, least_step_picks=min(4 * num_slots, MAX_DRAFT_GRAPH_TOKENS))
    limits = with_encoder(settings, spec, limits)
    device_bytes = _free_device_bytes(limits, make_runner) if is_cuda else 0
    free_host_bytes = world.least(free_memory() // world.place.num_local)
    free_host_bytes -= 0 if is_cuda else num_slots * snapshot_bytes
    free_bytes = world.least(device_bytes) if is_cuda else free_host_bytes
    if snapshot_bytes and is_cuda:
        # The slots' share is of what the largest step leaves, which is known only now.
        free_bytes += num_slots * snapshot_bytes
        num_slots = min(num_slots, count_slots(settings, snapshot_bytes, max(free_bytes, 0)))
        free_bytes -= num_slots * snapshot_bytes
        limits = replace(limits, max_batch_size=num_slots)
    if limits.adapters:
        adapters = sized_limits(
            settings, modules, limits.adapters, dtype.itemsize, max(free_bytes, 0), free_host_bytes
        )
        limits = replace(limits, adapters=adapters)
        table_bytes = 4 * adapters.num_device_slots
        page_bytes = adapters.page_elements * dtype.itemsize
        free_bytes -= adapters.num_device_pages * (page_bytes + table_bytes)
    if limits.cross:
        cross_bytes = int(free_bytes * cross_share(settings, limits))
        (cross,) = _size_pools(settings, (limits.cross,), limits, cross_bytes, is_cuda)
        limits, free_bytes = with_cross_pool(spec, limits, cross), free_bytes - cross_bytes
    if snapshot_bytes:
        logger.info("recurrent state: %s", describe_slots(num_slots, snapshot_bytes))
        fraction = _kv_fraction(settings, is_cuda)
        count = count_snapshots(settings, limits, snapshot_bytes, free_bytes, fraction)
        limits = replace(limits, num_state_snapshots=count)
        if groups[0].layers:
            # The snapshots come out of the KV pools' fraction of the free memory.
            free_bytes -= int(count * snapshot_bytes / (1 if settings.kv_blocks else fraction))
    elif settings.state_snapshots:
        raise StartupError("--state-snapshots needs a model with recurrent layers")
    while True:
        sized = _size_pools(settings, groups, limits, free_bytes, is_cuda)
        max_model_len = _context_limit(settings, max_model_len, sized)
        # If the pools limit the context to no more than a layer's window, that window has no
        # effect.
        previous, groups = groups, group(max_model_len)
        if groups == previous:
            break
    limits = replace(limits, groups=sized, max_model_len=max_model_len)
    _report(settings, spec, limits)
    # A pool whose size or share was given keeps it, and the stages' blocks may differ in size.
    if not (settings.kv_blocks or settings.kv_max_tokens or settings.pp > 1 or limits.cross):
        most = min(_MAX_DEFAULT_BLOCKS, _MAX_POOL_TOKENS // limits.tokens_per_block)
        limits = lend_pages(limits, dtype.itemsize, most)
    return replace(limits, min_shared_tokens=_min_shared_tokens(settings, spec, groups, is_cuda))


def _default_batch_size(spec: ModelSpec, groups: Groups, max_len: int, world: World) -> int:
    """Double the least default for as long as a large card has memory for the sequences."""
    is_large = world.least(count_sms(world.device)) >= _LARGE_CARD_SMS
    if not is_large or spec.states or isinstance(spec, EncoderSpec):
        return DEFAULT_BATCH_SIZE
    slot_bytes = _TOKEN_TABLE_COST * max_len
    for group in groups:
        # Each slot adds a whole window to a windowed pool, which should leave most to the others.
        tokens = 4 * group.window_tokens if group.window_tokens else _SHORT_SEQUENCE_TOKENS
        slot_bytes += tokens * group.block_bytes // group.tokens_per_block
    count, num_affordable = DEFAULT_BATCH_SIZE, _free_after_weights(world) // slot_bytes
    while 2 * count <= min(num_affordable, LARGEST_DEFAULT_BATCH_SIZE):
        count *= 2
    return count


def _max_graph_tokens(spec: ModelSpec, tp: int) -> int:
    """Return the size of step above which a layer runs for longer than it takes to launch."""
    tokens = _LAUNCH_BOUND_WORK * tp // spec.hidden_size**2
    return max(tokens - tokens % LEAST_GRAPH_TOKENS, LEAST_GRAPH_TOKENS)


def _free_after_weights(world: World) -> int:
    """Return the bytes that the weights leave free on the fullest rank."""
    if world.device.type != "cuda":
        return world.least(free_memory() // world.place.num_local)
    torch.cuda.empty_cache()
    return world.least(max(torch.cuda.mem_get_info()[0] - _DRIVER_RESERVE_BYTES, 0))


def _kv_fraction(settings: WorkerSettings, is_cuda: bool) -> float:
    return settings.kv_memory_fraction or (0.9 if is_cuda else 0.25)


def _size_pools(
    settings: WorkerSettings, groups: Groups, limits: Limits, free_bytes: int, is_cuda: bool
) -> Groups:
    max_blocks = _MAX_POOL_TOKENS // limits.tokens_per_block
    num_free_blocks = min(free_bytes // pool_bytes(groups), max_blocks)
    if settings.kv_blocks:
        sized = tuple(replace(group, num_blocks=settings.kv_blocks) for group in groups)
        does_fit = settings.kv_blocks <= num_free_blocks
    else:
        asked_blocks = -(-(settings.kv_max_tokens or 0) // limits.tokens_per_block)
        if not groups[0].layers:
            # Such blocks only count tokens, and twice what the slots can hold never run short.
            needed = min(
                2 * limits.max_batch_size * limits.max_blocks_per_sequence, _MAX_DEFAULT_BLOCKS
            )
            asked_blocks = asked_blocks or needed
        sized = share_memory(
            groups,
            int(free_bytes * _kv_fraction(settings, is_cuda)),
            min(asked_blocks or _MAX_DEFAULT_BLOCKS, max_blocks),
            limits.max_batch_size,
            limits.max_batch_tokens,
            limits.max_model_len,
        )
        does_fit = sized[0].num_blocks > 0
    if not does_fit:
        raise StartupError(
            f"the KV pool does not fit: {max(free_bytes, 0) / 2**30:.1f} GiB are free after the "
            f"weights, the adapter cache and the largest step, "
            f"enough for {max(num_free_blocks, 0)} blocks. "
            "Lower --kv-blocks, --max-batch-tokens or --max-batch-size."
        )
    return sized


def _min_shared_tokens(
    settings: WorkerSettings, spec: ModelSpec, groups: Groups, is_cuda: bool
) -> int:
    full = [group for group in groups if not group.window_tokens]
    if (
        settings.shared_prefix_attention == "never"
        or not full
        or not spec.supports(Feature.CASCADE_ATTENTION)
    ):
        return 0
    if settings.shared_prefix_attention == "always":
        return 1
    token_bytes = sum(group.block_bytes for group in full) // settings.tokens_per_block
    layer_bytes = token_bytes // -(-sum(len(group.layers) for group in full) // settings.pp)
    return -(-(_SHARED_BYTES_GPU if is_cuda else _SHARED_BYTES_CPU) // layer_bytes)


def _context_limit(settings: WorkerSettings, wanted: int, groups: Groups) -> int:
    pool_tokens = longest_context(groups) or wanted
    if pool_tokens < 2:
        raise StartupError("the KV pool holds 1 token, too few for any request. Raise --kv-blocks.")
    if (settings.max_model_len or 0) > pool_tokens:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} exceeds the KV pool's {pool_tokens} tokens"
        )
    return min(wanted, pool_tokens)


def _report(settings: WorkerSettings, spec: ModelSpec, limits: Limits) -> None:
    if settings.kv_blocks and (settings.kv_max_tokens or settings.kv_memory_fraction):
        logger.warning("warning: --kv-blocks overrides --kv-max-tokens and --kv-memory-fraction")
    for group in (group for group in limits.groups if group.layers):
        logger.info(
            "KV pool: %d blocks, %d tokens, %.2f GiB, for %d layers with %s",
            group.num_blocks,
            group.num_blocks * group.tokens_per_block,
            group.num_blocks * group.block_bytes / 2**30,
            len(group.layers),
            f"a window of {group.window_tokens}" if group.window_tokens else "full attention",
        )
    source = "set by --max-model-len" if settings.max_model_len else "the model's own"
    if not settings.max_model_len and limits.max_model_len < spec.default_context:
        source = f"what fits the KV pool; the model's own is {spec.max_positions}"
    elif not settings.max_model_len and spec.default_context < spec.max_positions:
        source = f"the default; --max-model-len can go to {spec.max_positions}"
    logger.info("context limit: %d tokens (%s)", limits.max_model_len, source)


def _free_device_bytes(limits: Limits, make_runner: Callable[[Limits], Runner]) -> int:
    """Measure the memory that is free while a runner with one-block pools runs its largest step."""
    # This is imported late, because Triton exists only on Linux.
    from octavo_kernels.runtime.precompile import precompile

    runner = make_runner(limits)
    precompile(runner.warm_up, runner.groups[0].pool.device, usable_cores())
    torch.cuda.empty_cache()
    at_rest = torch.cuda.memory_reserved()
    runner.warm_up()
    torch.cuda.synchronize()
    step_bytes = torch.cuda.memory_reserved() - at_rest
    free_bytes = torch.cuda.mem_get_info()[0]
    del runner
    torch.cuda.empty_cache()
    # The graphs keep activations in a pool of their own, at most as large as that step's.
    return free_bytes - step_bytes - _DRIVER_RESERVE_BYTES
