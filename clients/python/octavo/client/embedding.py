"""Builds the requests for the clients' `embed`, and gathers their vectors."""

from collections.abc import Sequence

import grpc
import numpy as np

from octavo.client.completion import Completion, Logits
from octavo.client.request import Options, Prompt, build_requests, is_many
from octavo_api.errors import OctavoError
from octavo_api.v1.request_pb2 import GenerateRequest

Inputs = Prompt | Sequence[Prompt]
UNFINISHED = "a request was cancelled, or ran out of time, before its embedding was made"


def embedding_requests(inputs: Inputs, options: Options, tenant: str) -> list[GenerateRequest]:
    prompts = inputs if is_many(inputs) else [inputs]
    return build_requests(prompts, options | {"embedding": True}, tenant)


def embeddings_of(inputs: Inputs, results: Sequence[Completion]) -> Logits:
    vectors = [result.embedding for result in results if result.embedding is not None]
    if len(vectors) < len(results):
        raise OctavoError(grpc.StatusCode.ABORTED, UNFINISHED)
    return np.stack(vectors) if is_many(inputs) else vectors[0]
