"""However a reply is cut into pieces, its reasoning, text and calls come out the same."""

import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.gateway.parsers.scanner import Scanner
from octavo.gateway.parsers.value_types import parameter_types
from octavo_api.reply_formats import CALL_FORMATS, parts_of
from octavo_api.v1.response_pb2 import (
    REASONING_STATE_CLOSED,
    REASONING_STATE_MAY_OPEN,
    REASONING_STATE_OPEN,
)
from tests.support.reply_templates import (
    CALLS,
    SPECIAL_TOKENS,
    TEMPLATES,
    THOUGHT,
    as_json,
    format_of,
    parse,
    render_reply,
)

FORMATS = {name: format_of(source) for name, source in TEMPLATES.items()}
CALL = '{"name": "f", "arguments": {"a": "}\\""}}'
FOUND = ("f", '{"a": "}\\""}')
each_format = pytest.mark.parametrize("name", CALL_FORMATS)


def read(name, text, start=REASONING_STATE_MAY_OPEN, **options):
    """Parses a text whole and a character at a time, which must give the same."""
    options = {"tools": {"f": {}}} | options
    whole = parse(FORMATS[name], [text], start, **options)
    assert parse(FORMATS[name], text, start, **options) == whole
    return whole


@each_format
@pytest.mark.parametrize("special", [(), SPECIAL_TOKENS], ids=["spelt", "special"])
def test_what_a_template_writes_parses_back_wherever_it_is_split(name, special):
    form, (_, reply) = FORMATS[name], render_reply(TEMPLATES[name], CALLS)
    assert form.calls.name == name
    whole = parse(form, [reply], special=special)
    assert as_json(whole.calls) == as_json(CALLS)
    assert (whole.reasoning, whole.text, whole.reason) == (THOUGHT, "", "tool_calls")
    assert parse(form, reply, special=special) == whole
    for at in range(0, len(reply), 5):
        assert parse(form, [reply[:at], reply[at:]], special=special) == whole


@each_format
def test_a_reply_that_is_cut_short_shows_no_special_token_and_no_false_call(name):
    reply = render_reply(TEMPLATES[name], CALLS[:1])[1]
    for end in range(0, len(reply), 2):
        found = parse(FORMATS[name], [reply[:end]], special=SPECIAL_TOKENS)
        assert not any(token in found.text + found.reasoning for token in SPECIAL_TOKENS)
        assert found.reason == "stop" or as_json(found.calls) == as_json(CALLS[:1])


@each_format
def test_a_string_is_passed_on_before_it_ends(name):
    reply = render_reply(TEMPLATES[name], CALLS[:1])[1]
    found = parse(FORMATS[name], [reply[: reply.index(" < b")]], reason="length")
    assert found.calls[0][1].endswith('"  if a') and found.reason == "length"


@pytest.mark.parametrize(
    ("text", "rest", "calls"),
    [
        (f"<tool_call>{CALL}</tool_call>", "", [FOUND]),
        (f"A\n<tool_call>\n{CALL}\n</tool_call>\nB", "A\nB", [FOUND]),
        (f"<tool_call>{CALL}", "", [FOUND]),
        (f"<<tool_call>{CALL}</tool_c", "<", [FOUND]),
        ('<tool_call>{"arguments": {"a": 1}, "name": "g"}</tool_call>', "", [("g", '{"a": 1}')]),
        ('<tool_call>{"name": "f"}</tool_call>', "", [("f", "{}")]),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [("f", '{"a": 1}')]),
        ('<tool_call>{"name": "f", "arguments": {"a', "", [("f", '{"a')]),
        ('A <tool_call>{"name": "f", "argu', "A ", []),
        (f"<tool_call>{CALL[:-1]}</tool_call><tool_call>{CALL}</tool_call>.", ".", [FOUND] * 2),
        (f'<tool_call>{{"name": <tool_call>{CALL}', '<tool_call>{"name":', [FOUND]),
        (
            '<tool_call>{"name": "f", "arguments": {"a": "</tool_call>"}}</tool_call>',
            "",
            [("f", '{"a": "</tool_call>"}')],
        ),
        ("<tool_call>not JSON</tool_call>", None, []),
        ('<tool_call>{"name": 1}</tool_call>', None, []),
        ('<tool_call>{"name": "\\ud800"}', None, []),
        ("a < b <tool", None, []),
        (CALL, None, []),
    ],
)
def test_tagged_calls(text, rest, calls):
    found = read("hermes", text)
    assert (found.text, found.calls) == (text if rest is None else rest, calls)


@pytest.mark.parametrize(
    ("text", "rest", "calls"),
    [
        (CALL, "", [FOUND]),
        (f" [{CALL}, {CALL}]\n", "", [FOUND, FOUND]),
        (f"Look.<|python_tag|>{CALL}", "Look.", [FOUND]),
        ("<|python_tag|>print(1)", "print(1)", []),
        ('{"type": "function", "name": "f", "parameters": {}}', "", [("f", "{}")]),
        ('{"name": "other", "parameters": {}}', None, []),
        ('{"name": "f", "age": 3}', None, []),
        ('{"name": "f"}', None, []),
        ("[1, 2]", None, []),
        (f"Say {CALL}", None, []),
    ],
)
def test_bare_calls(text, rest, calls):
    found = read("llama", text, special=SPECIAL_TOKENS)
    assert (found.text, found.calls) == (text if rest is None else rest, calls)


@pytest.mark.parametrize(
    ("start", "text", "parts"),
    [
        (REASONING_STATE_MAY_OPEN, "\n<think> a </b </think>\n\nc <think>", ("a </b", "c <think>")),
        (REASONING_STATE_MAY_OPEN, "<think>\n\n</think>\n\nc ", ("", "c ")),
        (REASONING_STATE_MAY_OPEN, "<think>a</thi", ("a</thi", "")),
        (REASONING_STATE_MAY_OPEN, " <thin", ("", " <thin")),
        (REASONING_STATE_MAY_OPEN, "a</think>b", ("", "a</think>b")),
        (REASONING_STATE_OPEN, "a</think>b", ("a", "b")),
        (REASONING_STATE_CLOSED, "<think>a", ("", "<think>a")),
    ],
)
@pytest.mark.parametrize("tools", [{}, {"f": {}}], ids=["plain", "tools"])
def test_reasoning(start, text, parts, tools):
    found = read("hermes", text, start, tools=tools)
    assert (found.reasoning, found.text) == parts


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm45", "kimi_k2", "minimax_m2"])
@pytest.mark.parametrize("special", [(), SPECIAL_TOKENS], ids=["spelt", "special"])
def test_a_call_in_reasoning_counts_only_if_the_model_ends_its_reply_there(name, special):
    def read_open(rest, reason="stop"):
        return read(name, f"Hm\n{call}{rest}", REASONING_STATE_OPEN, special=special, reason=reason)

    call = CALL_FORMATS[name].write([("f", {"a": "b"})])
    found = read_open("")
    assert (found.reasoning, found.text, found.calls) == ("Hm", "", [("f", '{"a": "b"}')])
    assert found.reason == "tool_calls"
    for draft, text in ((read_open("No.</think>Yes"), "Yes"), (read_open("No.", "length"), "")):
        assert (draft.text, draft.calls) == (text, []) and draft.reasoning.endswith("No.")
        assert special or draft.reasoning == f"Hm\n{call}No."


@pytest.mark.parametrize(
    ("rest", "text", "calls"),
    [
        ("<|channel|>final<|message|>Yes", "Yes", []),
        ("<|channel|>fin", "", []),
        ("<|channel|>final <|constrain|>json<|message|>{}", "{}", []),
        (" to=functions.f<|channel|>commentary json<|message|>{}", "", [("f", "{}")]),
        ("<|channel|>analysis to=functions.f code<|message|>{}", "", [("f", "{}")]),
        (
            "<|channel|>commentary<|message|>Wait<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.f<|message|>{}",
            "Wait",
            [("f", "{}")],
        ),
    ],
)
def test_harmony_frames_reach_no_client(rest, text, calls):
    thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    found = read("harmony", thought * 2 + rest, special=SPECIAL_TOKENS)
    assert (found.reasoning, found.text, found.calls) == ("HmHm", text, calls)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "three", "three"),
        ({"type": "number"}, "NaN", "NaN"),
        (
            {"type": "array"},
            '["</parameter>", "\\"</parameter>"]',
            ["</parameter>", '"</parameter>'],
        ),
        ({"type": "array"}, "['\"']", ['"']),
        ({"type": "boolean"}, "False", False),
        ({"type": "object"}, "{'a': [None, True]}", {"a": [None, True]}),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/$defs/id"}, "12", "12"),
        ({"enum": [1, 2]}, "2", 2),
        ({}, "[1]", [1]),
        ({}, "a b", "a b"),
    ],
)
def test_arguments_get_the_types_of_the_schema(schema, written, value):
    tools = {"f": {"properties": {"a": schema}, "$defs": {"id": {"type": "string"}}}}
    text = f"<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>"
    assert as_json(read("qwen3_coder", text, tools=tools).calls) == as_json([("f", {"a": value})])


def test_a_schema_that_refers_to_itself_is_read_once():
    class Counting(dict):
        num_reads = 0

        def get(self, key):
            self.num_reads += 1
            return super().get(key)

    properties = {str(index): {"$ref": "#"} for index in range(100)}
    schema = Counting(anyOf=[{"$ref": "#"} for _ in range(30)], properties=properties)
    assert parameter_types(schema) == dict.fromkeys(properties, frozenset({"object"}))
    assert schema.num_reads < 20


def test_the_strings_of_a_call_are_mended_and_other_text_is_not():
    written = '{"a": "x\n\ty it\\\'s \\\\ \\u00e9"}'
    ((_, arguments),) = read("llama", f'{{"name": "f", "parameters": {written}}}').calls
    assert json.loads(arguments) == {"a": "x\n\ty it's \\ é"}
    ambiguous = r'{"a": "C:\dir\new"}'
    assert read("llama", f'{{"name": "f", "parameters": {ambiguous}}}').calls == [("f", ambiguous)]
    assert read("llama", text := f'{{"name": "g", "parameters": {written}}}').text == text


def test_a_quoted_number_in_json_gets_its_type_too():
    tools = {"f": {"properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}}
    text = json.dumps({"name": "f", "parameters": {"b": "1", "a": "2", "c": {"a": "3"}}})
    assert read("llama", text, tools=tools).calls == [("f", '{"b": "1", "a": 2, "c": {"a": "3"}}')]


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("{{ messages }}", "hermes"),
        ("{{ tools }} <invoke_it>", None),
        (TEMPLATES["hermes"].replace("<tool_call>", "<tool_call><invoke>"), None),
    ],
    ids=["no tools", "unknown", "only the tag is known"],
)
def test_a_template_without_a_known_format(template, name):
    assert format_of(template).calls == CALL_FORMATS.get(name)


def test_an_unknown_format_is_read_by_the_checkpoints_response_template():
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {
        "thinking": {"open": "<|muse|>", "close": "<|done|>"},
        "tool_calls": {
            "open_pattern": r"<\|do\|>(?P<name>\w+)\n",
            "close": "<|did|>",
            "content": "kv-lines",
            "repeats": True,
            "transform": call,
        },
        "content": {},
    }
    form = format_of("{{ tools }}", json.dumps({"start_anchor": "x", "fields": fields}))
    reply = "Hm<|done|>Wait<|did|><|do|>get_weather\ncode: 7\ncount: 7<|did|>"
    special = ["<|muse|>", "<|done|>", "<|do|>", "<|did|>"]
    found = parse(form, [reply], REASONING_STATE_OPEN, special=special)
    assert (found.reasoning, found.text, found.reason) == ("Hm", "Wait", "tool_calls")
    assert found.calls == [("get_weather", '{"code": "7", "count": 7}')]


@settings(max_examples=400, database=None, deadline=None)
@given(st.sampled_from(list(FORMATS)), st.booleans(), st.data())
def test_cuts_change_nothing_in_any_mix_of_markers(name, has_special, data):
    form = FORMATS[name]
    patterns = [*form.calls.patterns, *form.calls.lax_heads, *form.calls.framing]
    filled = [it.format(name="f", key="a", id=1, is_string="true", label="") for it in patterns]
    fragments = [*filled, *(part for it in filled for part in parts_of(it))]
    fragments += [form.reasoning.opening, form.reasoning.closing, CALL, '{"name": ', *'{}[]:;"\\<x']
    text = "".join(data.draw(st.lists(st.sampled_from(fragments), max_size=12)))
    read(name, text, special=SPECIAL_TOKENS if has_special else ())


def count_characters_scanned(name, pieces):
    """Adds up the unread text that the parser has each time that it looks for a pattern."""
    total = 0

    def note(frame, event, _):
        nonlocal total
        if event == "call" and frame.f_code is Scanner.add.__code__:
            scanner = frame.f_locals["self"]
            total += 1 + len(scanner._text) - scanner._position

    sys.setprofile(note)
    try:
        parse(FORMATS[name], pieces)
    finally:
        sys.setprofile(None)
    return total


@pytest.mark.parametrize(
    ("name", "start", "piece"),
    [
        ("hermes", "", "    "),
        ("hermes", "<think>a", "    "),
        ("hermes", "<tool_call>", "\n   "),
        ("hermes", '<tool_call>{"arguments": {"a": "', "text"),
        ("llama", "[", "    "),
        ("glm4", "", "name"),
        ("qwen3_coder", "<function=get_weather><parameter=place>", "\n</p"),
        ("gemma4", "<|tool_call>call:get{", "key "),
        ("harmony", "<|channel|>", "word"),
    ],
)
def test_text_that_is_held_back_is_not_scanned_again_and_again(name, start, piece):
    short, long = (count_characters_scanned(name, [start, *[piece] * n]) for n in (500, 1000))
    assert long < 2.2 * short
