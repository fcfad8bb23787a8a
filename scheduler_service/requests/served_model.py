"""The model, as requests are checked against it."""

from dataclasses import dataclass

from octavo_api.v1 import worker_pb2
from scheduler_service.requests.tokenizer import Tokenizer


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
            frozenset(end_ids),
            tokenizer,
        )
