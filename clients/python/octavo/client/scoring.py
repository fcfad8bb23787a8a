"""Builds the calls for the clients' `classify`, `score` and `rerank`, and reads their answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np

from octavo.client.completion import Logits
from octavo.client.request import Prompt, build_prompt, invalid_as, is_many
from octavo_api.v1 import pooling_pb2 as pb
from octavo_api.v1 import request_pb2

# An input to classify is a prompt, or a tuple of two texts that the model reads together.
Input = Prompt | tuple[str, str]


class ScoringOptions(TypedDict, total=False):
    """The options of `classify`, `score` and `rerank`. docs/pooling.md explains them."""

    adapter: str | int | None
    truncate: bool | None
    prompt_name: str | None
    instruction: str | None
    raw_scores: bool
    priority: float | None
    cache_salt: str
    tenant: str
    model: str


@dataclass(frozen=True)
class Classification:
    """One input's score for each label."""

    labels: Sequence[str]
    scores: Logits = field(compare=False)

    @property
    def label(self) -> str:
        """The label with the highest score."""
        return self.labels[int(self.scores.argmax())]


@dataclass(frozen=True)
class RankedDocument:
    index: int  # in the list of documents
    score: float


def has_many_inputs(inputs: Any) -> bool:
    return is_many(inputs) and not _is_pair(inputs)


def classify_request(inputs: Any, options: ScoringOptions, tenant: str) -> pb.ClassifyRequest:
    prompts = [_build_input(it) for it in (inputs if has_many_inputs(inputs) else [inputs])]
    return pb.ClassifyRequest(inputs=prompts, **_shared_fields(options, tenant))


def classifications_of(
    inputs: Any, response: pb.ClassifyResponse
) -> Classification | list[Classification]:
    labels = tuple(response.labels)
    results = [
        Classification(labels, np.array(it.scores[:], np.float32)) for it in response.results
    ]
    return results if has_many_inputs(inputs) else results[0]


def score_request(
    pairs: Sequence[Sequence[str]], options: ScoringOptions, tenant: str
) -> pb.ScoreRequest:
    with invalid_as("pairs"):
        if any(isinstance(pair, str) for pair in pairs):
            raise TypeError("expected a list of pairs of texts")
        built = [request_pb2.TextPair(first=first, second=second) for first, second in pairs]
    return pb.ScoreRequest(pairs=built, **_shared_fields(options, tenant))


def rerank_request(
    query: str,
    documents: Sequence[str],
    top_n: int | None,
    max_tokens_per_document: int | None,
    options: ScoringOptions,
    tenant: str,
) -> pb.RerankRequest:
    request = pb.RerankRequest(**_shared_fields(options, tenant))
    with invalid_as("documents"):
        if isinstance(documents, str):
            raise TypeError("expected a list of texts")
        request.documents.extend(documents)
    own = {"query": query, "top_n": top_n, "max_tokens_per_document": max_tokens_per_document}
    for name, value in own.items():
        with invalid_as(name):
            if value == 0:
                raise ValueError("must be at least 1")
            request.MergeFrom(pb.RerankRequest(**{name: value}))  # type: ignore[arg-type]
    return request


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(type(it) is str for it in value)


def _build_input(value: Any) -> request_pb2.Prompt:
    if _is_pair(value):
        return request_pb2.Prompt(pair=request_pb2.TextPair(first=value[0], second=value[1]))
    prompt = build_prompt(value)
    if prompt.HasField("chat"):
        # A reward model judges the conversation as it stands.
        prompt.chat.omit_generation_prompt = True
    return prompt


def _shared_fields(options: ScoringOptions, tenant: str) -> dict[str, Any]:
    built = pb.ScoringOptions()
    for name, value in options.items():
        if name not in ScoringOptions.__annotations__:
            raise TypeError(f"unknown option {name!r}")
        if value is None or name == "tenant":
            continue
        holder: Any = built if name in built.DESCRIPTOR.fields_by_name else built.pooling
        with invalid_as(name):
            setattr(holder, name, str(value) if name == "adapter" else value)
    return {"options": built, "tenant": options.get("tenant", tenant)}
