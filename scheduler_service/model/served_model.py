"""The facts about the served model, and the limits, that requests are checked against."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from octavo_api.adapter_format import AddedToken
from octavo_api.errors import OctavoError
from octavo_api.sampling_defaults import read_sampling_defaults
from octavo_api.v1 import adapter_pb2, executor_pb2, worker_pb2
from octavo_api.v1.speculation_pb2 import SpeculationInfo
from scheduler_service.adapter import Adapter
from scheduler_service.model.tokenizer import Tokenizer
from scheduler_service.peft.formats.generation import BaseVocabulary

_MAX_ADAPTER_TOKENIZERS = 32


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
    num_rows: int = 0  # of the checkpoint's embedding, which may be padded past `vocab_size`

    @cached_property
    def encoder(self) -> executor_pb2.EncoderConfig | None:
        return self.config.encoder if self.config.HasField("encoder") else None

    @cached_property
    def with_every_id(self) -> "ServedModel":
        """The model with the largest vocabulary that an adapter could give it."""
        return replace(self, vocab_size=max(self.vocab_size, self.config.vocab_size_padded))

    @cached_property
    def vocabulary(self) -> BaseVocabulary:
        """What an adapter's tokenizer and generation config are compared with."""
        defaults, _ = read_sampling_defaults(json.loads(self.generation_config or "{}"))
        plain = BaseVocabulary(end_token_ids=self.end_token_ids, sampling_defaults=defaults)
        if not (own := self.tokenizer):
            return plain
        return replace(
            plain,
            num_ids=own.num_ids,
            added_tokens=own.added_tokens,
            id_of=own.id_of,
            extend=self._extend,
        )

    def for_adapter(self, adapter: Adapter | None) -> "ServedModel":
        """Returns the model with an adapter's vocabulary and end tokens.

        If the adapter has added tokens, this may take a second, so call it on a thread.
        """
        if not adapter:
            return self
        own, tokenizer = adapter.generation, self.tokenizer
        if not (own.added_tokens or own.end_token_ids or adapter.vocab_size):
            return self
        vocab_size = adapter.vocab_size or self.num_rows
        if tokenizer:
            try:
                tokenizer = self._extend(own.added_tokens) if own.added_tokens else tokenizer
            except ValueError as error:
                raise OctavoError.invalid("lora", f"its tokenizer does not fit: {error}") from None
            vocab_size = min(vocab_size, tokenizer.num_ids)
        end_ids = self.end_token_ids.union(i for i in own.end_token_ids if i < vocab_size)
        return replace(self, vocab_size=vocab_size, end_token_ids=end_ids, tokenizer=tokenizer)

    @cached_property
    def _extend(self) -> Callable[[tuple[AddedToken, ...]], Tokenizer]:
        """Adapters that add the same tokens share a tokenizer."""
        assert self.tokenizer
        return lru_cache(_MAX_ADAPTER_TOKENIZERS)(self.tokenizer.with_added_tokens)

    @classmethod
    def of(
        cls,
        info: worker_pb2.GetInfoResponse,
        tokenizer: Tokenizer | None,
        served_names: tuple[str, ...],
    ) -> "ServedModel":
        num_spare = max((module.num_spare_ids for module in info.adapters.modules), default=0)
        vocab_size, end_ids = info.vocab_size - num_spare, set(info.end_token_ids)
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
                if not (m.is_embedding or m.is_head or m.is_norm)
            ),
            info.generation_config,
            info.vocab_size - num_spare,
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
    max_batch_tokens: int = 0
    max_pooled_tokens: int = 0  # of an input to embed or score
    truncates_inputs: bool = False
