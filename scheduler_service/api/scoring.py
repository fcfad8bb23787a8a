"""Answers Classify, Score and Rerank, each of which runs as batches of ordinary requests."""

import asyncio
import secrets
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from octavo_api.errors import OctavoError
from octavo_api.v1 import pooling_pb2 as pb
from octavo_api.v1.request_pb2 import GenerateRequest, Prompt
from octavo_api.v1.response_pb2 import GenerateResponse
from octavo_api.wire.conversation import conversation_key
from octavo_api.wire.prompt_batches import batch_requests, num_prompts
from octavo_api.wire.scoring import (
    MAX_SCORED_INPUTS,
    Scores,
    copies_problem,
    join_scores,
    ranking,
    rerank_prompts,
    scoring_request,
)
from scheduler_service.admission.input_processor import InputProcessor

# So many batches keep a worker busy. The others are not built until their turn comes.
_MAX_OPEN_BATCHES = 8
# An answer with this many scores still fits in a message.
_MAX_SCORES = 1 << 22


class _Outcome(NamedTuple):
    scores: Scores
    labels: list[str]
    usage: pb.ScoringUsage


class Scorer:
    def __init__(
        self, inputs: InputProcessor, run: Callable[[GenerateRequest], Awaitable[GenerateResponse]]
    ) -> None:
        """`run` answers one request, or raises OctavoError."""
        self._inputs = inputs
        self._run = run

    async def classify(self, request: pb.ClassifyRequest) -> pb.ClassifyResponse:
        base, inputs = scoring_request(request.options, request.tenant), request.inputs
        scores, labels, usage = await self._score_all(base, inputs, len(inputs), "inputs")
        results = [pb.Classification(scores=row) for row in scores.tolist()]
        return pb.ClassifyResponse(labels=labels, results=results, usage=usage)

    async def score(self, request: pb.ScoreRequest) -> pb.ScoreResponse:
        base = scoring_request(request.options, request.tenant)
        base.pooling.needs_one_label = True
        prompts = (Prompt(pair=pair) for pair in request.pairs)
        scores, _, usage = await self._score_all(base, prompts, len(request.pairs), "pairs")
        return pb.ScoreResponse(scores=scores[:, 0].tolist(), usage=usage)

    async def rerank(self, request: pb.RerankRequest) -> pb.RerankResponse:
        base, documents = scoring_request(request.options, request.tenant), request.documents
        base.pooling.needs_one_label = True
        limit = self._inputs.settings.max_open_bytes
        if problem := copies_problem(request.query, len(documents), limit):
            raise OctavoError.invalid("query", problem)
        prompts = rerank_prompts(request.query, documents, request.max_tokens_per_document)
        scores, _, usage = await self._score_all(base, prompts, len(documents), "documents")
        best = ranking(scores, request.top_n)
        results = [pb.RerankResult(index=index, score=score) for index, score in best]
        return pb.RerankResponse(results=results, usage=usage)

    async def _score_all(
        self, base: GenerateRequest, prompts: Iterable[Prompt], count: int, field: str
    ) -> _Outcome:
        """The first failure cancels the other batches, and names its input as `field[index]`."""
        if not 0 < count <= MAX_SCORED_INPUTS:
            raise OctavoError.invalid(field, f"must have 1 to {MAX_SCORED_INPUTS} entries")
        # The whole call is one request to the rate limits, as an HTTP request is.
        base.batch_id = secrets.token_hex(16)
        responses: list[GenerateResponse] = []
        running: deque[tuple[int, asyncio.Future[GenerateResponse]]] = deque()
        num_started, digest = 0, ""
        max_open = min(_MAX_OPEN_BATCHES, self._inputs.max_open_requests(base.tenant))

        async def finish_oldest() -> None:
            start, call = running.popleft()
            try:
                responses.append(response := await call)
            except OctavoError as error:
                raise _blaming(error, field, start) from None
            if count * len(response.labels) > _MAX_SCORES:
                raise OctavoError.invalid(field, f"would have more than {_MAX_SCORES} scores")

        try:
            for request in batch_requests(prompts, base):
                if base.HasField("lora"):
                    request.lora.digest = digest = digest or await self._adapter_version(request)
                running.append((num_started, asyncio.ensure_future(self._run(request))))
                num_started += num_prompts(request)
                # This lets the batch be tokenised while the next one is built.
                await asyncio.sleep(0)
                if len(running) == max_open:
                    await finish_oldest()
            while running:
                await finish_oldest()
        finally:
            for _, call in running:
                call.cancel()
            await asyncio.gather(*(call for _, call in running), return_exceptions=True)
        usages = [response.usage for response in responses]
        usage = pb.ScoringUsage(
            num_prompt_tokens=sum(it.num_prompt_tokens + it.num_encoder_tokens for it in usages),
            num_cached_tokens=sum(it.num_cached_tokens for it in usages),
        )
        scores = join_scores((response.scores for response in responses), count)
        return _Outcome(scores, responses[0].labels[:], usage)

    async def _adapter_version(self, request: GenerateRequest) -> str:
        """Neither a split nor an upload may divide one call's inputs between versions."""
        async with self._inputs.holding_adapter(
            request.lora.name, request.tenant, lambda: conversation_key(request)
        ) as adapter:
            assert adapter
            return adapter.digest


def _blaming(error: OctavoError, field: str, first_index: int) -> OctavoError:
    """Makes an error about one of a batch's prompts name that input of the call."""
    if error.field.partition(".")[0] != "prompt":
        return error
    index = first_index + error.prompt_index
    own = f"{field}[{index}]"
    problem = error.message.removeprefix(f"{error.field}: ")
    blamed = OctavoError(error.code, f"{own}: {problem}", own, error.reason)
    blamed.prompt_index = index
    return blamed
