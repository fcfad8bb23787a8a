"""Serves /v1/chat/completions."""

import json
import secrets
import string

from octavo.client.media import content_fields, read_data_url
from octavo.gateway.backend.exchange import ChoiceDelta
from octavo.gateway.backend.scheduler_client import SchedulerClient
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.parsers import reasoning, tool_calls
from octavo.gateway.parsers.reasoning import ReasoningSplitter, ReasoningState
from octavo.gateway.parsers.tool_calls import CallDelta, CallFinder
from octavo.gateway.protocols import logprobs
from octavo.gateway.operations.guides import calls_guide
from octavo.gateway.operations.schemas import ChatBody, Function, Json, Message
from octavo.gateway.operations.text import TextOperation
from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb


class Chat(TextOperation):
    schema, id_prefix = ChatBody, "chatcmpl"
    whole_kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: ServedModel) -> None:
        super().__init__(body, model)
        self.params |= {
            "prompt": "messages",
            "prompt.chat.template_variables": "chat_template_kwargs",
        }
        functions = _callable_functions(body)
        self._function_names = {function.name for function in functions}
        self._is_parallel = body.parallel_tool_calls and not body.tool_choice.function
        self._requires_call = body.tool_choice.is_required
        self._has_logprobs, self._returns_ids = body.logprobs, body.return_token_ids
        # Both depend on the chat template, so `prepare` settles them.
        self._tags_calls, self._reasoning_state = True, ReasoningState.ANSWER
        self._readers: dict[int, tuple[ReasoningSplitter, CallFinder | None]] = {}
        request = self._base
        request.prompt.chat.CopyFrom(_conversation(body, self._function_names))
        request.output.logprobs, request.output.top_logprobs = body.logprobs, body.top_logprobs
        if body.max_completion_tokens is not None:
            request.max_tokens = body.max_completion_tokens
            self.params["max_tokens"] = "max_completion_tokens"
        if functions:
            self._guide_calls(functions)
            markers = [tool_calls.OPENING, tool_calls.CLOSING]
            request.output.shown_token_ids.extend(model.special_ids(markers))
        self._num_always_shown = len(request.output.shown_token_ids)

    async def prepare(self, scheduler: SchedulerClient) -> list[pb.GenerateRequest]:
        request, model = self._base, self.model
        adapter, chat = request.lora.name, request.prompt.chat
        if not adapter:
            reply_format = model.reply_format
        elif adapter in model.adapter_formats:
            # Asking for the template before every chat would nearly double the scheduler's work.
            reply_format = model.adapter_formats[adapter]
            chat.template_sha256 = reply_format.template_sha256
        else:
            template = await scheduler.chat_template(adapter, self.tenant)
            reply_format = model.learn_adapter_format(adapter, template)
        # A guide would not let a tag through.
        self._tags_calls = reply_format.tags_calls and not request.HasField("guide")
        state = ReasoningState.ANSWER
        if reply_format.reasons:
            end = await scheduler.end_of_chat(request.prompt, adapter, self.tenant)
            state = reasoning.state_after(end)
            if state is ReasoningState.BEFORE and chat.continue_last_message:
                state = ReasoningState.ANSWER
        self._reasoning_state = state
        if state is not ReasoningState.ANSWER:
            markers = [reasoning.OPENING, reasoning.CLOSING]
            request.output.shown_token_ids.extend(model.special_ids(markers))
            if request.HasField("guide"):
                request.guide.preamble.closing = reasoning.CLOSING
                request.guide.preamble.opening = reasoning.OPENING * (
                    state is ReasoningState.BEFORE
                )
        return [request]

    def recover_from(self, error: OctavoError) -> bool:
        """If the adapter's template has changed, undoes all that `prepare` took from the old."""
        if error.field != "prompt.chat.template_sha256":
            return False
        request = self._base
        self.model.adapter_formats.pop(request.lora.name, None)
        request.prompt.chat.ClearField("template_sha256")
        del request.output.shown_token_ids[self._num_always_shown :]
        if request.HasField("guide"):
            request.guide.ClearField("preamble")
        return True

    def choice(self, delta: ChoiceDelta) -> Json | None:
        is_first, reason = delta.index not in self._readers, delta.finish_reason
        if is_first:
            names = self._function_names
            finder = CallFinder(names, self._tags_calls) if names else None
            self._readers[delta.index] = ReasoningSplitter(self._reasoning_state), finder
        splitter, finder = self._readers[delta.index]
        thought, text = splitter.feed(delta.text, bool(reason))
        said: Json = {"role": "assistant", "content": ""} if is_first else {}
        if thought:
            # Some clients read one of these fields, and some the other.
            said["reasoning"] = said["reasoning_content"] = thought
        if finder:
            text, calls = finder.feed(text, bool(reason))
            if calls := [call for call in calls if self._is_parallel or not call.index]:
                said["tool_calls"] = list(map(self._call, calls))
            if finder.num_calls and reason == "stop" and not finder.is_in_arguments:
                reason = "tool_calls"
            if self._requires_call:
                # When a call is required, any text is the start of a call that was cut short.
                text = ""
        if text:
            said["content"] = text
        elif is_first and "tool_calls" in said:
            said["content"] = None

        key = "delta" if self.is_streamed else "message"
        choice: Json = {"index": delta.index, key: said, "logprobs": None, "finish_reason": reason}
        if self._has_logprobs:
            choice["logprobs"] = logprobs.for_chat(self.model, delta.tokens)
        if self._returns_ids:
            choice["token_ids"] = delta.tokens.ids.tolist()
            if is_first:
                choice["prompt_token_ids"] = delta.prompt.tokens.ids.tolist()
        return choice if said or reason or self._has_logprobs or self._returns_ids else None

    def _envelope(self, choices: list[Json]) -> Json:
        envelope = super()._envelope(choices)
        # vLLM's clients look for the prompt's ids here, and SGLang's look in the choice.
        if choices and "prompt_token_ids" in choices[0]:
            envelope["prompt_token_ids"] = choices[0]["prompt_token_ids"]
        return envelope

    def _guide_calls(self, functions: list[Function]) -> None:
        """Constrains the output to tool calls, if one is required or another format is asked for.

        The calls are then bare JSON, because a JSON schema cannot allow the tags around them.
        """
        request, is_required = self._base, self._requires_call
        if is_required or request.HasField("guide"):
            answer = None if is_required else request.guide
            request.guide.CopyFrom(calls_guide(functions, self._is_parallel, answer))
            self.params["guide"] = "tools" if is_required else f"tools or {self.params['guide']}"

    def _call(self, delta: CallDelta) -> Json:
        call: Json = {"function": {"arguments": delta.arguments}}
        if self.is_streamed:
            call["index"] = delta.index
        if delta.name:
            call["function"]["name"] = delta.name
            call |= {"id": _call_id(), "type": "function"}
        return call


def _call_id() -> str:
    """Returns nine random letters and digits, the only form of id that Mistral's templates take."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def _callable_functions(body: ChatBody) -> list[Function]:
    choice, functions = body.tool_choice, [tool.function for tool in body.tools]
    if len({function.name for function in functions}) < len(functions):
        raise ApiError.invalid("tools", "two have the same name")
    if (choice.type == "function") != (choice.function is not None):
        raise ApiError.invalid("tool_choice", "a function goes with the type function")
    if (choice.type == "allowed_tools") != (choice.allowed_tools is not None):
        raise ApiError.invalid("tool_choice", "allowed_tools goes with the type allowed_tools")
    if choice.allowed_tools:
        allowed = {tool.function.name for tool in choice.allowed_tools.tools}
        functions = [function for function in functions if function.name in allowed]
        if len(functions) < len(allowed):
            raise ApiError.invalid(
                "tool_choice", "it allows a function that is not among the tools"
            )
    if choice.function:
        functions = [function for function in functions if function.name == choice.function.name]
    if choice.is_required and not functions:
        raise ApiError.invalid("tool_choice", "it asks for a function that is not among the tools")
    return [] if choice.type == "none" else functions


def _conversation(body: ChatBody, callable_names: set[str]) -> pb.Chat:
    if body.add_generation_prompt == body.continue_final_message:
        raise ApiError.invalid("add_generation_prompt", "must differ from continue_final_message")
    variables = body.chat_template_kwargs
    if body.reasoning_effort:
        is_off = {"enable_thinking": False} if body.reasoning_effort == "none" else {}
        variables = {"reasoning_effort": body.reasoning_effort, **is_off, **variables}
    # Unless a guide holds the model to the callable tools, it must not be told of any others.
    is_guided = body.tool_choice.is_required
    tools = [tool for tool in body.tools if is_guided or tool.function.name in callable_names]
    return pb.Chat(
        messages=[_message(message, index) for index, message in enumerate(body.messages)],
        tools=[tool.model_dump_json(exclude_none=True) for tool in tools],
        template_variables=json.dumps(variables) if variables else "",
        continue_last_message=body.continue_final_message,
    )


def _message(message: Message, index: int) -> pb.ChatMessage:
    try:
        parts = [
            read_data_url(part.image_url.url) if part.image_url else part.text or part.refusal
            for part in message.content
        ]
    except ValueError as error:
        raise ApiError.invalid(f"messages[{index}].content", f"an image's url {error}") from None
    if message.refusal:
        parts.append(message.refusal)
    return pb.ChatMessage(
        role="system" if message.role == "developer" else message.role,
        **content_fields(parts),
        name=message.name,
        tool_calls=[
            pb.ToolCall(id=call.id, name=call.function.name, arguments=call.function.arguments)
            for call in message.tool_calls
        ],
        tool_call_id=message.tool_call_id,
        reasoning=message.reasoning or message.reasoning_content,
    )
