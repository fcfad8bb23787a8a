"""A small chat template in each format of tool calls, and ways to read and check replies."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars.)

import json
from itertools import takewhile
from types import SimpleNamespace

from llguidance import LLMatcher

from gpu_worker.guided.lark import to_lark
from gpu_worker.guided.trial import build_parser
from gpu_worker.guided.vocabulary import build_tokenizer
from octavo.gateway.parsers.events import Finish, Reasoning, Text, ToolCallStart
from octavo.gateway.parsers.reply_format import ReplyFormat, parser_factory
from octavo.gateway.parsers.value_types import parameter_types
from octavo_api.v1 import response_pb2 as pb
from scheduler_service.model.chat_template import ChatTemplate
from scheduler_service.model.control_tokens import ControlTokens
from scheduler_service.model.jinja_sandbox import SandboxedTemplate

PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "description": "A number, kept as text"},
        "count": {"type": "integer", "description": "How many", "minimum": 0},
        "exact": {"type": "boolean", "description": "Whether to round"},
        "note": {"type": "string", "description": "Any text"},
        "place": {
            "type": "object",
            "description": "Where",
            "properties": {
                "levels": {"type": "array", "items": {"type": "number"}, "description": "Floors"},
                "town": {"type": "string", "description": "Its name"},
            },
            "required": ["levels", "town"],
            "additionalProperties": False,
        },
        "unit": {"type": "string", "description": "Which scale", "enum": ["C", "F"]},
    },
    "required": ["code", "count"],
    "additionalProperties": False,
}
ARGUMENTS = {
    "code": "007",
    "count": 3,
    "exact": True,
    "note": '  if a < b: say("é", \'\\n\')\n\t{"x": [1]} 😀',
    "place": {"levels": [1, 2.5], "town": "42"},
    "unit": "C",
}
TOOLS = {"get_weather": PARAMETERS, "get": {"type": "object", "properties": {}}}
CALLS = [("get_weather", ARGUMENTS), ("get", {})]
THOUGHT = "It needs a look."

_FRAME = """
{%- macro plain(value) %}{{ value if value is string else value | tojson }}{% endmacro %}
{%- macro gemma(value) %}{% if value is string %}<|"|>{{ value }}<|"|>
{%- elif value is mapping %}{{ '{' }}{% for key, it in value | dictsort %}
{{- ',' * (not loop.first) }}{{ key }}:{{ gemma(it) }}{% endfor %}{{ '}' }}
{%- elif value is sequence %}[{% for it in value %}{{ ',' * (not loop.first) }}{{ gemma(it) }}
{%- endfor %}]{% else %}{{ value | tojson }}{% endif %}{% endmacro %}
{%- for tool in tools or [] %}(tool {{ tool.function.name }}){% endfor %}
{%- for message in messages %}({{ message.role }})
{%- if message.reasoning_content %}REASONING{% endif %}{{ message.content }}
{%- for call in message.tool_calls %}
{%- set name, arguments = call.function.name, call.function.arguments %}
{{- OPENING if loop.first else SEPARATOR }}BODY{{ CLOSING if loop.last else '' }}
{%- endfor %}{% endfor %}{% if add_generation_prompt %}(assistant){% endif %}"""
_OBJECT = '{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}'
_JSON = "{{ arguments | tojson }}"


def _template(call, opening="", separator="", closing="", think=("<think>", "</think>"), note=""):
    source = _FRAME.replace("REASONING", "{{ message.reasoning_content }}".join(think))
    for name, text in (("OPENING", opening), ("SEPARATOR", separator), ("CLOSING", closing)):
        source = source.replace(name, repr(text))
    # Jinja would drop a line break that follows a block's tag.
    return f"{{# {note} #}}" + source.replace("BODY", call.replace("\n", "{{ '\\n' }}"), 1)


def _each(argument):
    return "{% for key, value in arguments.items() %}" + argument + "{% endfor %}"


def _dsml(section):
    argument = (
        '<｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">'
        "{{ plain(value) }}</｜DSML｜parameter>\n"
    )
    call = f'<｜DSML｜invoke name="{{{{ name }}}}">\n{_each(argument)}</｜DSML｜invoke>\n'
    return _template(call, f"\n\n<｜DSML｜{section}>\n", "", f"</｜DSML｜{section}>")


def _deepseek(call):
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return _template(call, "<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>")


TEMPLATES = {
    "hermes": _template(f"<tool_call>\n{_OBJECT}\n</tool_call>", separator="\n"),
    "llama": _template(_OBJECT.replace('"arguments"', '"parameters"'), "", "; ", note="ipython"),
    "mistral": _template(_OBJECT, "[TOOL_CALLS][", ", ", "]"),
    "mistral_v11": _template("[TOOL_CALLS]{{ name }}[ARGS]" + _JSON, think=("[THINK]", "[/THINK]")),
    "nemotron": _template(_OBJECT, "<TOOLCALL>[", ", ", "]</TOOLCALL>"),
    "apriel": _template(_OBJECT, "<tool_calls>[", ", ", "]</tool_calls>"),
    "functionary": _template("<function={{ name }}>" + _JSON + "</function>"),
    "glm4": _template("{{ name }}\n" + _JSON, "", "<|assistant|>", note="<|observation|> metadata"),
    "glm45": _template(
        "\n<tool_call>{{ name }}\n"
        + _each("<arg_key>{{ key }}</arg_key>\n<arg_value>{{ plain(value) }}</arg_value>\n")
        + "</tool_call>"
    ),
    "qwen3_coder": _template(
        "<tool_call>\n<function={{ name }}>\n"
        + _each(
            "<parameter={{ key }}>\n{{ value | tojson if value is mapping else value }}\n"
            "</parameter>\n"
        )
        + "</function>\n</tool_call>",
        separator="\n",
    ),
    "seed_oss": _template(
        "<seed:tool_call>\n<function={{ name }}>\n"
        + _each("<parameter={{ key }}>{{ plain(value) }}</parameter>\n")
        + "</function>\n</seed:tool_call>",
        think=("<seed:think>", "</seed:think>"),
    ),
    "minimax_m2": _template(
        '<invoke name="{{ name }}">\n'
        + _each('<parameter name="{{ key }}">{{ plain(value) }}</parameter>\n')
        + "</invoke>\n",
        opening="<minimax:tool_call>\n",
        closing="</minimax:tool_call>",
    ),
    "deepseek_v3": _deepseek("function<｜tool▁sep｜>{{ name }}\n```json\n" + _JSON + "\n```"),
    "deepseek_v31": _deepseek("{{ name }}<｜tool▁sep｜>" + _JSON),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "kimi_k2": _template(
        "<|tool_call_begin|>functions.{{ name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        + f"{_JSON}<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
    "gemma4": _template(
        "<|tool_call>call:{{ name }}{{ gemma(arguments) }}<tool_call|>",
        think=("<|channel>thought\n", "\n<channel|>"),
    ),
    "harmony": _template(
        "<|channel|>commentary to=functions.{{ name }} <|constrain|>json<|message|>" + _JSON,
        separator="<|end|><|start|>assistant",
        think=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    ),
}
# A tokenizer may have any of these as special tokens, or spell them with ordinary ones.
SPECIAL_TOKENS = frozenset(
    """<think> </think> <tool_call> </tool_call> <|python_tag|> [TOOL_CALLS] [ARGS] [CALL_ID]
    [THINK] [/THINK] <|assistant|> <arg_key> </arg_key> <arg_value> </arg_value> <seed:tool_call>
    </seed:tool_call> <minimax:tool_call> </minimax:tool_call> ｜DSML｜ <｜tool▁calls▁begin｜>
    <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>
    <|tool_call_begin|> <|tool_call_end|>
    <|tool_call_argument_begin|> <|tool_calls_section_begin|>
    <|tool_calls_section_end|> <|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|channel|>
    <|message|> <|constrain|> <|start|> <|end|>""".split()  # noqa: SIM905
)


def format_of(source, response_template=""):
    """Recognises a template's formats, as the scheduler and the gateway do between them."""
    variables = {"bos_token": "<s>", "eos_token": "</s>"}
    calls = ChatTemplate(source, variables, ControlTokens([], [], "")).call_format
    return ReplyFormat.of(source, calls.name if calls else "", "auto", response_template)


def render_reply(source, calls, reasoning=THOUGHT):
    """Returns the prompt for a question, and what the template writes after it for these calls."""
    template = SandboxedTemplate(source)
    tools = [
        {"type": "function", "function": {"name": name, "description": "A tool", "parameters": it}}
        for name, it in TOOLS.items()
    ]

    def render(messages, add_generation_prompt):
        variables = {"bos_token": "<s>", "eos_token": "</s>", "tools": tools, "messages": messages}
        return template.render(
            variables | {"add_generation_prompt": add_generation_prompt}, 1 << 26
        )

    def answer(encode):
        functions = [{"name": name, "arguments": encode(arguments)} for name, arguments in calls]
        listed = [
            {"id": f"call0000{index}", "type": "function", "function": function}
            for index, function in enumerate(functions)
        ]
        thoughts = {"reasoning_content": reasoning, "thinking": reasoning} if reasoning else {}
        return {"role": "assistant", "content": "", "tool_calls": listed, **thoughts}

    question = {"role": "user", "content": "Is it warm?"}
    try:
        whole = render([question, answer(dict)], False)
    except TypeError:  # Some templates take the arguments only as JSON text.
        whole = render([question, answer(lambda it: json.dumps(it, ensure_ascii=False))], False)
    prompt = render([question], True)
    if not whole.startswith(prompt):
        # A template may write an earlier turn without the reasoning tags that open a new one.
        prompt = "".join(
            a for a, _ in takewhile(lambda it: it[0] == it[1], zip(prompt, whole, strict=False))
        )
        prompt = prompt[: prompt.rfind("<")] if prompt.rfind("<") > prompt.rfind(">") else prompt
    return prompt, whole[len(prompt) :]


def parse(form, pieces, start=pb.REASONING_STATE_MAY_OPEN, tools=TOOLS, special=(), reason="stop"):
    """Feeds the pieces to a parser of a ReplyFormat, and joins its events."""
    calls = form.calls or form.declared
    new_parser, _ = parser_factory(calls, form.reasoning, bool(tools), frozenset(special))
    parser = new_parser({name: parameter_types(it) for name, it in tools.items()}, start)
    events = [event for piece in pieces for event in parser.feed(piece)]
    *events, finish = events + parser.feed("", reason)
    assert isinstance(finish, Finish)
    texts, calls = {Text: [], Reasoning: []}, []
    for event in events:
        if isinstance(event, ToolCallStart):
            assert event.index == len(calls)
            calls.append((event.name, []))
        else:
            assert event.text and getattr(event, "index", len(calls) - 1) == len(calls) - 1
            (texts[type(event)] if type(event) in texts else calls[-1][1]).append(event.text)
    return SimpleNamespace(
        text="".join(texts[Text]),
        reasoning="".join(texts[Reasoning]),
        calls=[(name, "".join(pieces)) for name, pieces in calls],
        reason=finish.reason,
    )


def as_json(calls):
    """Spells calls so that comparing them also compares types, which tells True from 1."""
    loaded = ((name, json.loads(it) if isinstance(it, str) else it) for name, it in calls)
    return [(name, json.dumps(arguments, sort_keys=True)) for name, arguments in loaded]


class ByteVocabulary:
    """Has a token for each byte, then an end token, and then the given special tokens."""

    def __init__(self, special=()):
        self.special_ids = {name: 257 + index for index, name in enumerate(sorted(special))}
        self.texts = [*(bytes([it]) for it in range(256)), b"", *map(str.encode, self.special_ids)]
        self.tokenizer = build_tokenizer(self.texts[:256] + [b""] * (1 + len(special)))

    def encode(self, text):
        token_ids, position = [], 0
        while position < len(text):
            name = next((it for it in self.special_ids if text.startswith(it, position)), None)
            token_ids += [self.special_ids[name]] if name else text[position].encode()
            position += len(name or " ")
        return token_ids

    def compile(self, guide) -> LLMatcher:
        return build_parser(self.tokenizer, to_lark(guide, self.special_ids))

    def accepts(self, matcher, text):
        matcher, token_ids = matcher.deep_copy(), self.encode(text)
        return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()
