"""Renders a conversation with the model's chat template."""

import inspect
import json
from collections import defaultdict, deque
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

from octavo_api.errors import OctavoError
from octavo_api.runtime.process import StartupError
from octavo_api.settings.text_files import read_text
from octavo_api.v1 import request_pb2 as pb

Message = dict[str, Any]
Tool = dict[str, Any]

# What a template can do is found by trying it.
_PROBE_NAME = "octavo_probe"
_PROBE_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": _PROBE_NAME, "description": "A", "parameters": _PROBE_PARAMETERS},
}
_QUESTION = {"role": "user", "content": "A"}
# Arguments of the renderer behind apply_chat_template, and what it gives every template.
_RENDERER_NAMES = frozenset({"messages", "conversations", "raise_exception", "strftime_now"})
_TOOL_GUIDE = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write a line like this for each call:
<tool_call>{{"name": "NAME", "arguments": {{"PARAMETER": "VALUE"}}}}</tool_call>"""


def read_template(path: str) -> str:
    try:
        if not (source := read_text(path)).strip():
            raise ValueError("it is empty")
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot use --chat-template {path}: {error}") from None
    return source


class ChatTemplate:
    """Safe to use from several threads."""

    def __init__(self, wrapper: Any, override: str | None) -> None:
        """`wrapper` is a transformers tokenizer."""
        self._wrapper = wrapper
        if override:
            wrapper.chat_template = override
            self._check_syntax()
        own = wrapper.chat_template or ""
        named = own if isinstance(own, dict) else {"default": own}
        self.source: str = named.get("tool_use") or named.get("default") or ""
        # One of these is `chat_template`, through which a client could run a template of its own.
        options = inspect.signature(wrapper.apply_chat_template).parameters
        self._reserved = _RENDERER_NAMES.union(options) - {"documents"}

    def render(self, chat: pb.Chat, image_token: str = "") -> str:
        """`image_token` is what the template writes for an image, if the chat has any."""
        tools = [_read_object("prompt.chat.tools", tool) for tool in chat.tools]
        field = "prompt.chat.template_variables"
        variables = _read_object(field, chat.template_variables or "{}")
        if reserved := sorted(self._reserved.intersection(variables)):
            raise OctavoError.invalid(field, f"cannot set {reserved[0]!r}")
        messages = [_as_dict(message, image_token) for message in chat.messages]
        try:
            if tools or any("tool_calls" in own or own["role"] == "tool" for own in messages):
                messages, tools = self._adapt(messages, tools)
            if (image_token or not self._takes_text) and self._takes_parts:
                messages = [_with_parts(message, image_token) for message in messages]
            text: str = self._wrapper.apply_chat_template(
                messages,
                tools=tools or None,
                tokenize=False,
                add_generation_prompt=not chat.continue_last_message,
                continue_final_message=chat.continue_last_message,
                **variables,
            )
            text.encode()  # JSON can spell half of a surrogate pair, which is no text.
        except Exception as error:  # A template can raise anything on messages it does not expect.
            raise OctavoError.invalid("prompt.chat", f"the chat template says: {error}") from None
        return text

    def _adapt(
        self, messages: list[Message], tools: list[Tool]
    ) -> tuple[list[Message], list[Tool]]:
        if self._shows_tools:
            return messages if self._takes_parallel_calls else _with_single_calls(messages), tools
        plain = _with_calls_as_text(messages)
        if tools:
            listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            guide = _TOOL_GUIDE.format(tools=listing)
            if plain[0]["role"] == "system":
                plain[0]["content"] += "\n\n" + guide
            elif self._takes_system:
                plain.insert(0, {"role": "system", "content": guide})
            else:
                plain[0]["content"] = guide + "\n\n" + plain[0]["content"]
        return plain, []

    @cached_property
    def _shows_tools(self) -> bool:
        return _PROBE_NAME in self._try([_QUESTION], [_PROBE_TOOL])

    @cached_property
    def _takes_text(self) -> bool:
        return _PROBE_NAME in self._try([{"role": "user", "content": _PROBE_NAME}])

    @cached_property
    def _takes_parts(self) -> bool:
        text = self._try([_with_parts({"role": "user", "content": _PROBE_NAME}, "")])
        return _PROBE_NAME in text and repr(_PROBE_NAME) not in text

    @cached_property
    def _takes_system(self) -> bool:
        return _PROBE_NAME in self._try([{"role": "system", "content": _PROBE_NAME}, _QUESTION])

    @cached_property
    def _takes_parallel_calls(self) -> bool:
        call = pb.ToolCall(id="123456789", name=_PROBE_NAME)
        turn = _as_dict(pb.ChatMessage(role="assistant", tool_calls=[call, call]))
        return bool(self._try([_QUESTION, turn], [_PROBE_TOOL]))

    def _try(self, messages: list[Message], tools: list[Tool] | None = None) -> str:
        try:
            return str(self._wrapper.apply_chat_template(messages, tools=tools, tokenize=False))
        except Exception:
            return ""

    def _check_syntax(self) -> None:
        from jinja2 import TemplateSyntaxError

        try:
            self._wrapper.apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
        except TemplateSyntaxError as error:
            problem = f"line {error.lineno}: {error.message}"
            raise StartupError(f"cannot use --chat-template: {problem}") from None
        except Exception:  # It compiled, and only wants other messages.
            pass


def _read_object(field: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise OctavoError.invalid(field, f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise OctavoError.invalid(field, "must be a JSON object")
    return value


def _as_dict(message: pb.ChatMessage, image_token: str = "") -> Message:
    """Templates test whether a key is there, so an empty field has none."""
    optional = {
        "name": message.name,
        "tool_calls": [_call_as_dict(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning,
    }
    given = {key: value for key, value in optional.items() if value}
    texts = [message.content, *(part.text for part in message.parts)]
    if image_token and any(image_token in text for text in texts):
        problem = f"a text holds {image_token}, which stands for an image in a chat that has any"
        raise OctavoError.invalid("prompt.chat", problem)
    parts = (image_token if part.HasField("image") else part.text for part in message.parts)
    return {"role": message.role, "content": message.content + "".join(parts), **given}


def _with_parts(message: Message, image_token: str) -> Message:
    """As the templates of vision models take it. Some would drop a plain text."""
    first, *rest = message["content"].split(image_token) if image_token else [message["content"]]
    parts = [{"type": "text", "text": first}] if first or not rest else []
    for text in rest:
        parts += [{"type": "image"}, {"type": "text", "text": text}][: 1 + bool(text)]
    return message | {"content": parts}


def _call_as_dict(call: pb.ToolCall) -> Message:
    arguments: Any = call.arguments or {}
    # A call that was cut short may be in the history.
    with suppress(ValueError, RecursionError):
        arguments = json.loads(call.arguments)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _with_calls_as_text(messages: list[Message]) -> list[Message]:
    """For a template that would drop calls and results. The tags are Hermes's."""
    plain: list[Message] = []
    follows_result = False
    for message in messages:
        text, is_result = message["content"], message["role"] == "tool"
        if is_result:
            text = f"<tool_response>{text}</tool_response>"
        for call in message.pop("tool_calls", ()):
            call_json = json.dumps(call["function"], ensure_ascii=False)
            text += "\n" * bool(text) + f"<tool_call>{call_json}</tool_call>"
        if is_result and follows_result:
            # Some templates insist that the user and the assistant take turns.
            plain[-1]["content"] += "\n" + text
        else:
            plain.append(message | {"content": text} | ({"role": "user"} if is_result else {}))
        follows_result = is_result
    return plain


def _with_single_calls(messages: list[Message]) -> list[Message]:
    """Each call gets a turn of its own, and its result follows it."""
    turns: list[Message] = []
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            turns.append(message)
            continue
        results: dict[str, deque[Message]] = defaultdict(deque)
        while index < len(messages) and messages[index]["role"] == "tool":
            results[messages[index].get("tool_call_id", "")].append(messages[index])
            index += 1
        for call in calls:
            turns.append(message | {"tool_calls": [call]})
            message = {"role": message["role"], "content": ""}
            if own := results[call["id"]]:
                turns.append(own.popleft())
        turns += chain.from_iterable(results.values())
    return turns
