"""The neutral form of a chat, into which every chat protocol translates its requests."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Annotated

from pydantic import Field

from octavo.client.media import content_fields, read_data_url
from octavo.gateway.errors import ApiError
from octavo.gateway.http.images import ImageError, is_web_url
from octavo.gateway.operations.context import Call
from octavo.gateway.operations.reply_plan import ReplyPlan, Tool
from octavo.gateway.operations.runner import read_operation, recover_or_raise
from octavo.gateway.operations.schemas import Int32, Json
from octavo.gateway.operations.text import GenerationBody, TextOperation
from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from octavo_api.v1.executor_pb2 import TokenizeResponse

# Claude Code starts its system prompt with this line, which changes with every request and would
# make the whole prompt miss the prefix cache. It is meant for a server, and not for the model.
_BILLING_LINE = re.compile(r"\s*x-anthropic-billing-header:.*\n*")


class ConversationBody(GenerationBody):
    """The fields that every chat protocol takes."""

    chat_template_kwargs: Json = {}
    # As in vLLM, -1 means no limit.
    thinking_token_budget: Annotated[Int32, Field(ge=-1)] = -1


@dataclass(frozen=True)
class Conversation:
    """The messages so far, and what the assistant's next turn may do."""

    messages: Sequence[pb.ChatMessage]
    continues_last_message: bool = False
    adds_generation_prompt: bool = True
    tools: Sequence[Tool] = ()
    # With None, every tool may be called.
    callable_names: Collection[str] | None = None
    requires_call: bool = False
    allows_parallel_calls: bool = True
    # With None, the chat template decides.
    enables_reasoning: bool | None = None
    reasoning_effort: str | None = None
    # The model may reason for at most this many tokens.
    reasoning_budget: int | None = None


class ConversationOperation(TextOperation):
    """An operation that generates the assistant's next turn.

    A subclass's constructor sets `request.guide` if the answer has a format, and then calls
    `set_conversation`. It reads the output as neutral events, with `plan.read`.
    """

    plan: ReplyPlan

    def set_conversation(self, conversation: Conversation, body: ConversationBody) -> None:
        request, chat = self.request, self.request.prompt.chat
        self.add_messages(conversation.messages)
        chat.continue_last_message = conversation.continues_last_message
        chat.omit_generation_prompt = not conversation.adds_generation_prompt
        defaults = self.model.defaults.template_variables
        if variables := _template_variables(conversation, defaults) | body.chat_template_kwargs:
            chat.template_variables = json.dumps(variables)
        self.params.setdefault("prompt", "messages")
        self.params["prompt.chat.template_variables"] = "chat_template_kwargs"
        if conversation.requires_call or not request.HasField("guide"):
            self.params["guide"] = "tools"
        elif conversation.tools:
            self.params["guide"] = f"tools or {self.params['guide']}"
        budget = conversation.reasoning_budget
        if body.thinking_token_budget >= 0:
            budget = body.thinking_token_budget
        self.plan = ReplyPlan(
            request,
            conversation.tools,
            callable_names=conversation.callable_names,
            requires_call=conversation.requires_call,
            is_parallel=conversation.allows_parallel_calls,
            reasoning_budget=budget,
        )

    def add_messages(self, messages: Iterable[pb.ChatMessage]) -> None:
        own = self.request.prompt.chat.messages
        own.extend(messages)
        if own and own[0].role == "system" and (line := _BILLING_LINE.match(own[0].content)):
            own[0].content = own[0].content[line.end() :]
            if not own[0].content:
                del own[0]

    async def fetch_images(self, messages: Iterable[pb.ChatMessage]) -> None:
        """Replaces the URLs that `read_image` has left in the messages with their images."""

        def count(num_bytes: int) -> None:
            self.num_made_bytes += num_bytes
            self.hold_bytes(self.num_made_bytes)

        try:
            await self.services.images.fetch_all(messages, count)
        except ImageError as error:
            raise ApiError.invalid(self.params["prompt"], str(error)) from None

    async def prepare(self) -> list[pb.GenerateRequest]:
        await self.fetch_images(self.request.prompt.chat.messages)
        await self.plan.prepare(self.request, self.model, self.services.scheduler, self.tenant)
        return [self.request]

    def recover_from(self, error: OctavoError) -> bool:
        return self.plan.recover_from(error, self.request, self.model)


async def count_prompt_tokens(kind: type[ConversationOperation], call: Call) -> int:
    """Returns the length of the prompt that the call's body would get as a request of this kind."""
    return len((await tokenize_prompt(await read_operation(kind, call))).token_ids)


async def tokenize_prompt(
    operation: ConversationOperation, pieces: bool = False
) -> TokenizeResponse:
    scheduler = operation.services.scheduler
    while True:
        try:
            (request,) = await operation.prepare()
            return await scheduler.tokenize(
                request.prompt, operation.tenant, request.lora.name, pieces
            )
        except OctavoError as error:
            recover_or_raise(operation, error)


def join_assistant_turns(messages: Iterable[pb.ChatMessage]) -> list[pb.ChatMessage]:
    """Makes one message of each run of the assistant's reasoning, texts and calls."""
    joined: list[pb.ChatMessage] = []
    for is_assistant, group in groupby(messages, lambda message: message.role == "assistant"):
        run = list(group)
        if not is_assistant or len(run) == 1:
            joined += run
            continue
        parts = [it for m in run for it in (m.content, *(p.image or p.text for p in m.parts)) if it]
        turn = pb.ChatMessage(
            role="assistant",
            reasoning="\n".join(message.reasoning for message in run if message.reasoning),
            tool_calls=[call for message in run for call in message.tool_calls],
            is_untrusted=any(message.is_untrusted for message in run),
            **content_fields(parts),
        )
        joined.append(turn)
    return joined


def read_image(url: str, param: str) -> bytes:
    """Returns a data URL's image, or a web URL itself for `fetch_images`. Errors name `param`."""
    if is_web_url(url[:8].encode(errors="replace")):
        return url.encode(errors="replace")
    try:
        return read_data_url(url)
    except ValueError as error:
        raise ApiError.invalid(param, f"an image's url {error}") from None


def _template_variables(conversation: Conversation, defaults: Json) -> Json:
    effort, is_enabled = conversation.reasoning_effort, conversation.enables_reasoning
    is_enabled = effort != "none" and is_enabled
    # DeepSeek's and Kimi's templates read `thinking`, and most others `enable_thinking`.
    switches = ("enable_thinking", "thinking")
    variables = {"reasoning_effort": effort} | dict.fromkeys(switches, is_enabled)
    # A request that names an effort wants reasoning, even if the operator's default is none.
    wanted = {name: True for name in switches if effort and defaults.get(name) is False}
    return defaults | wanted | {name: it for name, it in variables.items() if it is not None}
