"""Builds the requests for the clients' `embed`, and gathers their vectors."""

from collections.abc import Iterable, Sequence
from typing import Any

import grpc
import numpy as np

from octavo.client.completion import Completion, Logits
from octavo.client.request import (
    Options,
    Prompt,
    build_prompt,
    build_request,
    build_requests,
    is_many,
)
from octavo_api.errors import OctavoError
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.wire.prompt_batches import batch_requests
from octavo_api.wire.scoring import UNFINISHED

Inputs = Prompt | Sequence[Prompt]


def embedding_requests(inputs: Inputs, options: Options, tenant: str) -> Iterable[GenerateRequest]:
    """Batches are built as they are taken, so that the server can start on the first."""
    prompts: Any = inputs if is_many(inputs) else [inputs]
    options = options | {"embedding": True}
    # With a request id, each prompt has a numbered one by which it can be cancelled.
    if options.get("request_id"):
        return build_requests(prompts, options, tenant)
    return batch_requests(map(build_prompt, prompts), build_request(None, options, tenant))


def embeddings_of(inputs: Inputs, results: Sequence[Completion]) -> Logits:
    vectors = [result.embedding for result in results if result.embedding is not None]
    if len(vectors) < len(results):
        raise OctavoError(grpc.StatusCode.ABORTED, UNFINISHED)
    return np.concatenate(vectors).reshape(len(inputs), -1) if is_many(inputs) else vectors[0]
