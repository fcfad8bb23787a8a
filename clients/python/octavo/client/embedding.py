"""The requests behind `embed`, and its result."""

from collections.abc import Mapping, Sequence
from typing import Any

import grpc
import numpy as np

from octavo.client.completion import Completion, Logits
from octavo.client.request import Options, Prompt, build_request
from octavo_api.errors import OctavoError
from octavo_api.v1.request_pb2 import GenerateRequest

Inputs = Prompt | Sequence[Prompt]
UNFINISHED = "a request was cancelled, or ran out of time, before its embedding was made"


def embedding_requests(inputs: Inputs, options: Options, tenant: str) -> list[GenerateRequest]:
    prompts: Any = inputs if _is_many(inputs) else [inputs]
    requests = [build_request(it, options | {"embedding": True}, tenant) for it in prompts]
    if len(requests) > 1 and options.get("request_id"):
        for index, request in enumerate(requests):
            request.request_id += f"-{index}"
    return requests


def embeddings_of(inputs: Inputs, results: Sequence[Completion]) -> Logits:
    vectors = [result.embedding for result in results if result.embedding is not None]
    if len(vectors) < len(results):
        raise OctavoError(grpc.StatusCode.ABORTED, UNFINISHED)
    return np.stack(vectors) if _is_many(inputs) else vectors[0]


def _is_many(inputs: Any) -> bool:
    """An empty list is taken for one prompt, which the server refuses."""
    if isinstance(inputs, str | bytes | Mapping) or not len(inputs):
        return False
    return isinstance(inputs[0], str | Sequence | np.ndarray)
