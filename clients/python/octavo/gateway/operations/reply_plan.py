"""Connects a chat protocol to the model's own format of tool calls and reasoning."""

import json
import secrets
import string
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from octavo.gateway.backend.exchange import ChoiceDelta
from octavo.gateway.backend.scheduler_client import SchedulerClient
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.guides import calls_guide
from octavo.gateway.parsers import events, reasoning, tool_calls
from octavo.gateway.parsers.reasoning import ReasoningSplitter, ReasoningState
from octavo.gateway.parsers.tool_calls import CallFinder
from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model is told of. A `strict` one's calls are held to its schema."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ReplyPlan:
    """Says what the reply to one chat may hold, and reads the reply as neutral events.

    It can be pickled until `prepare` is called.
    """

    def __init__(
        self,
        request: pb.GenerateRequest,
        tools: Sequence[Tool] = (),
        *,
        callable_names: Collection[str] | None = None,
        requires_call: bool = False,
        is_parallel: bool = True,
        reasoning_budget: int | None = None,
    ) -> None:
        """Adds the tools to the request's chat. Its guide, if any, is the format of the answer.

        Only `callable_names` may be called, or every tool if that is None.
        """
        names = {tool.name for tool in tools}
        if len(names) < len(tools):
            raise ApiError.invalid("tools", "two have the same name")
        self._names = names if callable_names is None else set(callable_names)
        if not self._names <= names or (requires_call and not self._names):
            raise ApiError.invalid("tool_choice", "it names a function that is not among the tools")
        self._requires_call, self._is_parallel = requires_call, is_parallel
        self._readers: dict[int, tuple[ReasoningSplitter, CallFinder | None]] = {}
        self._tags_calls, self._state = True, ReasoningState.ANSWER
        # This is the sum over all choices, of the output that has been read.
        self.num_reasoning_tokens = 0
        callable_tools = [tool for tool in tools if tool.name in self._names]
        for tool in tools if requires_call else callable_tools:
            function = {key: value for key, value in asdict(tool).items() if value is not None}
            request.prompt.chat.tools.append(json.dumps({"type": "function", "function": function}))
        if callable_tools and (requires_call or request.HasField("guide")):
            answer = None if requires_call else request.guide
            request.guide.CopyFrom(calls_guide(callable_tools, is_parallel, answer))
        self._num_always_shown = len(request.output.shown_token_ids)

    async def prepare(
        self,
        request: pb.GenerateRequest,
        model: ServedModel,
        scheduler: SchedulerClient,
        tenant: str,
    ) -> None:
        """Gives the request the grammar and options that its chat template's format needs."""
        adapter, chat = request.lora.name, request.prompt.chat
        if not adapter:
            reply_format = model.reply_format
        elif adapter in model.adapter_formats:
            reply_format = model.adapter_formats[adapter]
            chat.template_sha256 = reply_format.template_sha256
        else:
            template = await scheduler.chat_template(adapter, tenant)
            reply_format = model.learn_adapter_format(adapter, template)
        self._tags_calls = reply_format.tags_calls and not request.HasField("guide")
        markers = [tool_calls.OPENING, tool_calls.CLOSING] if self._names else []
        state = ReasoningState.ANSWER
        if reply_format.reasons:
            state = reasoning.state_after(
                await scheduler.end_of_chat(request.prompt, adapter, tenant)
            )
            if state is ReasoningState.BEFORE and chat.continue_last_message:
                state = ReasoningState.ANSWER
        self._state = state
        if state is not ReasoningState.ANSWER:
            markers += [reasoning.OPENING, reasoning.CLOSING]
            if request.HasField("guide"):
                preamble = request.guide.preamble
                preamble.closing = reasoning.CLOSING
                preamble.opening = reasoning.OPENING * (state is ReasoningState.BEFORE)
        request.output.shown_token_ids.extend(model.special_ids(markers))

    def recover_from(
        self, error: OctavoError, request: pb.GenerateRequest, model: ServedModel
    ) -> bool:
        """Returns whether the adapter's template has changed, so that `prepare` must run again."""
        if error.field != "prompt.chat.template_sha256":
            return False
        model.adapter_formats.pop(request.lora.name, None)
        request.prompt.chat.ClearField("template_sha256")
        del request.output.shown_token_ids[self._num_always_shown :]
        if request.HasField("guide"):
            request.guide.ClearField("preamble")
        return True

    def read(self, delta: ChoiceDelta) -> list[events.Event]:
        """Returns the events of a choice's new output. They end with Finish if the choice has."""
        if delta.index not in self._readers:
            finder = CallFinder(self._names, self._tags_calls) if self._names else None
            self._readers[delta.index] = ReasoningSplitter(self._state), finder
        (splitter, finder), reason = self._readers[delta.index], delta.finish_reason
        thought, text = splitter.feed(delta.text, bool(reason))
        found: list[events.Event] = [events.Reasoning(thought)] if thought else []
        text, calls = finder.feed(text, bool(reason)) if finder else (text, [])
        if text and not self._requires_call:
            found.append(events.Text(text))
        for call in calls:
            if self._is_parallel or not call.index:
                if call.name:
                    call_id = "".join(secrets.choice(string.ascii_letters) for _ in range(9))
                    found.append(events.ToolCallStart(call.index, call.name, call_id))
                found.append(events.ToolCallArguments(call.index, call.arguments))
        if finder and finder.num_calls and reason == "stop" and not finder.is_in_arguments:
            reason = "tool_calls"
        return [*found, events.Finish(reason)] if reason else found
