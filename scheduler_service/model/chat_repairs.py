"""Rewrites of a conversation, for templates that would refuse it or leave part of it out.

Each repair keeps every text, call and result, and returns a new conversation.
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from hashlib import sha256
from itertools import chain, count, takewhile
from typing import Any, NamedTuple

from octavo_api.reply_formats import HERMES, CallFormat

Message = dict[str, Any]
Tool = dict[str, Any]

# Where a model has no format of its own, calls and results that become text get Hermes's tags.
FALLBACK_TAGS = (
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
    "<tools>",
    "</tools>",
)
_TOOL_GUIDE = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write it like this:
{example}"""
_CALL_ID_CHARS = 9


class Conversation(NamedTuple):
    """Messages and tools in the form that templates read. Each message's content is a string."""

    messages: list[Message]
    tools: list[Tool]
    call_format: CallFormat = HERMES


Repair = Callable[[Conversation], Conversation]


def _complete_tools(chat: Conversation) -> Conversation:
    """Adds the descriptions and parameters that OpenAI's API lets a tool leave out."""
    tools = []
    for tool in chat.tools:
        if isinstance(function := tool.get("function"), dict):
            function = _with_defaults(function, description="", parameters={})
            if isinstance(schema := function["parameters"], dict):
                schema = _with_defaults(schema, type="object", properties={}, required=[])
                function["parameters"] = _with_described_properties(schema)
            tool = tool | {"function": function}
        tools.append(tool)
    return chat._replace(tools=tools)


def _with_defaults(value: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    return value | {key: default for key, default in defaults.items() if value.get(key) is None}


def _with_described_properties(schema: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(properties := schema.get("properties"), dict):
        return schema
    described = {
        name: _with_described_properties(_with_defaults(inner, description=""))
        for name, inner in properties.items()
        if isinstance(inner, dict)
    }
    return schema | {"properties": properties | described}


def _add_empty_reasoning(chat: Conversation) -> Conversation:
    """Some templates insist on this field in every message of the assistant."""
    messages = [
        {"reasoning_content": ""} | it if it["role"] == "assistant" else it for it in chat.messages
    ]
    return chat._replace(messages=messages)


def _name_results(chat: Conversation) -> Conversation:
    """Gives each tool result the name of the function that it answers."""
    names: dict[str, str] = {}
    messages = []
    for message in chat.messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        name = message["role"] == "tool" and names.get(message.get("tool_call_id", ""))
        messages.append({"name": name} | message if name else message)
    return chat._replace(messages=messages)


def _shorten_call_ids(chat: Conversation) -> Conversation:
    """Mistral's templates insist on ids of nine letters and digits."""

    def shorten(call_id: str) -> str:
        if len(call_id) == _CALL_ID_CHARS and call_id.isalnum():
            return call_id
        return sha256(call_id.encode()).hexdigest()[:_CALL_ID_CHARS]

    messages = [
        it | {"tool_call_id": shorten(it.get("tool_call_id", ""))} if it["role"] == "tool" else it
        for it in _map_calls(chat.messages, lambda call: call | {"id": shorten(call["id"])})
    ]
    return chat._replace(messages=messages)


def with_names_in_call_ids(messages: list[Message]) -> list[Message]:
    """Gives calls and their results ids of the form functions.NAME:INDEX, as Kimi's models do."""
    new_ids: dict[str, str] = {}
    indices = count()

    def rename(call: Message) -> Message:
        prefix, index = f"functions.{call['function']['name']}:", next(indices)
        new_ids[call["id"]] = call["id"] if call["id"].startswith(prefix) else f"{prefix}{index}"
        return call | {"id": new_ids[call["id"]]}

    renamed = []
    for message in messages:
        (message,) = _map_calls([message], rename)
        if (call_id := message.get("tool_call_id")) in new_ids:
            message = message | {"tool_call_id": new_ids[call_id]}
        renamed.append(message)
    return renamed


def _wrap_arguments(chat: Conversation) -> Conversation:
    """Puts arguments that are no JSON object, such as those of a call cut short, inside one."""

    def wrap(arguments: Any) -> Any:
        return arguments if isinstance(arguments, dict) else {"arguments": arguments}

    return chat._replace(messages=map_arguments(chat.messages, wrap))


def _map_calls(messages: list[Message], change: Callable[[Message], Message]) -> list[Message]:
    return [
        it | {"tool_calls": list(map(change, it["tool_calls"]))} if "tool_calls" in it else it
        for it in messages
    ]


def map_arguments(messages: list[Message], change: Callable[[Any], Any]) -> list[Message]:
    def change_call(call: Message) -> Message:
        function = call["function"]
        return call | {"function": function | {"arguments": change(function["arguments"])}}

    return _map_calls(messages, change_call)


def _split_parallel_calls(chat: Conversation) -> Conversation:
    """Gives each call a turn of its own, followed by its result."""
    turns: list[Message] = []
    waiting = deque(chat.messages)
    while waiting:
        message = waiting.popleft()
        if len(calls := message.get("tool_calls", ())) < 2:
            turns.append(message)
            continue
        results: dict[str, deque[Message]] = defaultdict(deque)
        while waiting and waiting[0]["role"] == "tool":
            result = waiting.popleft()
            results[result.get("tool_call_id", "")].append(result)
        for call in calls:
            turns.append(message | {"tool_calls": [call]})
            message = {"role": message["role"], "content": ""}
            if own := results[call["id"]]:
                turns.append(own.popleft())
        turns += chain.from_iterable(results.values())
    return chat._replace(messages=turns)


def _text_as_reasoning(chat: Conversation) -> Conversation:
    """Harmony's templates take the text beside a call as reasoning, and refuse to have both.

    In a turn of its own that text would count as the final answer, and hide all earlier reasoning.
    """
    if not chat.call_format.text_opening:
        return chat
    turns = []
    for message in chat.messages:
        if "tool_calls" in message and message["content"].strip():
            text = "\n\n".join(filter(None, [message.get("thinking"), message["content"]]))
            message = message | {"content": "", "thinking": text, "reasoning_content": text}
        turns.append(message)
    return chat._replace(messages=turns)


def _split_text_from_calls(chat: Conversation) -> Conversation:
    """Moves the text beside a call into a turn before it. Llama 3's template would drop it."""
    turns = []
    for message in chat.messages:
        if "tool_calls" in message and message["content"].strip():
            turns.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": ""}
        turns.append(message)
    return chat._replace(messages=turns)


def _results_as_text(chat: Conversation) -> Conversation:
    """Turns each run of tool results into one user message."""
    turns: list[Message] = []
    follows_result = False
    for message in chat.messages:
        if is_result := message["role"] == "tool":
            text = f"<tool_response>{message['content']}</tool_response>"
            if follows_result:
                text = f"{turns.pop()['content']}\n{text}"
            message = {"role": "user", "content": text}
        turns.append(message)
        follows_result = is_result
    return chat._replace(messages=turns)


def _calls_as_text(chat: Conversation) -> Conversation:
    """Writes calls into the text of their message. Their results then become text too."""
    turns = []
    for message in _results_as_text(chat).messages:
        message = dict(message)
        functions = [call["function"] for call in message.pop("tool_calls", ())]
        calls = [(function["name"], function["arguments"]) for function in functions]
        lines = [message["content"], _write_calls(chat, calls) if calls else ""]
        turns.append(message | {"content": "\n".join(filter(None, lines))})
    return chat._replace(messages=turns)


def _write_calls(chat: Conversation, calls: list[tuple[str, Any]]) -> str:
    if chat.call_format is not HERMES:
        return chat.call_format.write(calls)
    objects = (_dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    return "\n".join(f"<tool_call>{it}</tool_call>" for it in objects)


def _tools_as_text(chat: Conversation) -> Conversation:
    """Describes the tools in the system message, and writes past calls in the same format."""
    if not chat.tools:
        return chat
    # A template such as DeepSeek's shows no tools, but writes past calls in the model's format.
    messages = _calls_as_text(chat).messages if chat.call_format is HERMES else chat.messages
    example = _write_calls(chat, [("NAME", {"PARAMETER": "VALUE"})])
    guide = _TOOL_GUIDE.format(tools="\n".join(map(_dumps, chat.tools)), example=example)
    system = {"role": "system", "content": guide}
    if messages[0]["role"] == "system":
        return chat._replace(messages=[_joined(messages[0], system), *messages[1:]], tools=[])
    return chat._replace(messages=[system, *messages], tools=[])


def _single_system_message(chat: Conversation) -> Conversation:
    """Joins the system messages at the start, and makes any later one a user's message."""
    leading = list(takewhile(lambda message: message["role"] == "system", chat.messages))
    rest = _system_as_user(chat._replace(messages=chat.messages[len(leading) :])).messages
    return chat._replace(messages=[_joined(*leading), *rest] if leading else rest)


def _system_as_user(chat: Conversation) -> Conversation:
    """Puts each system message at the start of the user message after it, or in its place.

    One that follows a user's message or a tool's result is added to that. As a turn of its own it
    would make many templates drop reasoning or move the tools, which changes the cached prefix.
    """
    turns: list[Message] = []
    follows_system = False
    for message in chat.messages:
        if message["role"] == "system" and turns and turns[-1]["role"] in ("user", "tool"):
            turns.append(_joined(turns.pop(), {"content": message["content"]}))
            continue
        if is_system := message["role"] == "system":
            message = message | {"role": "user"}
        if follows_system and message["role"] == "user":
            message = _joined(turns.pop(), message)
        turns.append(message)
        follows_system = is_system
    return chat._replace(messages=turns)


def _merge_turns(chat: Conversation) -> Conversation:
    """Joins consecutive messages of the user, and consecutive texts of the assistant."""
    turns: list[Message] = []
    for message in chat.messages:
        is_same_role = turns and turns[-1]["role"] == message["role"]
        if is_same_role and _is_plain(message) and _is_plain(turns[-1]):
            message = _joined(turns.pop(), message)
        turns.append(message)
    return chat._replace(messages=turns)


def _pad_turns(chat: Conversation) -> Conversation:
    """Adds empty turns so that the user speaks first, and then the two sides take turns."""
    turns: list[Message] = []
    last_speaker = None
    for message in chat.messages:
        if message["role"] == "assistant" and last_speaker != "user":
            turns.append({"role": "user", "content": ""})
            last_speaker = "user"
        elif message["role"] == last_speaker == "user":
            turns.append({"role": "assistant", "content": ""})
        turns.append(message)
        if _is_plain(message):
            last_speaker = message["role"]
    if last_speaker is None:
        turns.append({"role": "user", "content": ""})
    return chat._replace(messages=turns)


def _is_plain(message: Message) -> bool:
    """Templates that make the sides take turns count only these messages."""
    return message["role"] in ("user", "assistant") and "tool_calls" not in message


def _joined(*messages: Message) -> Message:
    fields = {key: value for message in messages for key, value in message.items()}
    return fields | {"content": "\n\n".join(filter(None, (it["content"] for it in messages)))}


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


# They are applied in this order.
_REPAIRS: tuple[Repair, ...] = (
    _complete_tools,
    _name_results,
    _shorten_call_ids,
    _wrap_arguments,
    _text_as_reasoning,
    _split_parallel_calls,
    _split_text_from_calls,
    _results_as_text,
    _calls_as_text,
    _tools_as_text,
    _single_system_message,
    _system_as_user,
    _merge_turns,
    _pad_turns,
    _add_empty_reasoning,
)
# Agents send system messages in mid-conversation, so this is tried alone before any search. That
# saves renderings, and leaves the earlier turns as they were cached.
AGENT_REPAIRS: tuple[Repair, ...] = (_single_system_message,)
# This order starts with those that take a prompt furthest from what the model was trained on.
REPAIRS_BY_HARM: tuple[Repair, ...] = (
    _system_as_user,
    _tools_as_text,
    _calls_as_text,
    _results_as_text,
    _pad_turns,
    _merge_turns,
    _single_system_message,
    _split_text_from_calls,
    _text_as_reasoning,
    _split_parallel_calls,
    _wrap_arguments,
    _shorten_call_ids,
    _name_results,
    _complete_tools,
    _add_empty_reasoning,
)


def milder_alternative(repairs: set[Repair]) -> set[Repair] | None:
    """Returns repairs that may do instead of these, and that keep tools' results in their own role.

    Older Mistral templates show the system message only if the last message is the user's. Results
    that are written as text would satisfy that, but the model was not trained on them.
    """
    if _results_as_text in repairs and _system_as_user not in repairs:
        return repairs - {_results_as_text, _pad_turns} | {_system_as_user}
    return None


def apply_repairs(
    chat: Conversation, chosen: Collection[Repair]
) -> tuple[Conversation, set[Repair]]:
    """Returns the repaired conversation, and those of the repairs that changed it."""
    effective = set()
    for repair in _REPAIRS:
        if repair in chosen and (repaired := repair(chat)) != chat:
            chat = repaired
            effective.add(repair)
    return chat, effective
