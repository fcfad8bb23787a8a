"""Tools, reasoning and structured output, through the openai package."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support.scripted_chat import OSLO, PARIS, SCRIPTS, THOUGHT

ASKED = [{"role": "user", "content": "Hi"}]
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Paris", "Rome"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]
WEATHER = {"type": "function", "function": {"name": "weather"}}


class Verdict(pydantic.BaseModel):
    answer: Literal["yes", "no"]
    is_sure: bool


def request(cue, extra=None, **options):
    body = {"chat_template_kwargs": cue if isinstance(cue, dict) else {"cue": cue}, **(extra or {})}
    return {"model": "actor", "messages": ASKED, "max_tokens": 400, "extra_body": body} | options


@pytest.fixture(params=["whole", "streamed"])
def ask(request):
    """Returns the one choice. The package itself joins a stream's chunks."""

    def ask(client, options):
        if request.param == "whole":
            return client.chat.completions.create(**options).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(stream=True, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0]

    return ask


def calls(choice):
    found = choice.message.tool_calls or []
    assert len({call.id for call in found}) == len(found)
    return [(call.function.name, json.loads(call.function.arguments)) for call in found]


def test_hermes_calls_are_parted_from_the_text(ask, client):
    choice = ask(client, request("hermes", tools=TOOLS))
    assert calls(choice) == [("weather", PARIS), ("weather", OSLO)]
    assert (choice.message.content, choice.finish_reason) == ("Let me look.", "tool_calls")


def test_llama_calls_are_parsed(ask, strict_client):
    choice = ask(strict_client, request("llama", tools=TOOLS))
    assert calls(choice) == [("weather", PARIS), ("weather", OSLO)]
    assert not choice.message.content and choice.finish_reason == "tool_calls"


def test_json_that_is_no_call_stays_text(ask, strict_client):
    choice = ask(strict_client, request("json", tools=TOOLS))
    assert (choice.message.content, choice.finish_reason) == (SCRIPTS["json"], "stop")


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_without_tools_a_call_is_text(ask, client, options):
    choice = ask(client, request("hermes", **options))
    assert (choice.message.content, calls(choice)) == (SCRIPTS["hermes"], [])


def test_parallel_calls_can_be_turned_off(ask, client):
    choice = ask(client, request("hermes", tools=TOOLS, parallel_tool_calls=False))
    assert calls(choice) == [("weather", PARIS)]


def test_arguments_are_sent_before_their_call_ends(stage, client):
    text = SCRIPTS["hermes"]
    whole = client.chat.completions.create(**request("hermes", {"return_token_ids": True}))
    ids = whole.choices[0].token_ids
    count = next(n for n in range(len(ids)) if '"Pa' in stage.tokenizer.decode(ids[:n]))
    assert text.startswith(so_far := stage.tokenizer.decode(ids[:count])) and "}" not in so_far
    # The first step ends the prompt and gives the first token.
    with stage.rig.hold(after_steps=count):
        chunks = client.chat.completions.create(stream=True, **request("hermes", tools=TOOLS))
        arguments = ""
        while "Pa" not in arguments:
            for call in next(chunks).choices[0].delta.tool_calls or []:
                arguments += call.function.arguments
        assert so_far.endswith(arguments)
    assert list(chunks)[-1].choices[0].finish_reason == "tool_calls"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"max_tokens": 3}, "length"),
        ({"stop": "city"}, "stop"),
    ],
)
def test_a_call_that_is_cut_short_says_so(client, options, reason):
    options = request("plain", tools=TOOLS, tool_choice=WEATHER, seed=0, **options)
    (choice,) = client.chat.completions.create(**options).choices
    assert (choice.finish_reason, choice.message.content or "") == (reason, "")


@pytest.mark.parametrize("tool_choice", ["required", WEATHER], ids=["required", "named"])
@pytest.mark.parametrize("seed", range(3))
def test_a_required_call_keeps_to_its_schema(ask, client, tool_choice, seed):
    choice = ask(client, request("plain", tools=TOOLS, tool_choice=tool_choice, seed=seed))
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    for name, arguments in calls(choice):
        jsonschema.validate(arguments, {"weather": CITY, "now": {"const": {}}}[name])
    assert tool_choice == "required" or [name for name, _ in calls(choice)] == ["weather"]


@pytest.mark.parametrize("is_strict", [False, True])
def test_under_auto_only_a_strict_tool_is_held_to_its_schema(client, is_strict):
    tool = {"name": "weather", "parameters": CITY, "strict": is_strict}
    options = request("hermes", tools=[{"type": "function", "function": tool}], seed=0)
    (choice,) = client.chat.completions.create(**options).choices
    assert choice.message.content == "Let me look." and calls(choice)[0] == ("weather", PARIS)
    validator = jsonschema.Draft202012Validator(CITY)
    assert all(validator.is_valid(arguments) for _, arguments in calls(choice)) == is_strict


def test_a_required_call_is_in_the_models_own_format(stage, client):
    options = request("plain", {"return_token_ids": True}, tools=TOOLS, tool_choice=WEATHER, seed=0)
    (choice,) = client.chat.completions.create(**options).choices
    assert "<tool_call>" in stage.tokenizer.decode(choice.token_ids) and calls(choice)


def test_only_allowed_tools_are_called_or_offered(stage, ask, client):
    def allowing(mode, name="now"):
        tools = [{"type": "function", "function": {"name": name}}]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
        return request("plain", {"return_token_ids": True}, tools=TOOLS, tool_choice=choice, seed=0)

    assert {name for name, _ in calls(ask(client, allowing("required")))} == {"now"}
    (choice,) = client.chat.completions.create(**allowing("auto")).choices
    assert stage.tokenizer.decode(choice.prompt_token_ids).startswith("[tool now][user]")
    with pytest.raises(openai.BadRequestError, match="not among the tools"):
        client.chat.completions.create(**allowing("auto", "other"))


def test_calls_and_results_reach_the_template(stage, client):
    message = client.chat.completions.create(**request("hermes", tools=TOOLS)).choices[0].message
    call_id = message.tool_calls[0].id
    parts = [{"type": "text", "text": "Sunny"}, {"type": "text", "text": "21 °C"}]
    history = [*ASKED, message, {"role": "tool", "tool_call_id": call_id, "content": parts}]
    options = request("plain", {"return_token_ids": True}, tools=TOOLS, messages=history)
    (choice,) = client.chat.completions.create(**options).choices
    written = "".join(
        "<tool_call>" + json.dumps({"name": "weather", "arguments": own}) for own in (PARIS, OSLO)
    )
    assert stage.tokenizer.decode(choice.prompt_token_ids) == (
        f"[tool weather][tool now][user]Hi|[assistant]Let me look.{written}|"
        f"[tool]Sunny\n21 °C({call_id})|<|plain|>"
    )
    assert choice.message.content == SCRIPTS["plain"]


@pytest.mark.parametrize(
    ("cue", "reasoning", "content"),
    [
        ("spelt", "A < b, so.", "It is b."),
        ("special", THOUGHT[1], THOUGHT[3]),
        ({"opens": True}, THOUGHT[1], THOUGHT[3]),
        ("plain", None, SCRIPTS["plain"]),
    ],
    ids=str,
)
def test_reasoning_has_its_own_field(ask, client, cue, reasoning, content):
    message = ask(client, request(cue)).message.model_dump()
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)
    assert message.get("reasoning_content") == reasoning


def test_reasoning_is_counted_and_closed_at_its_budget(client):
    def reply(budget):
        extra = {"thinking_token_budget": budget, "structured_outputs": {"choice": ["yes"]}}
        answer = client.chat.completions.create(**request({"opens": True}, extra))
        message, details = answer.choices[0].message, answer.usage.completion_tokens_details
        return getattr(message, "reasoning", None), message.content, details.reasoning_tokens

    assert reply(5) == (THOUGHT[1], "yes", 1)
    assert reply(0) == (None, "yes", 0)


def test_reasoning_can_be_left_in_the_text(ask, strict_client):
    assert ask(strict_client, request("spelt")).message.content == SCRIPTS["spelt"]


@pytest.mark.parametrize("cue", ["special", {"opens": True}], ids=str)
def test_a_grammar_starts_after_the_reasoning(ask, client, cue):
    choice = ask(client, request(cue, {"structured_outputs": {"choice": ["yes", "no"]}}))
    assert choice.message.reasoning == THOUGHT[1]
    assert choice.message.content in ("yes", "no")


def test_a_required_call_starts_after_the_reasoning(ask, client):
    choice = ask(client, request("special", tools=TOOLS, tool_choice=WEATHER, seed=0))
    assert (choice.message.reasoning, len(calls(choice))) == (THOUGHT[1], 1)


def test_the_package_parses_a_structured_answer(client):
    answer = client.chat.completions.parse(response_format=Verdict, **request("special", seed=1))
    assert isinstance(answer.choices[0].message.parsed, Verdict)


def test_the_package_parses_a_streamed_call(client):
    tool = openai.pydantic_function_tool(Verdict)
    options = request("plain", tools=[tool], tool_choice="required", seed=1)
    with client.chat.completions.stream(**options) as stream:
        (choice,) = stream.get_final_completion().choices
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Verdict)


def tag_of(begin, end, trigger):
    structure = {"begin": begin, "schema": {"const": 7}, "end": end}
    return {"type": "structural_tag", "structures": [structure], "triggers": [trigger]}


@pytest.mark.parametrize("field", ["response_format", "structured_outputs"])
def test_a_structural_tag_leaves_text_free_until_its_trigger(ask, client, field):
    tag = tag_of("there,=", ";", "there,")
    extra = {field: tag if field == "response_format" else {"structural_tag": json.dumps(tag)}}
    choice = ask(client, request("plain", extra, temperature=0, max_tokens=30))
    assert choice.message.content.startswith("Hello there,=7;")


def test_a_structural_tags_special_tokens_stay_in_the_text(client):
    extra = {"response_format": tag_of("<think>", "</think>", "<think>")}
    answer = client.completions.create(
        model="actor", prompt="<|special|>", temperature=0, extra_body=extra
    )
    assert answer.choices[0].text == "<think>7</think>Surely not."


def test_a_structural_tag_cannot_join_tools(client):
    options = request("plain", {"response_format": tag_of("a", "b", "a")}, tools=TOOLS)
    with pytest.raises(openai.BadRequestError, match="tools: cannot join a structural tag"):
        client.chat.completions.create(**options)


def test_beside_tools_a_format_lets_an_answer_through(ask, client):
    wanted = {"type": "json_object"}
    choice = ask(client, request("json", tools=TOOLS, response_format=wanted))
    assert (choice.message.content, choice.finish_reason) == (SCRIPTS["json"], "stop")


@pytest.mark.parametrize(
    ("constraint", "allowed"),
    [
        ({"regex": "[ab]{2}"}, {"aa", "ab", "ba", "bb"}),
        ({"grammar": 'root ::= "x" ("1" | "2")'}, {"x1", "x2"}),
        ({"json": {"enum": [1, "a"]}}, {"1", '"a"'}),
        ({"json": '{"type": "boolean"}'}, {"true", "false"}),
    ],
)
def test_each_kind_of_constraint_holds(client, constraint, allowed):
    extra = {"structured_outputs": constraint}
    answer = client.completions.create(model="actor", prompt="Hi", n=4, extra_body=extra)
    assert {choice.text for choice in answer.choices} <= allowed
