"""Anthropic's Messages API, through the anthropic package with its strict types."""

import json

import anthropic
import pydantic
import pytest

from tests.support.http import anthropic_client, fetch, named_events
from tests.support.scripted_chat import OSLO, PARIS, SCRIPTS, THOUGHT

ROUTE = "/v1/messages"
TOOLS = [{"name": "weather", "description": "Looks it up.", "input_schema": {"type": "object"}}]
# Off its script, the model would write at random, and might start to reason without end.
THINKS_FIRST = {"extra_body": {"chat_template_kwargs": {"cue": "special"}}}
THINKING = {"type": "enabled", "budget_tokens": 300}


class Person(pydantic.BaseModel):
    name: str
    age: int


def request(text="Hi", **options):
    messages = [{"role": "user", "content": text}]
    return {"model": "actor", "max_tokens": 400, "messages": messages} | options


@pytest.fixture(scope="module")
def client(stage):
    with anthropic_client(stage.url) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def ask(options):
        if request.param == "whole":
            return client.messages.create(**options)
        with client.messages.stream(**options) as stream:
            return stream.get_final_message()

    return ask


def test_text_and_usage_agree_with_the_count_of_tokens(client, ask):
    options = request(system="Be brief. " * 10, tools=TOOLS)
    first, second = ask(options), ask(options)
    assert [(it.type, it.text) for it in first.content] == [("text", SCRIPTS["plain"])]
    assert (first.stop_reason, first.stop_sequence, first.model) == ("end_turn", None, "actor")
    del options["max_tokens"]
    usage, count = second.usage, client.messages.count_tokens(**options).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == count
    assert usage.cache_read_input_tokens > 100 and usage.output_tokens > 1


def test_the_first_event_has_the_counts_of_the_prompt(client):
    options = request(system="Count this. " * 10)
    client.messages.create(**options)
    first, *_, last, _ = client.messages.create(**options, stream=True)
    early, final = first.message.usage, last.usage
    assert (early.input_tokens, early.output_tokens) == (final.input_tokens, 0)
    assert early.cache_read_input_tokens == final.cache_read_input_tokens > 100


def test_a_tool_round_trip(ask):
    options = request("Paris and Oslo?", tools=TOOLS)
    answer = ask(options)
    text, *calls = answer.content
    assert (text.text.strip(), answer.stop_reason) == ("Let me look.", "tool_use")
    assert [(it.name, it.input) for it in calls] == [("weather", PARIS), ("weather", OSLO)]
    results = [{"type": "tool_result", "tool_use_id": it.id, "content": "Sunny"} for it in calls]
    options["messages"] += [
        {"role": "assistant", "content": answer.content},
        {"role": "user", "content": results},
    ]
    assert ask(options).content[0].text == SCRIPTS["plain"]


def test_tool_choice(ask):
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [*TOOLS, {"name": "now", "input_schema": schema}]
    forced = ask(request(tools=tools, tool_choice={"type": "tool", "name": "now"}, **THINKS_FIRST))
    assert [(it.type, it.name, it.input) for it in forced.content] == [("tool_use", "now", {})]
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    single = ask(request("Paris and Oslo?", tools=tools, tool_choice=choice))
    assert [it.input for it in single.content if it.type == "tool_use"] == [PARIS]


def test_a_deferred_tool_is_shown_where_it_is_found_and_the_prefix_stays_cached(client):
    search = {"name": "search", "input_schema": {"type": "object"}}
    options = request(system="Look for tools. " * 20, tools=[search])
    length = client.messages.create(**options).usage
    length = length.input_tokens + length.cache_read_input_tokens
    options["tools"].append(TOOLS[0] | {"defer_loading": True})
    assert client.messages.create(**options).usage.cache_read_input_tokens == length - 1

    def ask_after_finding(num_references):
        references = [{"type": "tool_reference", "tool_name": "weather"}] * num_references
        call = {"type": "tool_use", "id": "c", "name": "search", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": references}
        turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        turns += request("Paris and Oslo?")["messages"]
        answer = client.messages.create(**options | {"messages": options["messages"] + turns})
        assert answer.content[1].input == PARIS
        assert answer.usage.cache_read_input_tokens >= length - 1
        return answer.usage.input_tokens + answer.usage.cache_read_input_tokens

    none, one, two = map(ask_after_finding, range(3))
    assert one - none > len(json.dumps(TOOLS[0])) > two - one


def test_a_structured_answer(client):
    with client.messages.stream(**request("Who is Ada?"), output_format=Person) as stream:
        assert stream.get_final_message().parsed_output == Person(name="Ada", age=36)
    schema = {"type": "json_schema", "schema": {"enum": ["yes"]}}
    answer = client.messages.create(**request(output_config={"format": schema}, **THINKS_FIRST))
    assert json.loads(answer.content[0].text) == "yes"


def test_thinking_is_shown_only_if_it_was_asked_for(ask):
    answer = ask(request(thinking=THINKING, **THINKS_FIRST))
    thought, text = answer.content
    assert (thought.thinking, text.text) == (THOUGHT[1], THOUGHT[3])
    assert thought.signature and answer.usage.output_tokens_details.thinking_tokens > 0
    (text,) = ask(request(**THINKS_FIRST)).content
    assert text.text == THOUGHT[3]


def test_thinking_ends_at_its_budget(ask):
    answer = ask(request(thinking=THINKING | {"budget_tokens": 0}, **THINKS_FIRST))
    assert [(it.type, it.text) for it in answer.content] == [("text", THOUGHT[3])]


def test_the_stop_sequence_that_matched_is_named(ask):
    answer = ask(request(stop_sequences=["absent", "The end", "café"]))
    assert (answer.stop_reason, answer.stop_sequence) == ("stop_sequence", "café")
    assert answer.content[0].text == "Hello there, "


def test_max_tokens_is_a_bound_that_may_exceed_the_context(ask):
    assert ask(request(max_tokens=2)).stop_reason == "max_tokens"
    assert ask(request(max_tokens=8000)).stop_reason == "end_turn"
    assert ask(request("a" * 4085, max_tokens=8000)).stop_reason == "model_context_window_exceeded"


def test_a_call_that_is_cut_short_still_has_an_object_as_its_input(ask):
    whole = ask(request("Paris and Oslo?", tools=TOOLS))
    cut = ask(request("Paris and Oslo?", tools=TOOLS, max_tokens=whole.usage.output_tokens - 10))
    assert cut.stop_reason == "max_tokens" and cut.content[-1].input["city"] == OSLO["city"]


def test_events_come_in_anthropics_order(stage):
    body = request(stream=True, thinking=THINKING) | THINKS_FIRST["extra_body"]
    found = named_events(fetch(stage.url, f"{ROUTE}?beta=true", body)[1])
    assert [(it["type"], it.get("index"), it.get("delta", {}).get("type")) for it in found] == [
        ("message_start", None, None),
        ("content_block_start", 0, None),
        ("content_block_delta", 0, "thinking_delta"),
        ("content_block_delta", 0, "signature_delta"),
        ("content_block_stop", 0, None),
        ("content_block_start", 1, None),
        ("content_block_delta", 1, "text_delta"),
        ("content_block_stop", 1, None),
        ("message_delta", None, None),
        ("message_stop", None, None),
    ]


@pytest.mark.parametrize(
    ("options", "error", "kind", "words"),
    [
        ({"model": "claude"}, anthropic.NotFoundError, "not_found_error", "'claude'"),
        ({"max_tokens": 0}, anthropic.BadRequestError, "invalid_request_error", "max_tokens"),
        (request("a" * 5000), anthropic.BadRequestError, "invalid_request_error", "is too long"),
    ],
)
def test_errors_have_anthropics_shape(ask, options, error, kind, words):
    with pytest.raises(error) as caught:
        ask(request() | options)
    details = anthropic.types.ErrorResponse.model_validate(caught.value.body).error
    assert details.type == kind and words in details.message and caught.value.request_id


def test_the_served_model_is_listed(stage):
    client = anthropic.Anthropic(base_url=stage.url, api_key="unused")
    assert next(iter(client.models.list())).id == "actor"


def test_an_unknown_model_cannot_be_counted(client):
    with pytest.raises(anthropic.NotFoundError):
        client.messages.count_tokens(model="claude", messages=request()["messages"])
