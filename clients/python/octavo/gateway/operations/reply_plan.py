"""Connects a chat protocol to the model's own format of tool calls and reasoning."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from octavo.gateway.backend.exchange import ChoiceDelta, Prompt
from octavo.gateway.backend.scheduler_client import SchedulerClient
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.parsers.events import (
    Event,
    OutputParser,
    Text,
    ToolCallArguments,
    ToolCallStart,
)
from octavo.gateway.parsers.reply_format import NewParser, ReplyFormat, parser_factory
from octavo.gateway.parsers.value_types import parameter_types
from octavo_api.errors import OctavoError
from octavo_api.reply_formats import LLAMA, PLACEHOLDERS, Arguments, CallFormat, ReasoningFormat
from octavo_api.v1 import request_pb2 as pb

_MAX_BUDGET = (1 << 31) - 1


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model is told of. A `strict` one's calls are held to its schema."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    # A deferred tool can be called, but the prompt's list of tools leaves it out.
    is_deferred: bool = False

    def describe(self) -> dict[str, Any]:
        """Returns the tool in the form that chat templates read."""
        names = ("name", "description", "parameters", "strict")
        function = {name: value for name in names if (value := getattr(self, name)) is not None}
        return {"type": "function", "function": function}


class ReplyPlan:
    """Says what the reply to one chat may hold, and reads the reply as neutral events.

    It can be pickled until `prepare` is called.
    """

    _new_parser: NewParser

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
        allowed = names if callable_names is None else set(callable_names)
        if not allowed <= names or (requires_call and not allowed):
            raise ApiError.invalid("tool_choice", "it names a function that is not among the tools")
        callable_tools = [tool for tool in tools if tool.name in allowed]
        # Unless a grammar holds the model to the callable tools, it must not be told of any others.
        listed = tools if requires_call else callable_tools
        request.prompt.chat.tools.extend(
            json.dumps(tool.describe()) for tool in listed if not tool.is_deferred
        )
        if requires_call:
            request.ClearField("guide")
        elif callable_tools and request.guide.HasField("structural_tag"):
            raise ApiError.invalid("tools", "cannot join a structural tag")
        self._allows_text = not (requires_call or request.HasField("guide"))
        holds_all = not self._allows_text
        if callable_tools and (holds_all or any(tool.strict for tool in callable_tools)):
            calls = request.guide.tool_calls
            calls.is_required, calls.is_parallel = requires_call, is_parallel
            for tool in callable_tools:
                schema = _schema_of(tool) if holds_all or tool.strict else ""
                calls.tools.add(name=tool.name, parameters=schema)
        self._types = {tool.name: parameter_types(tool.parameters or {}) for tool in callable_tools}
        self._requires_call, self._is_parallel = requires_call, is_parallel
        self._budget = reasoning_budget
        self._num_always_shown = len(request.output.shown_token_ids)
        self._parsers: dict[int, OutputParser] = {}
        self._prompt: Prompt | None = None

    @property
    def num_reasoning_tokens(self) -> int:
        """This is the sum over all choices, once the request has ended."""
        return self._prompt.num_reasoning_tokens if self._prompt else 0

    async def prepare(
        self,
        request: pb.GenerateRequest,
        model: ServedModel,
        scheduler: SchedulerClient,
        tenant: str,
    ) -> None:
        """Gives the request the grammar and options that its chat template's format needs."""
        adapter, request.tenant = request.lora.name, tenant
        if not adapter:
            reply_format = model.reply_format
        elif (tenant, adapter) in model.adapter_formats:
            # Asking for the template before every chat would nearly double the scheduler's work.
            reply_format = model.adapter_formats[tenant, adapter]
            request.prompt.chat.template_sha256 = reply_format.template_sha256
        else:
            # The adapter's versions may have different templates, so the request keeps this one.
            request.lora.digest = await scheduler.adapter_version(request)
            info = await scheduler.adapter_info(adapter, request.lora.digest, tenant)
            reply_format = model.learn_adapter_format(tenant, adapter, info)
            model = model.with_added_tokens(info)
        try:
            calls = self._choose_calls(request, reply_format)
        except ApiError:
            if not request.prompt.chat.template_sha256:
                raise
            # The remembered format may be out of date.
            self._forget_format(request, model)
            return await self.prepare(request, model, scheduler, tenant)
        if calls and request.HasField("guide"):
            needs_frame = calls.text_opening and not request.prompt.chat.continue_last_message
            if request.guide.tool_calls.tools or needs_frame:
                request.guide.tool_calls.format = calls.name
        if reasoning := reply_format.reasoning:
            self._configure_reasoning(request.reasoning, reasoning, calls)
        self._new_parser, shown = parser_factory(
            calls or reply_format.declared, reasoning, bool(self._types), model.special_tokens
        )
        request.output.shown_token_ids.extend(model.special_ids(shown))

    def recover_from(
        self, error: OctavoError, request: pb.GenerateRequest, model: ServedModel
    ) -> bool:
        """Returns whether the adapter's template has changed, so that `prepare` must run again."""
        if error.field != "prompt.chat.template_sha256":
            return False
        self._forget_format(request, model)
        request.ClearField("reasoning")
        del request.output.shown_token_ids[self._num_always_shown :]
        if request.HasField("guide") and not request.guide.tool_calls.tools:
            request.guide.ClearField("tool_calls")
        return True

    def read(self, delta: ChoiceDelta) -> list[Event]:
        """Returns the events of a choice's new output. They end with Finish if the choice has."""
        if not (parser := self._parsers.get(delta.index)):
            self._prompt = delta.prompt
            parser = self._new_parser(self._types, delta.prompt.reasoning_state)
            self._parsers[delta.index] = parser
        events = parser.feed(delta.text, delta.finish_reason)
        if self._requires_call or not self._is_parallel:
            return list(filter(self._is_wanted, events))
        return events

    def _forget_format(self, request: pb.GenerateRequest, model: ServedModel) -> None:
        model.adapter_formats.pop((request.tenant, request.lora.name), None)
        request.prompt.chat.ClearField("template_sha256")

    def _is_wanted(self, event: Event) -> bool:
        if isinstance(event, ToolCallStart | ToolCallArguments):
            return self._is_parallel or not event.index
        # When a call is required, any text is the start of a call that was cut short.
        return not (self._requires_call and isinstance(event, Text))

    def _choose_calls(self, request: pb.GenerateRequest, known: ReplyFormat) -> CallFormat | None:
        """Returns the format of calls, or raises if they could reach the client unparsed."""
        if calls := known.calls:
            if calls.arguments is not Arguments.NAMED_JSON:
                for name in self._types:
                    if not re.fullmatch(PLACEHOLDERS["{name}"], name):
                        raise ApiError.invalid(
                            "tools", f"this model cannot call one named {name!r}"
                        )
            return calls
        if not self._allows_text:
            return LLAMA  # A grammar covers the whole reply, so bare JSON serves any model.
        if self._types and (not known.declared or request.HasField("guide")):
            advice = "leave out strict" if known.declared else "start with --tool-call-format"
            problem = "the chat template's format of tool calls is unknown"
            raise ApiError.invalid("tools", f"{problem}; require a call, or {advice}")
        return None

    def _configure_reasoning(
        self, config: pb.ReasoningConfig, reasoning: ReasoningFormat, calls: CallFormat | None
    ) -> None:
        config.opening, config.closing = reasoning.opening, reasoning.closing
        if self._budget is not None:
            config.max_tokens = max(min(self._budget, _MAX_BUDGET), -1)
        if calls and calls.framing:
            config.may_reopen = True
            config.forced_start = calls.turn_opening + ("" if self._types else calls.text_opening)


def _schema_of(tool: Tool) -> str:
    """Returns the schema of a tool's arguments: an object, empty if it has no parameters."""
    return json.dumps({"type": "object", **(tool.parameters or {"additionalProperties": False})})
