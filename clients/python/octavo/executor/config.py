"""The configuration of an Executor. The defaults are the server's, not TensorRT-LLM's.

The classes have slots, so that assigning an option which does not exist raises.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from octavo.executor.enums import (
    BatchingType,
    CapacitySchedulerPolicy,
    CommunicationMode,
    CommunicationType,
    ContextChunkingPolicy,
    DecodingMode,
)
from octavo.executor.errors import ExecutorError
from octavo_api.settings.core import AdapterSettings, SchedulerSettings
from octavo_api.v1.speculation_pb2 import LookaheadConfig
from octavo_api.wire.limits import MAX_DRAFT_TOKENS
from octavo_api.wire.lookahead import lookahead_problem

# A post-processor takes (request_id, logits [1, 1, V], [token_ids], cuda_stream, client_id), and
# may leave out the last. The CUDA stream is always None. The batched post-processor gets a list in
# place of each of the others.
PostProcessor = Callable[..., object]

_LARGEST_LOOKAHEAD = LookaheadConfig(
    window_size=MAX_DRAFT_TOKENS,
    ngram_size=MAX_DRAFT_TOKENS,
    verification_set_size=MAX_DRAFT_TOKENS,
)


@dataclass(slots=True)
class SchedulerConfig:
    """How requests are admitted to a batch, and how prefills are chunked."""

    capacity_scheduler_policy: CapacitySchedulerPolicy = CapacitySchedulerPolicy.MAX_UTILIZATION
    context_chunking_policy: ContextChunkingPolicy | None = None


@dataclass(slots=True)
class KvCacheConfig:
    """The KV cache's size, prefix caching (block reuse), offloading and events."""

    enable_block_reuse: bool = SchedulerSettings.block_reuse
    max_tokens: int | None = None
    max_attention_window: int | Sequence[int] | None = None
    sink_token_length: int | None = None
    free_gpu_memory_fraction: float | None = None
    host_cache_size: int | None = None
    onboard_blocks: bool = True
    _: KW_ONLY
    cross_kv_cache_fraction: float | None = None
    secondary_offload_min_priority: int | None = None
    event_buffer_max_size: int = 0
    enable_partial_reuse: bool = SchedulerSettings.partial_reuse
    copy_on_partial_reuse: bool = SchedulerSettings.copy_on_partial_reuse


@dataclass(slots=True)
class OrchestratorConfig:
    is_orchestrator: bool = True
    worker_executable_path: str = ""


@dataclass(slots=True)
class ParallelConfig:
    communication_type: CommunicationType = CommunicationType.MPI
    communication_mode: CommunicationMode = CommunicationMode.LEADER
    device_ids: Sequence[int] | None = None
    participant_ids: Sequence[int] | None = None
    orchestrator_config: OrchestratorConfig | None = None


@dataclass(slots=True)
class PeftCacheConfig:
    """The sizes of the LoRA adapter caches on the device and the host."""

    num_host_module_layer: int = AdapterSettings.peft_num_host_module_layer
    num_device_module_layer: int = AdapterSettings.peft_num_device_module_layer
    optimal_adapter_size: int = AdapterSettings.peft_optimal_adapter_size
    max_adapter_size: int = AdapterSettings.peft_max_adapter_size
    num_put_workers: int = AdapterSettings.peft_num_put_workers
    num_ensure_workers: int = AdapterSettings.peft_num_ensure_workers
    num_copy_streams: int = AdapterSettings.peft_num_copy_streams
    max_pages_per_block_host: int = AdapterSettings.peft_max_pages_per_block_host
    max_pages_per_block_device: int = AdapterSettings.peft_max_pages_per_block_device
    device_cache_percent: float | None = None
    host_cache_size: int | None = None
    lora_prefetch_dir: str | None = None


@dataclass(slots=True)
class LookaheadDecodingConfig:
    max_window_size: int = 4
    max_ngram_size: int = 3
    max_verification_set_size: int = 4

    def __post_init__(self) -> None:
        window, ngram, candidates = self.get()
        try:
            shape = LookaheadConfig(
                window_size=window, ngram_size=ngram, verification_set_size=candidates
            )
            problem = lookahead_problem(shape, _LARGEST_LOOKAHEAD)
        except (TypeError, ValueError):
            problem = f"takes whole numbers up to {MAX_DRAFT_TOKENS}, not {self.get()}"
        if problem:
            raise ExecutorError.invalid("lookahead_decoding_config", problem)

    def get(self) -> tuple[int, int, int]:
        return self.max_window_size, self.max_ngram_size, self.max_verification_set_size


@dataclass(slots=True)
class DecodingConfig:
    """The decoding mode, and the options of lookahead or Medusa speculation."""

    decoding_mode: DecodingMode | None = None
    lookahead_decoding_config: LookaheadDecodingConfig | None = None
    medusa_choices: Sequence[Sequence[int]] | None = None


@dataclass(slots=True)
class ExecutorConfig:
    """The options of an Executor. Most become settings of the server that it starts."""

    max_beam_width: int = SchedulerSettings.max_beam_width
    scheduler_config: SchedulerConfig = field(default_factory=SchedulerConfig)
    kv_cache_config: KvCacheConfig = field(default_factory=KvCacheConfig)
    enable_chunked_context: bool = True
    normalize_log_probs: bool = False
    iter_stats_max_iterations: int = SchedulerSettings.iter_stats_max_iterations
    request_stats_max_iterations: int = SchedulerSettings.request_stats_max_iterations
    batching_type: BatchingType = BatchingType.INFLIGHT
    max_batch_size: int | None = None
    parallel_config: ParallelConfig | None = None
    peft_cache_config: PeftCacheConfig | None = field(default_factory=PeftCacheConfig)
    logits_post_processor_map: Mapping[str, PostProcessor] | None = None
    logits_post_processor_batched: PostProcessor | None = None
    decoding_config: DecodingConfig | None = None
    gpu_weights_percent: float = 1.0
    # Later releases of TensorRT-LLM added these, and not at the end.
    _: KW_ONLY
    max_num_tokens: int | None = None
    max_queue_size: int | None = None
    max_seq_idle_microseconds: int | None = None
