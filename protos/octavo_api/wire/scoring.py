"""What the scheduler and the gateway share about requests for a classification head's scores."""

from collections.abc import Iterable, Iterator

import grpc
import numpy as np
from numpy.typing import NDArray

from octavo_api.errors import OctavoError
from octavo_api.v1 import pooling_pb2 as pb
from octavo_api.v1.request_pb2 import GenerateRequest, Prompt, TextPair

MAX_SCORED_INPUTS = 10_000
UNFINISHED = "a request was cancelled, or ran out of time, before its result was made"

Scores = NDArray[np.float32]


def is_pooled(request: GenerateRequest) -> bool:
    """Whether the request asks for an embedding or scores, and so generates nothing."""
    return request.output.embedding or request.output.scores


def numbered_labels(count: int) -> list[str]:
    """Returns the names that transformers gives to labels which have none."""
    return [f"LABEL_{index}" for index in range(count)]


def default_activation(num_labels: int) -> pb.ScoreActivation.ValueType:
    return pb.SCORE_ACTIVATION_SIGMOID if num_labels == 1 else pb.SCORE_ACTIVATION_SOFTMAX


def scoring_request(options: pb.ScoringOptions, tenant: str) -> GenerateRequest:
    """Returns a request for scores that lacks only its prompts."""
    request = GenerateRequest(
        model=options.model, tenant=tenant, traceparent=options.traceparent, pooling=options.pooling
    )
    request.output.scores = True
    if options.adapter:
        request.lora.name = options.adapter
    if options.cache_salt:
        request.kv_cache.cache_salt = options.cache_salt
    if options.HasField("truncate"):
        request.encoder.truncate = options.truncate
    if options.HasField("priority"):
        request.priority = options.priority
    return request


def copies_problem(query: str, count: int, max_open_bytes: int) -> str | None:
    """Each pair has a copy of a shared query, so a small call could ask for gigabytes."""
    if (num_bytes := len(query.encode()) * count) <= max_open_bytes:
        return None
    return f"{count} copies of it have {num_bytes} bytes, and max_open_bytes is {max_open_bytes}"


def rerank_prompts(query: str, documents: Iterable[str], max_tokens: int) -> Iterator[Prompt]:
    """Pairs the query with each document, which is cut to `max_tokens` unless that is 0."""
    for document in documents:
        yield Prompt(pair=TextPair(first=query, second=document, max_second_tokens=max_tokens))


def join_scores(parts: Iterable[bytes], num_inputs: int) -> Scores:
    """Returns a matrix of [inputs, labels] from the packed scores of each batch."""
    parts = list(parts)
    if not all(parts):
        raise OctavoError(grpc.StatusCode.ABORTED, UNFINISHED)
    return np.frombuffer(b"".join(parts), "<f4").reshape(num_inputs, -1)


def ranking(scores: Scores, top_n: int) -> list[tuple[int, float]]:
    """Returns the index and the score of the best `top_n` inputs, or of all if that is 0."""
    order = np.argsort(-scores[:, 0], kind="stable")[: top_n or None]
    return list(zip(order.tolist(), scores[order, 0].tolist(), strict=True))
