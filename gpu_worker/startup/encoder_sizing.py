"""Sizes an encoder's input limit and the pool of its cross-attention."""

import logging
from dataclasses import replace

from gpu_worker.batch.groups import GroupPlan
from gpu_worker.batch.limits import Limits
from gpu_worker.models.base import ModelSpec
from gpu_worker.models.encoders import EncoderSpec
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings
from octavo_api.v1.kv_pb2 import CACHE_KIND_CROSS

_LEAST_DEFAULT_STEP_TOKENS = 2048

logger = logging.getLogger(__name__)


def with_encoder(settings: WorkerSettings, spec: ModelSpec, limits: Limits) -> Limits:
    """Add an encoder's limits, with a cross-attention pool of one block so far.

    An encoder's input is never chunked, so a step must hold all of it.
    """
    if settings.cross_kv_fraction and not spec.describe().encoder.has_decoder:
        raise StartupError("--cross-kv-fraction needs an encoder-decoder model")
    if not isinstance(spec, EncoderSpec):
        return limits
    config = spec.encoder
    # No decode waits behind an encoder that stands alone, so its steps may be larger.
    usual = limits.max_batch_tokens * (1 if config.has_decoder else 2)
    step_tokens = settings.max_batch_tokens or max(usual, _LEAST_DEFAULT_STEP_TOKENS)
    if config.feature_size and step_tokens < config.max_tokens:
        raise StartupError(
            f"--max-batch-tokens must be at least {config.max_tokens}, the encoder's length"
        )
    longest = min(config.max_tokens if config.has_decoder else limits.max_model_len, step_tokens)
    # Cross-attention has as many layers and heads as the decoder's one group.
    cross = replace(limits.groups[0], kind=CACHE_KIND_CROSS) if config.has_decoder else None
    return replace(limits, max_batch_tokens=step_tokens, max_encoder_tokens=longest, cross=cross)


def cross_share(settings: WorkerSettings, limits: Limits) -> float:
    """Return cross-attention's share of the KV memory. With --kv-blocks, the pools are equal."""
    if settings.kv_blocks:
        if settings.cross_kv_fraction:
            raise StartupError("give --kv-blocks or --cross-kv-fraction, not both")
        return 0.5
    by_length = limits.max_encoder_tokens / (limits.max_encoder_tokens + limits.max_model_len)
    return settings.cross_kv_fraction or max(by_length, 0.5)


def with_cross_pool(spec: ModelSpec, limits: Limits, pool: GroupPlan) -> Limits:
    """Add the sized pool, which bounds the encoder's input unless that has a fixed length."""
    assert isinstance(spec, EncoderSpec)
    if spec.encoder.feature_size:
        pool = replace(pool, num_blocks=max(pool.num_blocks, limits.max_blocks_per_input))
    longest = min(limits.max_encoder_tokens, pool.num_blocks * pool.tokens_per_block)
    gib = pool.num_blocks * pool.block_bytes / 2**30
    logger.info("cross-attention pool: %d blocks, %.2f GiB", pool.num_blocks, gib)
    logger.info("encoder limit: %d tokens", longest)
    return replace(limits, cross=pool, max_encoder_tokens=longest)
