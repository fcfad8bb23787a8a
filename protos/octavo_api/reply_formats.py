"""The formats in which models write tool calls and reasoning.

The gateway's parser, the worker's grammar and the scheduler's description of tools all follow from
one entry here. A format is made of patterns. In a pattern, a space or a newline stands for optional
white space, a word in braces is a placeholder, and everything else is literal text.
"""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars.)

import json
import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

# These regular expressions say what each placeholder may hold. Both `re` and llguidance read them.
PLACEHOLDERS = {
    "{name}": r'[^\s<>"{}\[\]]{1,256}',
    "{key}": r'[^\n<>"]{1,256}',
    "{id}": r"[0-9A-Za-z]{1,32}",
    "{is_string}": r"true|false",
    "{label}": r"[^<\n]{0,300}",
}
GEMMA_QUOTE = '<|"|>'

_PART = re.compile(f"([ \n]|{'|'.join(map(re.escape, PLACEHOLDERS))})")
_MARKER_START = re.compile(r"<|\[[A-Z]")


class Arguments(Enum):
    JSON = auto()
    # One JSON object holds both the tool's name and its arguments.
    NAMED_JSON = auto()
    # This is JSON with bare keys, and with unescaped strings between two GEMMA_QUOTEs.
    GEMMA = auto()


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument has its own tags. A string is written as it is, and other values as JSON."""

    opening: str
    closing: str
    # This stands on both sides of a value, and is not part of it.
    padding: str = ""

    def write(self, key: str, value: Any) -> str:
        is_string = isinstance(value, str)
        opening = self.opening.replace("{is_string}", _dumps(is_string)).replace("{key}", key)
        return self.padding.join([opening, value if is_string else _dumps(value), self.closing])


@dataclass(frozen=True)
class CallFormat:
    """A run of calls is `opening`, then each call with `separator` between them, then `closing`.

    A call is one of the `heads`, its arguments, and `tail`. A run that does not start with a marker
    is recognised only at the start of the answer, and only if it names a tool of the request.
    """

    name: str
    # A chat template that uses this format has all of these in its source.
    signs: tuple[str, ...]
    heads: tuple[str, ...]
    arguments: Arguments | TaggedArguments = Arguments.JSON
    tail: str = ""
    opening: str = ""
    # This is None if the model ends its reply after one call.
    separator: str | None = "\n"
    closing: str = ""
    arguments_key: str = "arguments"
    # The parser also accepts these heads, which models write by mistake. No grammar offers them.
    lax_heads: tuple[str, ...] = ()
    # In a format that frames every part of a reply, a grammar writes `turn_opening` between the
    # reasoning and what follows, and `text_opening` before text. The parser drops all `framing`.
    turn_opening: str = ""
    text_opening: str = ""
    framing: tuple[str, ...] = ()

    @property
    def patterns(self) -> list[str]:
        """Lists all the fixed text of a run of calls, in which special tokens may be found."""
        patterns = [*self.heads, self.tail, self.opening, self.separator or "", self.closing]
        if isinstance(self.arguments, TaggedArguments):
            patterns += [self.arguments.opening, self.arguments.closing]
        return [*patterns, GEMMA_QUOTE] if self.arguments is Arguments.GEMMA else patterns

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """Writes a run of calls, which are given as names and arguments."""
        written = (
            self.heads[0].replace("{id}", str(index)).replace("{name}", name)
            + self._write_arguments(name, arguments)
            + self.tail
            for index, (name, arguments) in enumerate(calls)
        )
        return self.opening + (self.separator or "").join(written) + self.closing

    def is_used_in(self, text: str, name: str, arguments: dict[str, str]) -> bool:
        """Says whether a text holds this call in this format. White space is ignored."""
        written = re.escape(_without_space(self._write_arguments(name, arguments)))
        if self.arguments is Arguments.NAMED_JSON:
            # The object may have further keys, and may have them in another order.
            own = re.escape(f'"{self.arguments_key}":{_without_space(_dumps(arguments))}')
            written = rf'\{{(?=[^<]{{0,200}}"name":"{name}")[^<{{]{{0,200}}{own}'
        for head in (*self.heads, *self.lax_heads):
            parts = parts_of(_without_space(self.opening + head).replace("{name}", name))
            start = "".join(PLACEHOLDERS.get(part, re.escape(part)) for part in parts)
            if re.search(start + written, _without_space(text)):
                return True
        return False

    def _write_arguments(self, name: str, arguments: Any) -> str:
        if self.arguments is Arguments.NAMED_JSON:
            return _dumps({"name": name, self.arguments_key: arguments})
        if self.arguments is Arguments.GEMMA:
            return _gemma_dumps(arguments)
        if isinstance(self.arguments, TaggedArguments) and isinstance(arguments, dict):
            return "\n".join(self.arguments.write(*it) for it in arguments.items())
        return _dumps(arguments)


@dataclass(frozen=True)
class ReasoningFormat:
    """The literal markers around reasoning."""

    name: str
    opening: str
    closing: str


def parts_of(pattern: str) -> list[str]:
    """Splits a pattern into literal texts, placeholders, and single characters of white space."""
    return list(filter(None, _PART.split(pattern)))


def trigger_of(pattern: str) -> str:
    """Returns the marker with which a pattern starts, or "" if it starts with anything else."""
    return parts_of(pattern)[0] if _MARKER_START.match(pattern) else ""


def _without_space(text: str) -> str:
    return "".join(text.split())


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _gemma_dumps(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma_dumps(it)}" for key, it in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma_dumps, value))}]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else _dumps(value)


def _dsml(name: str, section: str) -> CallFormat:
    return CallFormat(
        name,
        signs=("｜DSML｜", section),
        opening=f"<｜DSML｜{section}>\n",
        heads=('<｜DSML｜invoke name="{name}">\n',),
        arguments=TaggedArguments(
            '<｜DSML｜parameter name="{key}" string="{is_string}">', "</｜DSML｜parameter>"
        ),
        tail="\n</｜DSML｜invoke>",
        closing=f"\n</｜DSML｜{section}>",
    )


def _json_list(name: str, opening: str, closing: str = "") -> CallFormat:
    return CallFormat(
        name,
        signs=(opening,),
        opening=f"{opening} [ ",
        heads=("",),
        arguments=Arguments.NAMED_JSON,
        separator=" , ",
        closing=f" ] {closing}".rstrip(),
    )


HERMES = CallFormat(
    "hermes",
    signs=("<tool_call>",),
    heads=("<tool_call>\n",),
    arguments=Arguments.NAMED_JSON,
    tail="\n</tool_call>",
)
LLAMA = CallFormat(
    "llama",
    signs=("ipython",),
    heads=("", "<|python_tag|> "),
    lax_heads=("[ ",),
    arguments=Arguments.NAMED_JSON,
    arguments_key="parameters",
    separator="; ",
)
# A template is given the first format that fits it, so the more particular ones come first.
_CALL_FORMATS = (
    CallFormat(
        "harmony",
        signs=("<|channel|>", "<|message|>", "functions."),
        heads=(
            "<|channel|>commentary to=functions.{name} <|constrain|> json<|message|>",
            "<|channel|>commentary to=functions.{name} json<|message|>",
            " to=functions.{name}<|channel|>commentary <|constrain|> json<|message|>",
            " to=functions.{name}<|channel|>commentary json<|message|>",
        ),
        lax_heads=(
            "<|channel|>{id} to=functions.{name} {label}<|message|>",
            "<|channel|>{id} to=functions.{name} <|constrain|>{label}<|message|>",
            "<|channel|>{id} to=functions.{name}<|channel|>{label}<|message|>",
            " to=functions.{name}<|channel|>{label}<|message|>",
        ),
        separator=None,
        turn_opening="<|start|>assistant",
        text_opening="<|channel|>final<|message|>",
        framing=(
            "<|start|>assistant",
            "<|channel|>{label}<|message|>",
            "<|channel|>{label}<|constrain|>{label}<|message|>",
            "<|end|>",
        ),
    ),
    CallFormat(
        "gemma4",
        signs=("<|tool_call>call:",),
        heads=("<|tool_call>call:{name}",),
        arguments=Arguments.GEMMA,
        tail="<tool_call|>",
    ),
    _dsml("deepseek_v32", "function_calls"),
    _dsml("deepseek_v4", "tool_calls"),
    CallFormat(
        "deepseek_v3",
        signs=("<｜tool▁call▁begin｜>", "```json"),
        opening="<｜tool▁calls▁begin｜>",
        heads=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",),
        tail="\n```<｜tool▁call▁end｜>",
        closing="<｜tool▁calls▁end｜>",
    ),
    CallFormat(
        "deepseek_v31",
        signs=("<｜tool▁call▁begin｜>",),
        opening="<｜tool▁calls▁begin｜>",
        heads=("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",),
        tail="<｜tool▁call▁end｜>",
        separator="",
        closing="<｜tool▁calls▁end｜>",
    ),
    CallFormat(
        "kimi_k2",
        signs=("<|tool_call_argument_begin|>",),
        opening="<|tool_calls_section_begin|>",
        heads=("<|tool_call_begin|>functions.{name}:{id}<|tool_call_argument_begin|>",),
        lax_heads=(" <|tool_call_begin|> functions.{name}:{id} <|tool_call_argument_begin|>",),
        tail="<|tool_call_end|>",
        separator="",
        closing="<|tool_calls_section_end|>",
    ),
    CallFormat(
        "minimax_m2",
        signs=("<minimax:tool_call>",),
        opening="<minimax:tool_call>\n",
        heads=('<invoke name="{name}">\n',),
        arguments=TaggedArguments('<parameter name="{key}">', "</parameter>"),
        tail="\n</invoke>",
        closing="\n</minimax:tool_call>",
    ),
    CallFormat(
        "seed_oss",
        signs=("<seed:tool_call>",),
        heads=("<seed:tool_call>\n<function={name}>\n",),
        arguments=TaggedArguments("<parameter={key}>", "</parameter>"),
        tail="\n</function>\n</seed:tool_call>",
    ),
    CallFormat(
        "qwen3_coder",
        signs=("<tool_call>", "<function=", "<parameter="),
        heads=("<tool_call>\n<function={name}>\n",),
        lax_heads=("<function={name}>\n",),
        arguments=TaggedArguments("<parameter={key}>", "</parameter>", padding="\n"),
        tail="\n</function>\n</tool_call>",
    ),
    CallFormat(
        "glm45",
        signs=("<tool_call>", "<arg_key>"),
        heads=("<tool_call>{name}\n",),
        arguments=TaggedArguments("<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>"),
        tail="\n</tool_call>",
    ),
    CallFormat(
        "mistral_v11",
        signs=("[TOOL_CALLS]", "[ARGS]"),
        heads=("[TOOL_CALLS]{name}[ARGS]", "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]"),
        separator="",
    ),
    _json_list("mistral", "[TOOL_CALLS]"),
    _json_list("apriel", "<tool_calls>", "</tool_calls>"),
    _json_list("nemotron", "<TOOLCALL>", "</TOOLCALL>"),
    CallFormat(
        "functionary", signs=("<function=",), heads=("<function={name}>",), tail="</function>"
    ),
    HERMES,
    CallFormat(
        "glm4",
        signs=("<|observation|>", "metadata", "tools"),
        heads=("{name}\n", "<|assistant|>{name}\n"),
        separator="<|assistant|>",
    ),
    LLAMA,
)
_REASONING_FORMATS = (
    ReasoningFormat("harmony", "<|channel|>analysis<|message|>", "<|end|>"),
    ReasoningFormat("gemma4", "<|channel>thought", "<channel|>"),
    ReasoningFormat("mistral", "[THINK]", "[/THINK]"),
    ReasoningFormat("seed_oss", "<seed:think>", "</seed:think>"),
    ReasoningFormat("apriel", "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    ReasoningFormat("think", "<think>", "</think>"),
)
CALL_FORMATS = {it.name: it for it in _CALL_FORMATS}
REASONING_FORMATS = {it.name: it for it in _REASONING_FORMATS}


def candidate_formats(template: str) -> list[CallFormat]:
    """Lists the formats of calls that a chat template's source may use, the likeliest first."""
    return [it for it in _CALL_FORMATS if all(sign in template for sign in it.signs)]


def reasoning_format_of(template: str) -> ReasoningFormat | None:
    """Recognises the markers of reasoning from a chat template's source."""
    found = next((it for it in _REASONING_FORMATS if it.opening in template), None)
    # Some templates mention only the closing tag, at which they cut earlier turns.
    return found or (REASONING_FORMATS["think"] if "</think>" in template else None)
