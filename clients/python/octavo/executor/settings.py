"""Turns an ExecutorConfig into the server's settings, and refuses options that have no setting."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from typing import Any

from octavo.executor.config import (
    DecodingConfig,
    ExecutorConfig,
    KvCacheConfig,
    OrchestratorConfig,
    ParallelConfig,
    PeftCacheConfig,
)
from octavo.executor.enums import (
    BatchingType,
    CommunicationMode,
    ContextChunkingPolicy,
    DecodingMode,
)
from octavo.executor.errors import ExecutorError
from octavo.executor.tensors import to_list
from octavo_api.settings.core import FIELDS, SettingsError, gather, value_type

# A choice is an option's path in ExecutorConfig, the setting that it stands for, and its value.
_Choice = tuple[str, str, Any]

_CHUNKING_POLICIES = {
    None: None,
    ContextChunkingPolicy.FIRST_COME_FIRST_SERVED: "first-come",
    ContextChunkingPolicy.EQUAL_PROGRESS: "equal-progress",
}
_IMPLIED_MODES = {
    "lookahead_decoding_config": DecodingMode.Lookahead(),
    "medusa_choices": DecodingMode.Medusa(),
}
_KV_SETTINGS = {
    "enable_block_reuse": "block_reuse",
    "max_tokens": "kv_max_tokens",
    "sink_token_length": "sink_tokens",
    "free_gpu_memory_fraction": "kv_memory_fraction",
    "cross_kv_cache_fraction": "cross_kv_fraction",
    "host_cache_size": "kv_host_bytes",
    "secondary_offload_min_priority": "kv_offload_min_priority",
    "enable_partial_reuse": "partial_reuse",
    "copy_on_partial_reuse": "copy_on_partial_reuse",
}


def launch_settings(config: ExecutorConfig, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the Executor's keyword settings, together with those that the config changes."""
    settings = dict(keywords)
    for option, name, value in _changes(config):
        if settings.get(name) not in (None, value):
            raise ExecutorError.invalid(option, f"contradicts {name}={settings[name]!r}")
        try:
            settings |= gather({name: value}, {}, None)
        except SettingsError as error:
            raise ExecutorError.invalid(option, str(error)) from None
    for option in ("free_gpu_memory_fraction", "cross_kv_cache_fraction"):
        if getattr(config.kv_cache_config, option) is not None and settings.get("kv_blocks"):
            problem = "cannot join kv_blocks, which fixes the pool's size"
            raise ExecutorError.invalid(f"kv_cache_config.{option}", problem)
    participants = config.parallel_config and config.parallel_config.participant_ids
    if participants and len(participants) != (settings.get("tp") or 1) * (settings.get("pp") or 1):
        problem = "must have one id for each rank, which the keywords tp and pp give"
        raise ExecutorError.invalid("parallel_config.participant_ids", problem)
    if decoding_mode(config).isMedusa() and not settings.get("draft_model"):
        problem = "Medusa needs the Executor's keyword draft_model, which names its heads"
        raise ExecutorError.invalid("decoding_config.decoding_mode", problem)
    return settings


def require_no_settings(config: ExecutorConfig) -> None:
    for option, name, _ in _changes(config):
        flag = "--" + name.replace("_", "-")
        raise ExecutorError.invalid(option, f"cannot change a running server; see its {flag}")


def decoding_mode(config: ExecutorConfig) -> DecodingMode:
    """Returns the config's decoding mode, which a lookahead config or Medusa choices imply."""
    decoding = config.decoding_config or DecodingConfig()
    mode = decoding.decoding_mode or DecodingMode.Auto()
    for option, implied in _IMPLIED_MODES.items():
        if getattr(decoding, option) is not None:
            if not mode.isAuto() and mode != implied:
                problem = f"is for the decoding mode {implied.name}, not {mode.name}"
                raise ExecutorError.invalid(f"decoding_config.{option}", problem)
            mode = implied
    return mode


def _changes(config: ExecutorConfig) -> list[_Choice]:
    choices = (
        *_batching(config),
        *_kv_cache(config.kv_cache_config),
        *_peft_cache(config.peft_cache_config or PeftCacheConfig()),
        *_speculation(config),
        *_ranks(config.parallel_config or ParallelConfig()),
    )
    return [
        (option, name, value)
        for option, name, value in choices
        if value not in (None, FIELDS[name].default)
    ]


def _ranks(config: ParallelConfig) -> Iterator[_Choice]:
    """Checks the parallel config, and yields its device ids.

    The keywords `tp` and `pp` set the number of ranks, which the worker starts itself in either
    communication mode.
    """
    orchestrator = config.orchestrator_config
    if orchestrator and config.communication_mode is not CommunicationMode.ORCHESTRATOR:
        problem = "needs CommunicationMode.ORCHESTRATOR"
        raise ExecutorError.invalid("parallel_config.orchestrator_config", problem)
    if orchestrator and orchestrator != OrchestratorConfig():
        problem = "must be the default: the Executor is the orchestrator, of this Python's workers"
        raise ExecutorError.invalid("parallel_config.orchestrator_config", problem)
    if list(config.participant_ids or ()) != list(range(len(config.participant_ids or ()))):
        problem = "must be 0, 1, 2 and so on: all of a worker's ranks take part"
        raise ExecutorError.invalid("parallel_config.participant_ids", problem)
    if config.device_ids:
        yield "parallel_config.device_ids", "device_ids", ",".join(map(str, config.device_ids))


def _batching(config: ExecutorConfig) -> Iterator[_Choice]:
    for name in (
        "max_beam_width",
        "max_batch_size",
        "gpu_weights_percent",
        "iter_stats_max_iterations",
        "request_stats_max_iterations",
    ):
        yield name, name, getattr(config, name)
    yield "max_num_tokens", "max_batch_tokens", config.max_num_tokens
    if config.max_seq_idle_microseconds is not None:
        seconds = config.max_seq_idle_microseconds / 1e6
        yield "max_seq_idle_microseconds", "max_sequence_idle_seconds", seconds

    scheduler = config.scheduler_config
    if config.batching_type is BatchingType.STATIC:
        yield "batching_type", "capacity_policy", "static-batch"
    else:
        policy = scheduler.capacity_scheduler_policy.name.lower().replace("_", "-")
        yield "scheduler_config.capacity_scheduler_policy", "capacity_policy", policy

    option = "scheduler_config.context_chunking_policy"
    if config.enable_chunked_context:
        yield option, "chunking_policy", _CHUNKING_POLICIES[scheduler.context_chunking_policy]
    elif scheduler.context_chunking_policy is not None:
        raise ExecutorError.invalid(option, "needs enable_chunked_context")
    else:
        yield "enable_chunked_context", "chunking_policy", "none"


def _kv_cache(config: KvCacheConfig) -> Iterator[_Choice]:
    for option, name in _KV_SETTINGS.items():
        value = getattr(config, option)
        yield f"kv_cache_config.{option}", name, bool(value) if value_type(name) is bool else value
    if (window := config.max_attention_window) is not None:
        text = ",".join(map(str, window if isinstance(window, Iterable) else [window]))
        yield "kv_cache_config.max_attention_window", "max_attention_window", text
    if not config.onboard_blocks:
        option = "kv_cache_config.onboard_blocks"
        if config.host_cache_size:
            raise ExecutorError.invalid(option, "False would leave host_cache_size unused")
        yield option, "kv_host_bytes", 0
    if config.event_buffer_max_size < 0:
        raise ExecutorError.invalid("kv_cache_config.event_buffer_max_size", "must be at least 0")


def _speculation(config: ExecutorConfig) -> Iterator[_Choice]:
    mode, decoding = decoding_mode(config), config.decoding_config or DecodingConfig()
    if mode.isMedusa() or mode.isLookahead():
        yield "decoding_config.decoding_mode", "speculation", mode.name
    if lookahead := decoding.lookahead_decoding_config:
        for name in ("window_size", "ngram_size", "verification_set_size"):
            option = f"decoding_config.lookahead_decoding_config.max_{name}"
            yield option, f"lookahead_{name}", getattr(lookahead, f"max_{name}")
    if decoding.medusa_choices is not None:
        option = "decoding_config.medusa_choices"
        try:
            paths = [to_list(path) for path in decoding.medusa_choices]
        except TypeError:
            raise ExecutorError.invalid(option, "must be paths such as [[0], [0, 0]]") from None
        yield option, "medusa_choices", paths


def _peft_cache(config: PeftCacheConfig) -> Iterator[_Choice]:
    for field in fields(config):
        option, value = f"peft_cache_config.{field.name}", getattr(config, field.name)
        if field.name == "lora_prefetch_dir":
            yield option, "adapter_dir", value and os.fspath(value)
        else:
            yield option, f"peft_{field.name}", value
