"""Serves /v1/rerank in Cohere's and Jina's shape, and /v1/score and /classify in vLLM's."""

import time
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from octavo.gateway.backend.exchange import ChoiceDelta, Exchange
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.operation import encode_with_list
from octavo.gateway.operations.pooling import Name, PoolingBody, PoolingOperation
from octavo.gateway.operations.schemas import Body, Items, Json
from octavo.gateway.protocols.chat import Message, read_message
from octavo.gateway.protocols.completions import batch_bytes, read_prompts
from octavo_api.v1 import request_pb2 as pb
from octavo_api.wire.scoring import MAX_SCORED_INPUTS, copies_problem, ranking, rerank_prompts

_MANY = Field(min_length=1, max_length=MAX_SCORED_INPUTS, fail_fast=True)
_Count = Annotated[int, Field(ge=1, lt=1 << 31)]
# One string stands for a list of one.
_Texts = Annotated[list[str], _MANY, BeforeValidator(lambda it: [it] if type(it) is str else it)]
# Each input costs about this much besides its text, as a part of a gRPC request.
_INPUT_OVERHEAD_BYTES = 128


class _ScoringBody(PoolingBody):
    kind = "scoring"

    use_activation: bool = True


class _Scoring(PoolingOperation):
    def __init__(self, body: _ScoringBody, model: ServedModel) -> None:
        super().__init__(body, model, {"scores": True, "raw_scores": not body.use_activation})

    def answer(self, exchange: Exchange, data: Iterable[Json]) -> bytes:
        fields = {"id": self.id, "object": "list", "created": int(time.time())}
        fields |= {"model": self.model_name, "usage": self.usage(exchange)}
        return encode_with_list(fields, "data", data)

    def expect_pairs(self, count: int, shared: str, param: str) -> None:
        """Counts the copies of a text that every pair has, before any is made."""
        self.base.pooling.needs_one_label, self.num_inputs = True, count
        self.num_made_bytes = count * (len(shared.encode()) + _INPUT_OVERHEAD_BYTES)
        if problem := copies_problem(shared, count, self.model.info.max_open_bytes):
            raise ApiError.invalid(param, problem)


class RerankBody(_ScoringBody):
    query: str
    # Each is a text, or an object that has its text under `rank_fields`.
    documents: Annotated[list[Any], _MANY]
    rank_fields: Annotated[Items[Name], Field(min_length=1)] = ["text"]
    top_n: Annotated[int, Field(ge=0, lt=1 << 31)] = 0
    max_tokens_per_doc: _Count | None = None
    return_documents: bool | None = None
    truncation: bool | None = None


class Rerank(_Scoring):
    schema, id_prefix, batch_param = RerankBody, "rerank-", "documents"
    api_version: ClassVar[str] = "1"

    def __init__(self, body: RerankBody, model: ServedModel) -> None:
        if body.truncate is None:
            body.truncate = body.truncation
        super().__init__(body, model)
        if not body.query:
            raise ApiError.invalid("query", "must not be empty")
        fields = [*dict.fromkeys(body.rank_fields)]
        self._texts = [_text_of(it, fields, index) for index, it in enumerate(body.documents)]
        self._query, self._top_n = body.query, body.top_n
        self._max_tokens = body.max_tokens_per_doc or 0
        # Jina returns the documents unless it is told not to, and Cohere's second version never.
        is_returned = (
            self.api_version == "1" if body.return_documents is None else body.return_documents
        )
        self._documents = body.documents if is_returned else []
        self.expect_pairs(len(self._texts), body.query, "query")

    def prompts(self) -> Iterator[pb.Prompt]:
        return rerank_prompts(self._query, self._texts, self._max_tokens)

    def whole(self, deltas: list[ChoiceDelta], exchange: Exchange) -> bytes:
        usage = self.usage(exchange)
        meta = {
            "api_version": {"version": self.api_version},
            "tokens": {"input_tokens": usage["total_tokens"]},
        }
        answer = {"id": self.id, "object": "list", "model": self.model_name}
        results = (self._result(*it) for it in ranking(self.values(exchange), self._top_n))
        return encode_with_list(answer | {"usage": usage, "meta": meta}, "results", results)

    def _result(self, index: int, score: float) -> Json:
        result: Json = {"index": index, "relevance_score": score}
        if self._documents:
            given = self._documents[index]
            result["document"] = {"text": self._texts[index]} | (
                {} if type(given) is str else given
            )
        return result


class RerankV2(Rerank):
    api_version = "2"


def _text_of(document: Any, fields: list[str], index: int) -> str:
    """Several fields of an object become a line each, with its name."""
    if isinstance(document, str):
        return document
    texts = [document.get(name) for name in fields] if isinstance(document, dict) else [None]
    if not all(isinstance(text, str) for text in texts):
        problem = f"must be a string, or an object with a string under {' and '.join(fields)[:200]}"
        raise ApiError.invalid(f"documents[{index}]", problem)
    if len(fields) == 1:
        return str(texts[0])
    return "\n".join(f"{name}: {text}" for name, text in zip(fields, texts, strict=True))


class ScoreBody(_ScoringBody):
    # vLLM has had both pairs of names.
    text_1: _Texts | None = None
    text_2: _Texts | None = None
    queries: _Texts | None = None
    documents: _Texts | None = None


class Score(_Scoring):
    schema, id_prefix, batch_param = ScoreBody, "score-", "text_2"

    def __init__(self, body: ScoreBody, model: ServedModel) -> None:
        super().__init__(body, model)
        names = ("queries", "documents") if body.queries or body.documents else ("text_1", "text_2")
        for name in ("text_1", "text_2", "queries", "documents"):
            if (name in names) != bool(getattr(body, name)):
                raise ApiError.invalid(name, "give text_1 and text_2, or queries and documents")
        self.params["prompt"] = names[1]
        self._firsts, self._seconds = (getattr(body, name) for name in names)
        if len(self._firsts) not in (1, len(self._seconds)):
            raise ApiError.invalid(names[0], f"must have one text, or as many as {names[1]}")
        shared = self._firsts[0] if len(self._firsts) == 1 else ""
        self.expect_pairs(len(self._seconds), shared, names[0])

    def prompts(self) -> Iterator[pb.Prompt]:
        firsts = repeat(self._firsts[0]) if len(self._firsts) == 1 else self._firsts
        for first, second in zip(firsts, self._seconds, strict=False):
            yield pb.Prompt(pair=pb.TextPair(first=first, second=second))

    def whole(self, deltas: list[ChoiceDelta], exchange: Exchange) -> bytes:
        scores = enumerate(self.values(exchange)[:, 0].tolist())
        data = ({"index": index, "object": "score", "score": score} for index, score in scores)
        return self.answer(exchange, data)


class ClassifyBody(_ScoringBody):
    input: Any = None
    messages: Items[Message] = []
    add_generation_prompt: bool = False


class Classify(_Scoring):
    schema: ClassVar[type[Body]] = ClassifyBody
    id_prefix, batch_param = "classify-", "input"

    def __init__(self, body: ClassifyBody, model: ServedModel) -> None:
        super().__init__(body, model)
        if (body.input is None) != bool(body.messages):
            raise ApiError.invalid("input", "give either an input or messages")
        if body.messages:
            self.params["prompt"] = "messages"
            chat = pb.Chat(omit_generation_prompt=not body.add_generation_prompt)
            chat.messages.extend(read_message(it, index) for index, it in enumerate(body.messages))
            self._prompts = [pb.Prompt(chat=chat)]
        else:
            self._prompts = read_prompts(body.input, "input", model)
            self.check_inputs(self._prompts)
        self.num_inputs = len(self._prompts)
        self.num_made_bytes = batch_bytes(self._prompts, num_option_bytes=0)

    def prompts(self) -> list[pb.Prompt]:
        prompts, self._prompts = self._prompts, []
        return prompts

    def whole(self, deltas: list[ChoiceDelta], exchange: Exchange) -> bytes:
        labels = exchange.prompts[0].labels
        data = (
            {
                "index": index,
                "label": labels[scores.argmax()],
                "probs": scores.tolist(),
                "num_classes": len(labels),
            }
            for index, scores in enumerate(self.values(exchange))
        )
        return self.answer(exchange, data)
