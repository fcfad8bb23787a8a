"""Sizes the KV pool and the context from the memory that the weights leave."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from gpu_worker.lora.limits import least_limits, sized_limits
from gpu_worker.lora.targets import Targets
from gpu_worker.models.base import ModelSpec
from gpu_worker.runner.kv_cache import bytes_per_token
from gpu_worker.runner.limits import Limits
from gpu_worker.runner.runner import Runner
from octavo_api.process import StartupError
from octavo_api.settings import WorkerSettings

# For what the driver takes outside torch's allocator: graphs, and kernels loaded on first use.
_DRIVER_RESERVE_BYTES = 768 << 20
# A token's place in the pool is an int32.
_MAX_POOL_TOKENS = (1 << 31) - 1
# The scheduler keeps a record of each block, which matters for a tiny model's tiny blocks.
_MAX_DEFAULT_BLOCKS = 1 << 20
# The KV that a layer can read in about the time that sharing adds to it.
_SHARED_BYTES_GPU = 32 << 20
_SHARED_BYTES_CPU = 2 << 20
_CGROUP = Path("/sys/fs/cgroup")

logger = logging.getLogger(__name__)


def choose_limits(
    settings: WorkerSettings,
    spec: ModelSpec,
    targets: Targets,
    dtype: torch.dtype,
    device: torch.device,
    make_runner: Callable[[Limits], Runner],
) -> Limits:
    is_cuda = device.type == "cuda"
    limits = Limits(
        max_batch_size=settings.max_batch_size,
        max_batch_tokens=settings.max_batch_tokens or (8192 if is_cuda else 512),
        max_model_len=settings.max_model_len or spec.max_positions,
        tokens_per_block=settings.tokens_per_block,
        num_blocks=1,
        min_shared_tokens=_min_shared_tokens(settings, spec, dtype, is_cuda),
        max_scored_tokens=512 if is_cuda else 128,
        adapters=least_limits(settings, targets) if settings.adapters else None,
    )
    free_bytes = _free_device_bytes(limits, make_runner) if is_cuda else _free_host_bytes()
    if limits.adapters:
        free_host_bytes = _free_host_bytes()
        adapters = sized_limits(
            settings, targets, dtype.itemsize, max(free_bytes, 0), free_host_bytes
        )
        limits = replace(limits, adapters=adapters)
        table_bytes = 4 * adapters.num_device_slots
        page_bytes = adapters.page_elements * dtype.itemsize
        free_bytes -= adapters.num_device_pages * (page_bytes + table_bytes)
    block_bytes = bytes_per_token(spec, dtype) * limits.tokens_per_block
    num_free_blocks = min(free_bytes // block_bytes, _MAX_POOL_TOKENS // limits.tokens_per_block)
    fraction = settings.kv_memory_fraction or (0.9 if is_cuda else 0.25)
    num_blocks = settings.kv_blocks or min(int(num_free_blocks * fraction), _MAX_DEFAULT_BLOCKS)
    if not 0 < num_blocks <= num_free_blocks:
        raise StartupError(
            f"the KV pool does not fit: {max(free_bytes, 0) / 2**30:.1f} GiB are free after the "
            f"weights, the adapter cache and the largest step, "
            f"enough for {max(num_free_blocks, 0)} blocks. "
            "Lower --kv-blocks, --max-batch-tokens or --max-batch-size."
        )
    pool_tokens = num_blocks * limits.tokens_per_block
    logger.info(
        "KV pool: %d blocks, %d tokens, %.2f GiB",
        num_blocks,
        pool_tokens,
        num_blocks * block_bytes / 2**30,
    )
    max_model_len = _context_limit(settings, spec, pool_tokens)
    return replace(limits, num_blocks=num_blocks, max_model_len=max_model_len)


def _min_shared_tokens(
    settings: WorkerSettings, spec: ModelSpec, dtype: torch.dtype, is_cuda: bool
) -> int:
    if settings.shared_prefix_attention == "never" or all(spec.layer_windows):
        return 0
    if settings.shared_prefix_attention == "always":
        return 1
    layer_bytes = bytes_per_token(spec, dtype) // len(spec.layer_windows)
    return -(-(_SHARED_BYTES_GPU if is_cuda else _SHARED_BYTES_CPU) // layer_bytes)


def _context_limit(settings: WorkerSettings, spec: ModelSpec, pool_tokens: int) -> int:
    if pool_tokens < 2:
        raise StartupError("the KV pool holds 1 token, too few for any request. Raise --kv-blocks.")
    if settings.max_model_len is None:
        limit = min(spec.max_positions, pool_tokens)
        source = "the model's own"
        if limit < spec.max_positions:
            source = f"what fits the KV pool; the model's own is {spec.max_positions}"
    elif settings.max_model_len > pool_tokens:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} exceeds the KV pool's {pool_tokens} tokens"
        )
    else:
        limit, source = settings.max_model_len, "set by --max-model-len"
    logger.info("context limit: %d tokens (%s)", limit, source)
    return limit


def _free_device_bytes(limits: Limits, make_runner: Callable[[Limits], Runner]) -> int:
    """What is free while a runner with a one-block pool takes its largest step."""
    torch.cuda.empty_cache()
    runner = make_runner(limits)
    at_rest = torch.cuda.memory_reserved()
    runner.rehearse()
    torch.cuda.synchronize()
    step_bytes = torch.cuda.memory_reserved() - at_rest
    free_bytes = torch.cuda.mem_get_info()[0]
    del runner
    torch.cuda.empty_cache()
    # The graphs keep activations in a pool of their own, at most as large as that step's.
    return free_bytes - step_bytes - _DRIVER_RESERVE_BYTES


def _free_host_bytes() -> int:
    free_bytes = psutil.virtual_memory().available
    try:
        container_bytes = int((_CGROUP / "memory.max").read_text())
    except (OSError, ValueError):  # No container, or one with no limit.
        return free_bytes
    return min(free_bytes, container_bytes - psutil.Process().memory_info().rss)
