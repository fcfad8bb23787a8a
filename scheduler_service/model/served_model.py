"""The facts about the served model, and the limits, that requests are checked against."""

from dataclasses import dataclass, field
from functools import cached_property

from octavo_api.v1 import adapter_pb2, executor_pb2, worker_pb2
from octavo_api.v1.speculation_pb2 import SpeculationInfo
from scheduler_service.model.tokenizer import Tokenizer


@dataclass(frozen=True)
class ServedModel:
    name: str
    served_names: tuple[str, ...]
    architecture: str
    digest: bytes
    dtype: str
    vocab_size: int
    end_token_ids: frozenset[int]
    tokenizer: Tokenizer | None
    config: executor_pb2.ModelConfig = field(default_factory=executor_pb2.ModelConfig)
    logits_processors: tuple[str, ...] = ()
    lora_modules: tuple[adapter_pb2.LoraModule, ...] = ()
    generation_config: str = ""

    @cached_property
    def encoder(self) -> executor_pb2.EncoderConfig | None:
        return self.config.encoder if self.config.HasField("encoder") else None

    @classmethod
    def of(
        cls,
        info: worker_pb2.GetInfoResponse,
        tokenizer: Tokenizer | None,
        served_names: tuple[str, ...],
    ) -> "ServedModel":
        vocab_size, end_ids = info.vocab_size, set(info.end_token_ids)
        if tokenizer:
            # Embeddings are often padded past the tokenizer, with rows that mean nothing.
            vocab_size = min(vocab_size, tokenizer.num_ids)
            if tokenizer.eos_token_id is not None:
                end_ids.add(tokenizer.eos_token_id)
        return cls(
            info.model,
            served_names,
            info.architecture,
            info.model_digest,
            info.dtype,
            vocab_size,
            frozenset(i for i in end_ids if i < info.vocab_size),
            tokenizer,
            info.model_config,
            tuple(info.logits_processors),
            tuple(
                adapter_pb2.LoraModule(
                    name=m.name, num_inputs=m.num_inputs, num_outputs=m.num_outputs
                )
                for m in info.adapters.modules
                if not (m.is_embedding or m.is_head)
            ),
            info.generation_config,
        )


@dataclass(frozen=True)
class RequestLimits:
    """The limits that a request must meet for every live worker to be able to run it."""

    max_model_len: int
    max_prompt_tokens: int
    max_beam_width: int
    max_pin_seconds: float
    has_block_reuse: bool
    speculation: SpeculationInfo = field(default_factory=SpeculationInfo)
    max_encoder_tokens: int = 0
