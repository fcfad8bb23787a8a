"""The neutral form of a chat, into which every chat protocol translates its requests."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from octavo.client.media import read_data_url
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.reply_plan import ReplyPlan, Tool
from octavo.gateway.operations.schemas import Json
from octavo.gateway.operations.text import GenerationBody, TextOperation
from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb


class ConversationBody(GenerationBody):
    """The fields that every chat protocol takes."""

    chat_template_kwargs: Json = {}


@dataclass(frozen=True)
class Conversation:
    """The messages so far, and what the assistant's next turn may do."""

    messages: Sequence[pb.ChatMessage]
    continues_last_message: bool = False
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
        chat.messages.extend(conversation.messages)
        chat.continue_last_message = conversation.continues_last_message
        if variables := _reasoning_variables(conversation) | body.chat_template_kwargs:
            chat.template_variables = json.dumps(variables)
        self.params.setdefault("prompt", "messages")
        self.params["prompt.chat.template_variables"] = "chat_template_kwargs"
        if conversation.requires_call or not request.HasField("guide"):
            self.params["guide"] = "tools"
        elif conversation.tools:
            self.params["guide"] = f"tools or {self.params['guide']}"
        self.plan = ReplyPlan(
            request,
            conversation.tools,
            callable_names=conversation.callable_names,
            requires_call=conversation.requires_call,
            is_parallel=conversation.allows_parallel_calls,
            reasoning_budget=conversation.reasoning_budget,
        )

    async def prepare(self) -> list[pb.GenerateRequest]:
        await self.plan.prepare(self.request, self.model, self.services.scheduler, self.tenant)
        return [self.request]

    def recover_from(self, error: OctavoError) -> bool:
        return self.plan.recover_from(error, self.request, self.model)


def read_image(url: str, param: str) -> bytes:
    """Returns the image that a URL holds. An error names `param`."""
    try:
        return read_data_url(url)
    except ValueError as error:
        raise ApiError.invalid(param, f"an image's url {error}") from None


def _reasoning_variables(conversation: Conversation) -> Json:
    effort, is_enabled = conversation.reasoning_effort, conversation.enables_reasoning
    variables = {"reasoning_effort": effort, "enable_thinking": effort != "none" and is_enabled}
    return {name: value for name, value in variables.items() if value is not None}
