"""Serves /v1/embeddings."""

import base64
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from octavo.client.embedding import UNFINISHED
from octavo.client.model_kind import ModelKind
from octavo.client.request import Options, build_request
from octavo.gateway.backend.exchange import ChoiceDelta, Exchange, Prompt
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.operation import Operation, encode_with_list
from octavo.gateway.operations.schemas import Body, Int32
from octavo.gateway.operations.text import priority_of
from octavo.gateway.protocols.completions import batch_bytes, read_prompts
from octavo_api.v1 import request_pb2 as pb
from octavo_api.wire.prompt_batches import batch_requests, num_prompts

# Names are kept short, because each request of a batch has a copy.
_Name = Annotated[str, Field(max_length=256)]


class EmbeddingsBody(Body):
    kind = "embedding"

    model: _Name = ""
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    truncate: bool = False
    truncate_prompt_tokens: int | None = None
    language_adapter: _Name | None = None
    priority: Int32 = 0


class Embeddings(Operation):
    schema = EmbeddingsBody
    model_kind, id_prefix, batch_param = ModelKind.EMBEDDINGS, "embd-", "input"

    def __init__(self, body: EmbeddingsBody, model: ServedModel) -> None:
        config = model.info.model_config.encoder
        super().__init__(body, model)
        self.params["prompt"] = "input"
        if body.dimensions is not None and not 0 < body.dimensions <= config.embedding_size:
            raise ApiError.invalid("dimensions", f"must be from 1 to {config.embedding_size}")
        if body.truncate_prompt_tokens is not None:
            self.params["encoder.truncate"] = "truncate_prompt_tokens"
            if body.truncate_prompt_tokens not in (-1, config.max_tokens):
                problem = f"must be -1 or {config.max_tokens}: a text is cut only to fit the model"
                raise ApiError.invalid("truncate_prompt_tokens", problem)
        self._prompts = read_prompts(body.input, "input", model)
        for index, prompt in enumerate(self._prompts):
            if not (prompt.text or prompt.token_ids.ids):
                param = f"input[{index}]" if len(self._prompts) > 1 else "input"
                raise ApiError.invalid(param, "must not be empty")
        self.num_made_bytes = batch_bytes(self._prompts, num_option_bytes=0)
        self._size, self._is_base64 = body.dimensions, body.encoding_format == "base64"
        options = Options(
            embedding=True,
            truncate=body.truncate or body.truncate_prompt_tokens is not None,
            language_adapter=body.language_adapter,
            priority=priority_of(body.priority),
            adapter=model.adapter(body.model),
        )
        self._base = build_request(None, options, "")

    async def prepare(self) -> list[pb.GenerateRequest]:
        prompts, self._prompts = self._prompts, []
        return batch_requests(prompts, self._base)

    def blame(self, index: int) -> None:
        self.params["prompt"] = f"input[{index}]"

    def whole(self, deltas: list[ChoiceDelta], exchange: Exchange) -> bytes:
        data = (
            {"object": "embedding", "index": index, "embedding": self._encode(vector)}
            for index, vector in enumerate(chain.from_iterable(map(_vectors, exchange.prompts)))
        )
        count = sum(prompt.usage[0] for prompt in exchange.prompts if prompt.usage)
        usage = {"prompt_tokens": count, "total_tokens": count}
        answer = {"id": self.id, "object": "list", "model": self.model_name}
        return encode_with_list(answer | {"usage": usage}, "data", data)

    def _encode(self, vector: NDArray[np.float32]) -> Any:
        if self._size and self._size < len(vector):
            vector = vector[: self._size]
            vector = (vector / (np.linalg.norm(vector) or 1)).astype("<f4")
        return base64.b64encode(vector.tobytes()).decode() if self._is_base64 else vector.tolist()


def _vectors(prompt: Prompt) -> NDArray[np.float32]:
    if not prompt.embedding:
        raise ApiError(500, UNFINISHED)
    return np.frombuffer(prompt.embedding, "<f4").reshape(num_prompts(prompt.request), -1)
