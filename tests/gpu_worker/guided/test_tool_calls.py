"""The grammars of tool calls, run by llguidance and read back by the gateway's parser."""

import json
import random

import jsonschema
import numpy as np
import pytest

from gpu_worker.guided.errors import GuideError
from octavo_api.reply_formats import CALL_FORMATS, reasoning_format_of
from octavo_api.v1.request_pb2 import Guide, Preamble, ToolCalls
from tests.support.reply_templates import (
    ARGUMENTS,
    CALLS,
    SPECIAL_TOKENS,
    TEMPLATES,
    TOOLS,
    ByteVocabulary,
    format_of,
    parse,
    render_reply,
)

END = 256
VOCABULARIES = {"spelt": ByteVocabulary(), "special": ByteVocabulary(SPECIAL_TOKENS)}
RICH = {
    "type": "object",
    "properties": {
        "day": {"type": "string", "format": "date"},
        "id": {"type": "string", "pattern": "^[a-c]{2}$|^x", "maxLength": 4},
        "maybe": {"anyOf": [{"type": "string", "minLength": 2, "maxLength": 3}, {"type": "null"}]},
        "mixed": {"type": ["string", "integer"], "maxLength": 2, "minimum": 5, "maximum": 9},
        "pair": {"type": "array", "items": {"enum": ["a", 1, None]}, "minItems": 2, "maxItems": 3},
        "tree": {"$ref": "#/$defs/tree"},
    },
    "required": ["day", "id", "mixed", "tree"],
    "additionalProperties": False,
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {"left": {"$ref": "#/$defs/tree"}, "on": {"type": "boolean"}},
            "additionalProperties": False,
        }
    },
}
each_format = pytest.mark.parametrize("name", CALL_FORMATS)


@pytest.fixture(params=VOCABULARIES)
def vocabulary(request):
    return VOCABULARIES[request.param]


def guide_of(name, tools=TOOLS, is_required=False, is_parallel=True, **kind):
    reasoning = reasoning_format_of(TEMPLATES[name])
    listed = [{"name": key, "parameters": it and json.dumps(it)} for key, it in tools.items()]
    calls = ToolCalls(format=name, tools=listed, is_required=is_required, is_parallel=is_parallel)
    preamble = Preamble(opening=reasoning.opening, closing=reasoning.closing)
    return Guide(tool_calls=calls, preamble=preamble, **kind)


def written(name, calls, **options):
    return render_reply(TEMPLATES[name], calls, **options)[1]


def sample(vocabulary, matcher, seed):
    """Follows the masks at random, with a liking for the tokens that close things."""
    rng, matcher, output = random.Random(seed), matcher.deep_copy(), b""
    for _ in range(3000):
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(bits).tolist()
        assert allowed and not matcher.is_error(), output
        if (token_id := rng.choice(allowed)) == END:
            return output.decode()
        if len(allowed) > 100:
            # A raw string ends only where its closing marker is spelt in full.
            closings = ['"', '<|"|>', "</arg_value>", "</parameter>", "</｜DSML｜parameter>"]  # noqa: RUF001
            token_ids = vocabulary.encode(rng.choice([*closings, "\n", "7", "x", "null"]))
            token_ids = token_ids[: matcher.validate_tokens(token_ids)] or [token_id]
        else:
            token_ids = [token_id]
        matcher.consume_tokens(token_ids)
        output += b"".join(vocabulary.texts[it] for it in token_ids)
    raise AssertionError(f"the output did not end: {output}")


@each_format
@pytest.mark.parametrize("mode", ["required", "auto", "answer"])
def test_a_grammar_takes_the_templates_own_calls_and_no_wrong_one(name, vocabulary, mode):
    kind = {"json_schema": '{"type": "object", "required": ["a"]}'} if mode == "answer" else {}
    matcher = vocabulary.compile(guide_of(name, is_required=mode == "required", **kind))
    calls = CALLS[:1] if CALL_FORMATS[name].separator is None else CALLS
    assert vocabulary.accepts(matcher, written(name, calls))
    assert vocabulary.accepts(matcher, written(name, calls, reasoning="").lstrip())
    for wrong in ({"count": -1}, {"unit": "K"}, {"other": 1}, {"place": {"town": "A"}}):
        assert not vocabulary.accepts(matcher, written(name, [("get_weather", ARGUMENTS | wrong)]))
    assert not vocabulary.accepts(matcher, written(name, [("get_weather", {"code": "1"})]))
    opening = CALL_FORMATS[name].text_opening
    assert vocabulary.accepts(matcher, opening + "It is a < b.") == (mode == "auto")
    if mode != "auto":
        assert vocabulary.accepts(matcher, opening + '{"a": 1}') == (mode == "answer")


@each_format
def test_a_second_call_needs_parallel_calls(name, vocabulary):
    matcher = vocabulary.compile(guide_of(name, is_required=True, is_parallel=False))
    assert vocabulary.accepts(matcher, written(name, CALLS[:1]))
    assert not vocabulary.accepts(matcher, written(name, CALLS))


@each_format
def test_a_tool_that_is_not_strict_takes_any_arguments(name, vocabulary):
    matcher = vocabulary.compile(guide_of(name, {"get_weather": "", "get": TOOLS["get"]}))
    assert vocabulary.accepts(matcher, written(name, CALLS[:1]))


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "deepseek_v32", "mistral_v11", "gemma4"])
def test_text_may_lead_up_to_a_strict_call(name, vocabulary):
    matcher = vocabulary.compile(guide_of(name))
    call = written(name, CALLS[:1], reasoning="")
    assert vocabulary.accepts(matcher, f"Let me <look> [it] up.\n{call}")
    assert not vocabulary.accepts(matcher, "Let me look.\n" + call.replace("get_weather", "other"))


@each_format
def test_whatever_a_grammar_allows_parses_to_valid_calls(name, vocabulary):
    guide = guide_of(name, {"f": RICH}, is_required=True, is_parallel=False)
    guide.ClearField("preamble")
    matcher, form = vocabulary.compile(guide), format_of(TEMPLATES[name])
    for seed in range(4):
        reply = sample(vocabulary, matcher, seed)
        found = parse(form, [reply], tools={"f": RICH}, special=vocabulary.special_ids)
        assert (found.text, found.reason, len(found.calls)) == ("", "tool_calls", 1), reply
        checker = jsonschema.FormatChecker()
        jsonschema.validate(json.loads(found.calls[0][1]), RICH, format_checker=checker)


def test_a_long_bounded_string_can_come_close_to_its_closing_tag(vocabulary):
    schema = {"properties": {"a": {"type": "string", "minLength": 1, "maxLength": 4000}}}
    matcher = vocabulary.compile(guide_of("qwen3_coder", {"f": schema}, is_required=True))
    for token_id in vocabulary.encode(written("qwen3_coder", [("f", {"a": "</parameter"})])):
        assert matcher.compute_bitmask()[token_id // 8] >> token_id % 8 & 1, matcher.get_error()
        matcher.consume_token(token_id)
    assert matcher.is_accepting()


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        ({"type": "object", "minProperties": 1}, "the tool f: .*'minProperties'"),
        ({"type": "object", "properties": {"a>b": {}}}, "cannot have the key 'a>b'"),
        ({"$ref": "#"}, "refers to itself"),
    ],
)
def test_what_tags_cannot_express_is_refused_by_name(schema, problem):
    with pytest.raises(GuideError, match=problem):
        VOCABULARIES["spelt"].compile(guide_of("qwen3_coder", {"f": schema}))
