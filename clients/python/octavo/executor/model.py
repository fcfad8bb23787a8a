"""Model info, under the names of TensorRT-LLM's ModelConfig and WorldConfig."""

from dataclasses import dataclass, field
from typing import ClassVar

from octavo.executor.enums import DataType, GptModelVariant, ModelType
from octavo.executor.quant_mode import QuantMode
from octavo_api.v1.executor_pb2 import GetModelInfoResponse
from octavo_api.wire.multiplex import MAX_REQUEST_BYTES

_DATA_TYPES = {
    "float32": DataType.FLOAT,
    "float16": DataType.HALF,
    "bfloat16": DataType.BF16,
    "fp8": DataType.FP8,
    "int8": DataType.INT8,
}


def model_type_of(info: GetModelInfoResponse) -> ModelType:
    shape = info.model_config
    if not shape.HasField("encoder"):
        return ModelType.DECODER_ONLY
    return ModelType.ENCODER_DECODER if shape.encoder.has_decoder else ModelType.ENCODER_ONLY


def _variant(info: GetModelInfoResponse) -> GptModelVariant:
    shape = info.model_config
    if shape.num_rnn_layers:
        return (
            GptModelVariant.RECURRENTGEMMA if shape.num_attention_layers else GptModelVariant.MAMBA
        )
    return GptModelVariant.GLM if info.architecture.startswith("Glm") else GptModelVariant.GPT


@dataclass(frozen=True, slots=True)
class ModelConfig:
    """The served model's shape and limits."""

    # This is the number of rows in the embedding, as in config.json. The ids of prompt tuning's
    # virtual tokens start here.
    vocab_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    hidden_size: int
    data_type: DataType
    tokens_per_block: int
    max_batch_size: int
    max_beam_width: int
    max_input_len: int
    max_seq_len: int
    max_num_tokens: int
    quant_mode: QuantMode
    kv_data_type: DataType
    model_variant: GptModelVariant
    max_encoder_len: int  # 0 without an encoder
    # TensorRT-LLM's ModelConfig lacks these two. They stand for its KVCacheManager's cache type and
    # indexer.
    has_key_only_cache: bool
    indexer_head_size: int  # 0 without an indexer
    _num_layers: int = field(repr=False)
    _num_rnn_layers: int = field(repr=False)

    # A TensorRT engine is built with or without each of these. In Octavo they are fixed.
    use_packed_input: ClassVar[bool] = True
    use_paged_kv_cache: ClassVar[bool] = True
    use_prompt_tuning: ClassVar[bool] = True
    supports_inflight_batching: ClassVar[bool] = True
    compute_context_logits: ClassVar[bool] = True
    compute_generation_logits: ClassVar[bool] = True
    use_custom_all_reduce: ClassVar[bool] = False

    @classmethod
    def from_info(cls, info: GetModelInfoResponse) -> "ModelConfig":
        shape = info.model_config
        return cls(
            vocab_size=shape.vocab_size_padded,
            num_heads=shape.num_heads,
            num_kv_heads=shape.num_kv_heads,
            head_size=shape.head_size,
            hidden_size=shape.hidden_size,
            data_type=_DATA_TYPES[info.dtype],
            tokens_per_block=info.tokens_per_block,
            max_batch_size=info.max_batch_size,
            max_beam_width=info.max_beam_width,
            max_input_len=info.max_prompt_tokens,
            max_seq_len=info.max_model_len,
            max_num_tokens=info.max_batch_tokens,
            quant_mode=QuantMode.from_quant_algo(
                shape.quantization or None, shape.kv_dtype.upper() or None
            ),
            kv_data_type=_DATA_TYPES[shape.kv_dtype or info.dtype],
            model_variant=_variant(info),
            max_encoder_len=shape.encoder.max_tokens,
            has_key_only_cache=shape.has_key_only_cache,
            indexer_head_size=shape.indexer_head_size,
            _num_layers=shape.num_attention_layers,
            _num_rnn_layers=shape.num_rnn_layers,
        )

    @property
    def size_per_head(self) -> int:
        return self.head_size

    @property
    def max_prompt_embedding_table_size(self) -> int:
        """The number of float32 rows that fit in one request's message."""
        return MAX_REQUEST_BYTES // (4 * self.hidden_size)

    def vocab_size_padded(self, world_size: int = 1) -> int:
        return self.vocab_size + -self.vocab_size % world_size

    def num_attention_layers(self, pipeline_parallelism: int = 1) -> int:
        return self._num_layers // pipeline_parallelism

    def num_rnn_layers(self, pipeline_parallelism: int = 1) -> int:
        return self._num_rnn_layers // pipeline_parallelism


@dataclass(frozen=True, slots=True)
class WorldConfig:
    """The tensor and pipeline parallelism of the first live worker."""

    tensor_parallelism: int
    pipeline_parallelism: int
    # This is empty on a CPU.
    device_ids: tuple[int, ...]

    rank: ClassVar[int] = 0
    tensor_parallel_rank: ClassVar[int] = 0

    @classmethod
    def from_info(cls, info: GetModelInfoResponse) -> "WorldConfig":
        world = info.world_config
        return cls(world.tensor_parallelism, world.pipeline_parallelism, tuple(world.device_ids))

    @property
    def pipeline_parallel_rank(self) -> int:
        """The last pipeline stage, which holds the rank that answers the scheduler."""
        return self.pipeline_parallelism - 1

    @property
    def size(self) -> int:
        return self.tensor_parallelism * self.pipeline_parallelism

    @property
    def is_tensor_parallel(self) -> bool:
        return self.tensor_parallelism > 1

    @property
    def is_pipeline_parallel(self) -> bool:
        return self.pipeline_parallelism > 1

    @property
    def gpus_per_group(self) -> int:
        return len(self.device_ids)

    @property
    def device(self) -> int | None:
        return self.device_ids[0] if self.device_ids else None
