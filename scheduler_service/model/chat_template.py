"""Renders a conversation with a chat template, so that all of it reaches the model.

This module runs in a renderer process, and never in the scheduler's own.
"""

import json
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError

from octavo_api import nested_json, reply_formats
from octavo_api.v1 import request_pb2 as pb
from scheduler_service.model import chat_repairs
from scheduler_service.model.chat_repairs import Conversation, Message, Repair, Tool, apply_repairs
from scheduler_service.model.control_tokens import QUOTE, ControlTokens, MarkedText, Quoter
from scheduler_service.model.jinja_sandbox import OutputTooLargeError, SandboxedTemplate
from scheduler_service.model.renderer_protocol import RenderJob

MAX_JSON_DEPTH = 128

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# A template that does not name one of these roles gets the other in its place.
_ROLE_SYNONYMS = {"developer": "system", "function": "tool"}
# The application writes the text of these messages, so it may put control tokens there. Reasoning
# and calls are the model's, which may have copied anything that a user or a tool wrote.
_TRUSTED_ROLES = ("system", "developer", "assistant")
# A client may not set these variables, which the request's own fields and the sandbox provide.
_RESERVED_VARIABLES = frozenset(
    {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"}
    | {"conversation", "conversations", "tokenize", "raise_exception", "strftime_now"}
)
# It follows the text of a message that is to be continued, and shows where to cut the prompt.
_END_OF_TEXT = f"end{secrets.token_hex(8)}"
_PROBE = "octavoprobe"
_PROBE_FUNCTION, _PROBE_CALL_ID = "octavofunction", "123456789"
_PROBE_LABEL = re.compile(rf"{_PROBE}\d+x", re.IGNORECASE)
_MAX_PROBE_CHARS = 1 << 20
_LIMIT_ERRORS = (OutputTooLargeError, MemoryError)


class ChatError(Exception):
    """The chat cannot be rendered. `field` is the field of the request that is at fault."""

    def __init__(self, problem: str, field: str = "prompt.chat") -> None:
        super().__init__(problem)
        self.field = field


class _MisfitError(ChatError):
    """The template refuses this form of the conversation, or leaves part of it out."""


class ChatTemplate:
    """One compiled template, and what trying it on small conversations has shown about it."""

    def __init__(
        self, source: str, special_tokens: Mapping[str, Any], control_tokens: ControlTokens
    ) -> None:
        """`special_tokens` are the tokenizer's variables, such as `bos_token`."""
        try:
            self.jinja = SandboxedTemplate(source)
        except TemplateSyntaxError as error:
            problem = f"the chat template has an error on line {error.lineno}: {error.message}"
            raise ChatError(problem) from None
        self.special_tokens = special_tokens
        self._source = source
        self._control_tokens = control_tokens

    def check_role(self, role: str) -> str:
        """Returns the role as the template is to see it."""
        if role in self.jinja.constants and role.isidentifier():
            return role
        if role not in _ROLES:
            raise ChatError(
                f"the role {role[:40]!r} is neither one of {', '.join(_ROLES)}, "
                "nor one that the chat template names"
            )
        return _ROLE_SYNONYMS.get(role, role)

    @cached_property
    def markup(self) -> frozenset[str]:
        """The added tokens that are not special, but that this template gives a meaning."""
        # Rendering finds those that the template builds from pieces, as in '<|' + role + '|>'.
        turns = [{"role": role, "content": _PROBE} for role in ("system", "user", "assistant")]
        texts = [*self.jinja.constants, *self.jinja.raw_texts, *chat_repairs.FALLBACK_TAGS]
        texts += [self._probe(turns), self._probe(turns[1:]), self._probe(_call_history({}))]
        written = "\0".join(texts)
        return frozenset(token for token in self._control_tokens.markup if token in written)

    @cached_property
    def call_format(self) -> reply_formats.CallFormat | None:
        """The format in which the model will write calls, or None if that is unknown."""
        candidates, arguments = reply_formats.candidate_formats(self._source), {"a": _PROBE}
        history = _call_history(
            json.dumps(arguments) if self.needs_arguments_as_json else arguments
        )
        if self.names_calls_by_id:
            history = chat_repairs.with_names_in_call_ids(history)
        # Formats share markers, so a call that the template itself writes decides between them.
        if _PROBE_FUNCTION in (text := self._probe(history)):
            candidates = [
                it for it in candidates if it.is_used_in(text, _PROBE_FUNCTION, arguments)
            ]
        if candidates:
            return candidates[0]
        # If the template never shows tools, a repair describes them in Hermes's format.
        return None if re.search(r"\btools\b", self._source) else reply_formats.HERMES

    @cached_property
    def takes_strings(self) -> bool:
        return _PROBE in self._probe([{"role": "user", "content": _PROBE}])

    @cached_property
    def takes_parts(self) -> bool:
        text = self._probe([_with_parts({"role": "user", "content": _PROBE}, "")])
        return _PROBE in text and repr(_PROBE) not in text

    @cached_property
    def takes_thinking_parts(self) -> bool:
        """Mistral's templates read earlier reasoning only from a part of the content."""
        if "thinking" not in self.jinja.constants:
            return False
        question, answer, result = _call_history({})
        answer |= {"reasoning_content": _PROBE, "thinking": _PROBE}
        if _PROBE in self._probe([question, answer, result]):
            return False
        text = self._probe([question, _with_thinking_part(answer), result])
        return _PROBE in text and repr(_PROBE) not in text and json.dumps(_PROBE) not in text

    @cached_property
    def needs_arguments_as_json(self) -> bool:
        """Some templates add a call's arguments to a string, which fails for an object."""
        as_object, as_json = _call_history({"a": _PROBE}), _call_history(json.dumps({"a": _PROBE}))
        return _PROBE not in self._probe(as_object) and _PROBE in self._probe(as_json)

    @cached_property
    def names_calls_by_id(self) -> bool:
        """Some templates write a call's id and not its name, since the id is to hold the name."""
        text = self._probe(_call_history({}))
        return _PROBE_CALL_ID in text and _PROBE_FUNCTION not in text

    @cached_property
    def no_tools(self) -> list[Tool] | None:
        """This is what `tools` is set to without any. Some templates always loop over it."""
        question = [{"role": "user", "content": _PROBE}]
        return [] if not self._try(question, None) and self._try(question, []) else None

    def _probe(self, messages: list[Message]) -> str:
        return self._try(messages, self.no_tools)

    def _try(self, messages: list[Message], tools: list[Tool] | None) -> str:
        variables = {"messages": messages, "tools": tools, "add_generation_prompt": True}
        try:
            return self.jinja.render({**self.special_tokens, **variables}, _MAX_PROBE_CHARS)
        except _LIMIT_ERRORS:
            raise
        except Exception:  # A template can raise anything on messages that it does not expect.
            return ""


class ChatRendering:
    """The rendering of one chat, which may take several runs of the template."""

    def __init__(
        self,
        chat: pb.Chat,
        templates: Mapping[str, ChatTemplate],
        job: RenderJob,
    ) -> None:
        self._chat, self._templates = chat, templates
        self._image_token, self._max_chars = job.image_token, job.max_chars
        self._tools = [_read_object("prompt.chat.tools", tool) for tool in chat.tools]
        field = "prompt.chat.template_variables"
        self._variables = job.variables | _read_object(field, chat.template_variables or "{}")
        if reserved := sorted(_RESERVED_VARIABLES.intersection(self._variables)):
            raise ChatError(f"cannot set {reserved[0]!r}", field)

    def render(self, control_tokens: ControlTokens, quoter: Quoter | None) -> MarkedText:
        """Without a quoter, control tokens keep their meaning wherever they are spelt."""
        conversation, variables = inputs = self._read(quoter.quote_tokens if quoter else str)
        text, repairs = self._fit(conversation, variables)
        if quoter and (stricter := self._read(quoter.quote_fragments)) != inputs:
            # Quoting fragments may change what the template does with innocent text. So that
            # version is used only if it shows that fragments have come together as a token.
            with suppress(_MisfitError):
                safe = self._run(apply_repairs(stricter[0], repairs)[0], stricter[1])
                if quoter.count_unquoted(text) - quoter.count_unquoted(safe):
                    text = safe
        return control_tokens.mark(text)

    def _choose_template(self, has_tools: bool) -> ChatTemplate:
        """Picks among named templates as transformers does."""
        name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise ChatError("none of the named chat templates is the default")
        return self._templates[name]

    def _read(self, quote: Callable[[str], str]) -> tuple[Conversation, dict[str, Any]]:
        """Returns the conversation and the template's variables, with untrusted text quoted."""
        messages = [self._read_message(message, quote) for message in self._chat.messages]
        variables = dict(self._variables)
        if "documents" in variables:
            variables["documents"] = _map_strings(variables["documents"], quote)
        call_format = self._choose_template(bool(self._tools)).call_format or reply_formats.HERMES
        return Conversation(messages, _map_strings(self._tools, quote), call_format), variables

    def _read_message(self, message: pb.ChatMessage, quote: Callable[[str], str]) -> Message:
        role = self._choose_template(bool(self._tools)).check_role(message.role)
        quote_text = str if role in _TRUSTED_ROLES and not message.is_untrusted else quote
        between_images = [[message.content]]
        for part in message.parts:
            if part.HasField("image"):
                between_images.append([])
            else:
                between_images[-1].append(part.text)
        texts = [quote_text("".join(pieces)) for pieces in between_images]
        if self._image_token and any(self._image_token in text for text in texts):
            problem = f"holds {self._image_token}, which stands for an image in a chat that has any"
            raise ChatError(f"a text {problem}")
        calls = [
            _call(quote(it.id), quote(it.name), _map_strings(_read_arguments(it), quote))
            for it in message.tool_calls
        ]
        reasoning = quote(message.reasoning)
        optional = {
            "name": quote(message.name),
            "tool_calls": calls,
            "tool_call_id": quote(message.tool_call_id),
            "reasoning_content": reasoning,
            "thinking": reasoning,
        }
        # Templates test whether a key is present, so an empty field gets none.
        given = {key: value for key, value in optional.items() if value}
        return {"role": role, "content": self._image_token.join(texts), **given}

    def _fit(
        self, conversation: Conversation, variables: dict[str, Any]
    ) -> tuple[str, set[Repair]]:
        """Renders the conversation as it is if that loses nothing, or else with the fewest repairs.

        A template's error does not say what it wants. So the search starts from all the repairs,
        which leave plain alternating turns, and drops each one that the template can do without.
        """
        try:
            return self._run_whole(conversation, variables), set()
        except _MisfitError as error:
            refusal = error
        fitted, effective = apply_repairs(conversation, chat_repairs.AGENT_REPAIRS)
        if effective:
            with suppress(_MisfitError):
                return self._run_whole(fitted, variables), effective
        repairs = set(chat_repairs.REPAIRS_BY_HARM)
        fitted, effective = apply_repairs(conversation, repairs)
        try:
            text = self._run_whole(fitted, variables)
        except _MisfitError:
            raise refusal from None
        for repair in chat_repairs.REPAIRS_BY_HARM:
            with suppress(_MisfitError):
                if repair in effective:
                    fitted, still_effective = apply_repairs(conversation, repairs - {repair})
                    text, effective = self._run_whole(fitted, variables), still_effective
                repairs.remove(repair)
        if milder := chat_repairs.milder_alternative(repairs):
            with suppress(_MisfitError):
                return self._run_whole(apply_repairs(conversation, milder)[0], variables), milder
        return text, repairs

    def _run_whole(self, conversation: Conversation, variables: dict[str, Any]) -> str:
        """Renders the conversation, once a copy with labels for texts has shown every label."""
        labelled, meanings = _labelled(conversation, self._image_token)
        found = _PROBE_LABEL.findall(self._run(labelled, variables))
        shown = dict.fromkeys(label.lower() for label in found)
        for label, meaning in meanings.items():
            if label not in shown:
                raise _MisfitError(f"the chat template leaves out {meaning}")
        if _moves_system_message(labelled.messages, list(shown)):
            raise _MisfitError("the chat template moves a later system message to the start")
        return self._run(conversation, variables)

    def _run(self, conversation: Conversation, variables: dict[str, Any]) -> str:
        template, messages = self._choose_template(bool(conversation.tools)), conversation.messages
        if is_continued := self._chat.continue_last_message:
            *earlier, last = messages
            messages = [*earlier, last | {"content": f"{last['content']}{_END_OF_TEXT} "}]
        if any("tool_calls" in message for message in messages):
            if template.needs_arguments_as_json:
                messages = chat_repairs.map_arguments(messages, _as_json)
            if template.names_calls_by_id:
                messages = chat_repairs.with_names_in_call_ids(messages)
        if (self._image_token or not template.takes_strings) and template.takes_parts:
            messages = [_with_parts(message, self._image_token) for message in messages]
        if template.takes_thinking_parts:
            messages = list(map(_with_thinking_part, messages))
        context = {"documents": None, **template.special_tokens, **variables}
        context |= {"messages": messages, "tools": conversation.tools or template.no_tools}
        context["add_generation_prompt"] = not (is_continued or self._chat.omit_generation_prompt)
        try:
            text = template.jinja.render(context, self._max_chars)
        except _LIMIT_ERRORS:
            raise
        except Exception as error:  # A template can raise anything on messages it does not expect.
            raise _MisfitError(f"the chat template says: {error}".replace(QUOTE, "")) from None
        if not is_continued:
            return text
        text, found, after = text.rpartition(_END_OF_TEXT)
        if not found:
            raise _MisfitError("the chat template leaves out the message that is to be continued")
        # A template that trimmed the space after the marker would have trimmed the text too.
        return text if after.startswith(" ") else text.rstrip()


def _labelled(conversation: Conversation, image_token: str) -> tuple[Conversation, dict[str, str]]:
    """Replaces all that must reach the model with short labels, and says what each stands for."""
    meanings: dict[str, str] = {}

    def label(meaning: str) -> str:
        meanings[name := f"{_PROBE}{len(meanings)}x"] = meaning
        return name

    def label_arguments(arguments: Any, meaning: str) -> Any:
        if not arguments:
            return arguments
        return {"a": label(meaning)} if isinstance(arguments, dict) else label(meaning)

    messages = []
    for index, message in enumerate(conversation.messages):
        meaning, message = f"messages[{index}] ({message['role']})", dict(message)
        if (content := message["content"]).strip():
            images = image_token * content.count(image_token) if image_token else ""
            message["content"] = images + label(meaning)
        if "tool_calls" in message:
            meaning = f"a tool call of {meaning}"
            message["tool_calls"] = [
                _call(
                    it["id"], label(meaning), label_arguments(it["function"]["arguments"], meaning)
                )
                for it in message["tool_calls"]
            ]
        messages.append(message)
    tools = []
    if conversation.tools:
        properties = {"a": {"type": "string", "description": "A"}}
        parameters = {"type": "object", "properties": properties, "required": ["a"]}
        function = {"name": label("the tools"), "description": "A", "parameters": parameters}
        tools.append({"type": "function", "function": function})
    return conversation._replace(messages=messages, tools=tools), meanings


def _moves_system_message(labelled: list[Message], shown: list[str]) -> bool:
    """Whether a system message was rendered before an earlier turn. `shown` is the labels' order.

    Each new system message would then change the start of the prompt, and miss the prefix cache.
    """
    places, last_turn = {label: place for place, label in enumerate(shown)}, -1
    for message in labelled:
        if label := _PROBE_LABEL.search(message["content"]):
            if message["role"] != "system":
                last_turn = places[label[0]]
            elif places[label[0]] < last_turn:
                return True
    return False


def _call(call_id: str, name: str, arguments: Any) -> Message:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _call_history(arguments: Any) -> list[Message]:
    call = _call(_PROBE_CALL_ID, _PROBE_FUNCTION, arguments)
    return [
        {"role": "user", "content": "A"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "A", "name": "f", "tool_call_id": _PROBE_CALL_ID},
    ]


def _with_parts(message: Message, image_token: str) -> Message:
    """Turns the content into a list of parts, which the templates of vision models expect."""
    first, *rest = message["content"].split(image_token) if image_token else [message["content"]]
    parts = [{"type": "text", "text": first}] if first or not rest else []
    for text in rest:
        parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return message | {"content": parts}


def _with_thinking_part(message: Message) -> Message:
    if not (reasoning := message.get("reasoning_content")):
        return message
    parts = message["content"]
    parts = parts if isinstance(parts, list) else [{"type": "text", "text": parts}]
    return message | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}


def _read_object(field: str, text: str) -> dict[str, Any]:
    try:
        value = nested_json.parse(text, MAX_JSON_DEPTH)
    except ValueError as error:
        raise ChatError(str(error), field) from None
    if not isinstance(value, dict):
        raise ChatError("must be a JSON object", field)
    return value


def _read_arguments(call: pb.ToolCall) -> Any:
    try:
        return nested_json.parse(call.arguments or "{}", MAX_JSON_DEPTH)
    except ValueError:  # A call that was cut short may be in the history.
        return call.arguments


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Changes every string of a JSON value, including the keys of its objects."""
    if isinstance(value, dict):
        return {change(key): _map_strings(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [_map_strings(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value
