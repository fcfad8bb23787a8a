"""What the routes for embeddings and scores share: their options, batches and usage."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field

from octavo.client.request import Options, build_request
from octavo.gateway.backend.exchange import Exchange
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.operation import Operation
from octavo.gateway.operations.schemas import Body, Int32, Json
from octavo.gateway.operations.text import priority_of
from octavo_api.v1 import request_pb2 as pb
from octavo_api.wire.prompt_batches import batch_requests
from octavo_api.wire.scoring import Scores, join_scores

# Names are kept short, because each request of a batch has a copy.
Name = Annotated[str, Field(max_length=256)]


class PoolingBody(Body):
    model: Name = ""
    prompt_name: Name | None = None
    instruction: Annotated[str, Field(max_length=1 << 14)] | None = None
    truncate: bool | None = None
    truncate_prompt_tokens: int | None = None
    language_adapter: Name | None = None
    cache_salt: Name = ""
    priority: Int32 = 0


class PoolingOperation(Operation):
    """A subclass gives its inputs by `prompts`, which is called once."""

    def __init__(self, body: PoolingBody, model: ServedModel, wanted: Options) -> None:
        super().__init__(body, model)
        self.params["prompt"] = self.batch_param
        truncates = body.truncate
        if body.truncate_prompt_tokens is not None:
            truncates, self.params["encoder.truncate"] = True, "truncate_prompt_tokens"
            if body.truncate_prompt_tokens not in (-1, limit := model.info.max_pooled_tokens):
                problem = f"must be -1 or {limit}: a text is cut only to fit the model"
                raise ApiError.invalid("truncate_prompt_tokens", problem)
        if body.prompt_name and body.instruction is not None:
            raise ApiError.invalid("instruction", "cannot be used with prompt_name")
        options = Options(
            truncate=truncates,
            prompt_name=body.prompt_name or None,
            instruction=body.instruction,
            language_adapter=body.language_adapter,
            cache_salt=body.cache_salt,
            priority=priority_of(body.priority),
            adapter=model.adapter(body.model),
        )
        self.base = build_request(None, options | wanted, "")
        self.num_inputs = 0

    def prompts(self) -> Iterable[pb.Prompt]:
        raise NotImplementedError

    async def prepare(self) -> list[pb.GenerateRequest]:
        return list(batch_requests(self.prompts(), self.base))

    def blame(self, index: int) -> None:
        self.params["prompt"] = f"{self.params['prompt']}[{index}]"

    def check_inputs(self, prompts: list[pb.Prompt]) -> None:
        """Refuses empty inputs, and token ids that another tokenizer seems to have made."""
        info = self.model.info
        opening, closing = info.opening_token_ids[:], info.closing_token_ids[:]
        for index, prompt in enumerate(prompts):
            param, ids = f"input[{index}]" if len(prompts) > 1 else "input", prompt.token_ids.ids
            if not (prompt.text or ids):
                raise ApiError.invalid(param, "must not be empty")
            if ids and (
                ids[: len(opening)] != opening or ids[len(ids) - len(closing) :] != closing
            ):
                raise ApiError.invalid(param, _foreign_ids(opening, closing))

    def values(self, exchange: Exchange) -> Scores:
        """Returns a row for each input."""
        return join_scores((prompt.pooled for prompt in exchange.prompts), self.num_inputs)

    def usage(self, exchange: Exchange) -> dict[str, Any]:
        counts = [prompt.usage for prompt in exchange.prompts if prompt.usage]
        count, num_cached = map(sum, zip(*counts, strict=True))
        usage: Json = {"prompt_tokens": count, "total_tokens": count}
        return (
            usage | {"prompt_tokens_details": {"cached_tokens": num_cached}}
            if num_cached
            else usage
        )


def _foreign_ids(opening: list[int], closing: list[int]) -> str:
    ends = {"start": opening, "end": closing}
    form = " and ".join(f"{side} with {ids}" for side, ids in ends.items() if ids)
    return (
        f"this model's token ids {form}, and these do not, so they seem to come from another "
        "tokenizer. Send the text instead. In LangChain's OpenAIEmbeddings, set "
        "check_embedding_ctx_length=False"
    )
