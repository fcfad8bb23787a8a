"""Serves /v1/embeddings."""

import base64
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from octavo.client.model_kind import ModelKind
from octavo.gateway.backend.exchange import ChoiceDelta, Exchange
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.operation import encode_with_list
from octavo.gateway.operations.pooling import PoolingBody, PoolingOperation
from octavo.gateway.protocols.completions import batch_bytes, read_prompts
from octavo_api.v1 import request_pb2 as pb


class EmbeddingsBody(PoolingBody):
    kind = "embedding"

    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class Embeddings(PoolingOperation):
    schema = EmbeddingsBody
    model_kind, id_prefix, batch_param = ModelKind.EMBEDDINGS, "embd-", "input"

    def __init__(self, body: EmbeddingsBody, model: ServedModel) -> None:
        super().__init__(body, model, {"embedding": True})
        size = model.info.model_config.pooling.embedding_size
        if body.dimensions is not None and not 0 < body.dimensions <= size:
            raise ApiError.invalid("dimensions", f"must be from 1 to {size}")
        self._prompts = read_prompts(body.input, "input", model)
        self.check_inputs(self._prompts)
        self.num_inputs = len(self._prompts)
        self.num_made_bytes = batch_bytes(self._prompts, num_option_bytes=0)
        self._size, self._is_base64 = body.dimensions, body.encoding_format == "base64"

    def prompts(self) -> list[pb.Prompt]:
        prompts, self._prompts = self._prompts, []
        return prompts

    def whole(self, deltas: list[ChoiceDelta], exchange: Exchange) -> bytes:
        data = (
            {"object": "embedding", "index": index, "embedding": self._encode(vector)}
            for index, vector in enumerate(self.values(exchange))
        )
        answer = {"id": self.id, "object": "list", "model": self.model_name}
        return encode_with_list(answer | {"usage": self.usage(exchange)}, "data", data)

    def _encode(self, vector: NDArray[np.float32]) -> Any:
        if self._size and self._size < len(vector):
            vector = vector[: self._size]
            vector = (vector / (np.linalg.norm(vector) or 1)).astype("<f4")
        return base64.b64encode(vector.tobytes()).decode() if self._is_base64 else vector.tolist()
