"""OpenAI's Responses API, through the openai package with its strict types."""

import json

import openai
import pydantic
import pytest

from tests.support.http import fetch, named_events, openai_client
from tests.support.programs import OCTAVO, Program
from tests.support.scripted_chat import MAX_REQUESTS, OSLO, PARIS, SCRIPTS, THOUGHT
from tests.support.serving import wait_for, wait_until_idle

ROUTE = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": False}
# Off its script, the model would write at random, and might start to reason without end.
THINKS_FIRST = {"extra_body": {"chat_template_kwargs": {"cue": "special"}}}
ENDLESS = {"background": True, "extra_body": {"ignore_eos": True}}


class Person(pydantic.BaseModel):
    name: str
    age: int


def request(text="Hi", **options):
    return {"model": "actor", "input": text} | options


def connect(url, **options):
    return openai_client(url, _strict_response_validation=True, max_retries=0, **options)


@pytest.fixture(scope="module")
def client(stage):
    with connect(stage.url) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    """Returns the response. A stream's deltas must add up to the items that end it."""

    def ask(options):
        if request.param == "whole":
            return client.responses.create(**options)
        with client.responses.stream(**options) as stream:
            events = list(stream)
        assert [it.sequence_number for it in events] == list(range(len(events)))
        response = events[-1].response
        done = [it.item for it in events if it.type == "response.output_item.done"]
        assert [it.id for it in done] == [it.id for it in response.output]
        for item in response.output:
            deltas = [it.delta for it in events if "delta" in it.type and it.item_id == item.id]
            assert "".join(deltas) == text_of(item)
        return response

    return ask


def text_of(item):
    if item.type in ("message", "reasoning"):
        return item.content[0].text
    return item.arguments if item.type == "function_call" else item.input


def results_of(response):
    calls = [it for it in response.output if it.type == "function_call"]
    return [
        {"type": "function_call_output", "call_id": it.call_id, "output": "Sun"} for it in calls
    ]


def test_text_and_usage_agree_with_the_count_of_tokens(client, ask):
    options = request(instructions="Be kind. " * 10)
    ask(options)
    response = ask(options | {"metadata": {"a": "b"}})
    assert (response.output_text, response.status) == (SCRIPTS["plain"], "completed")
    assert (response.metadata, response.instructions) == ({"a": "b"}, options["instructions"])
    usage = response.usage
    assert usage.input_tokens == client.responses.input_tokens.count(**options).input_tokens
    assert usage.input_tokens_details.cached_tokens > 90
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens


def test_a_tool_round_trip_has_one_prompt_however_its_history_is_given(ask):
    first = ask(request("Paris and Oslo?", tools=[WEATHER], instructions="Not inherited."))
    text, *calls = first.output
    assert text.content[0].text.strip() == "Let me look."
    assert [json.loads(it.arguments) for it in calls] == [PARIS, OSLO]
    asked, results = {"role": "user", "content": "Paris and Oslo?"}, results_of(first)
    references = [{"type": "item_reference", "id": it.id} for it in first.output]
    answers = [
        ask(request([asked, *first.output, *results], tools=[WEATHER])),
        ask(request([asked, *references, *results], tools=[WEATHER])),
        ask(request(results, tools=[WEATHER], previous_response_id=first.id)),
    ]
    assert {it.output_text for it in answers} == {SCRIPTS["plain"]}
    (length,) = {it.usage.input_tokens for it in answers}
    assert [it.usage.input_tokens_details.cached_tokens for it in answers[1:]] == [length - 1] * 2


def test_a_custom_tool_in_a_namespace_gets_free_text_that_its_pattern_allows(ask):
    grammar = {"type": "grammar", "syntax": "regex", "definition": 'say "[ab]"'}
    tool = {"type": "custom", "name": "shell", "format": grammar}
    tools = [{"type": "namespace", "name": "mcp__box__", "description": "", "tools": [tool]}]
    options = request(tools=tools, tool_choice="required", parallel_tool_calls=False)
    response = ask(options | THINKS_FIRST)
    _, call = response.output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "mcp__box__", "shell")
    assert call.input in ('say "a"', 'say "b"')
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "a"}
    assert ask(request([result], previous_response_id=response.id)).output_text == SCRIPTS["plain"]


def test_a_structured_answer(client):
    with client.responses.stream(**request("Who is Ada?"), text_format=Person) as stream:
        assert stream.get_final_response().output_parsed == Person(name="Ada", age=36)
    wanted = {"type": "json_schema", "name": "a", "schema": {"enum": ["yes"]}}
    response = client.responses.create(**request(**THINKS_FIRST), text={"format": wanted})
    assert json.loads(response.output_text) == "yes"


def test_reasoning_is_an_item_of_its_own(ask):
    response = ask(request(**THINKS_FIRST))
    items = [(it.type, text_of(it)) for it in response.output]
    assert items == [("reasoning", THOUGHT[1]), ("message", THOUGHT[3])]
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


def test_a_response_that_is_cut_short_is_incomplete(ask):
    response = ask(request(max_output_tokens=2))
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert ask(request(max_output_tokens=100_000)).status == "completed"


def test_events_come_in_openais_order(stage):
    found = named_events(fetch(stage.url, ROUTE, request(stream=True, max_output_tokens=1))[1])
    assert [it["type"].removeprefix("response.") for it in found] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "incomplete",
    ]


def test_a_stored_response_is_its_tenants_alone_until_it_is_deleted(stage, client):
    response = client.responses.create(**request())
    reference = {"type": "item_reference", "id": response.output[0].id}

    def assert_is_absent(client):
        for use in (client.responses.retrieve, client.responses.cancel, client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                use(response.id)
        with pytest.raises(openai.NotFoundError):
            client.responses.create(**request([reference]))
        with pytest.raises(openai.BadRequestError) as caught:
            client.responses.create(**request(previous_response_id=response.id))
        assert caught.value.code == "previous_response_not_found"

    with connect(stage.url, default_headers={"X-Octavo-Tenant": "other"}) as other:
        assert_is_absent(other)
    assert client.responses.retrieve(response.id) == response
    with pytest.raises(openai.BadRequestError, match="only a background response"):
        client.responses.cancel(response.id)
    later = client.responses.create(**request(previous_response_id=response.id))
    client.responses.delete(response.id)
    assert_is_absent(client)
    last = client.responses.create(**request(previous_response_id=later.id))
    assert last.usage.input_tokens > later.usage.input_tokens > response.usage.input_tokens


def test_a_control_token_that_the_model_has_spelt_comes_back_as_text(client):
    def length(said):
        options = {
            "text": {"format": {"type": "json_schema", "name": "a", "schema": {"const": said}}}
        }
        response = client.responses.create(**request(**THINKS_FIRST), **options)
        assert json.loads(response.output_text) == said
        later = request(previous_response_id=response.id)
        return client.responses.input_tokens.count(**later).input_tokens

    # The prompt has a token for each byte.
    assert length("<|end|>") == length("1234567")


def test_a_response_is_not_stored_if_the_client_says_so(client, ask):
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(ask(request(store=False)).id)


def test_a_background_response_is_fetched_when_it_has_ended(stage, client):
    with stage.rig.hold():
        started = client.responses.create(**request(background=True))
        assert started.status == client.responses.retrieve(started.id).status == "in_progress"
        with pytest.raises(openai.BadRequestError, match="in progress"):
            client.responses.create(**request(previous_response_id=started.id))
    wait_for(lambda: client.responses.retrieve(started.id).status == "completed", "the end")
    assert client.responses.cancel(started.id).output_text == SCRIPTS["plain"]


def test_background_responses_count_against_the_limit_until_they_are_cancelled_or_deleted(stage):
    with connect(stage.strict_url) as client, stage.rig.hold():

        def has_room():
            try:
                client.responses.create(**request(max_output_tokens=0))
            except openai.APIStatusError as error:
                return error.status_code == 400

        deleted, *rest = (
            client.responses.create(**request(**ENDLESS)) for _ in range(MAX_REQUESTS)
        )
        assert not has_room()
        client.responses.delete(deleted.id)
        wait_for(has_room, "the deleted response to stop")
        assert {client.responses.cancel(it.id).status for it in rest} == {"cancelled"}
        wait_for(
            lambda: b"octavo_http_open_requests 0" in fetch(stage.strict_url, "/metrics")[1],
            "the rest",
        )
        assert {client.responses.retrieve(it.id).status for it in rest} == {"cancelled"}
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(deleted.id)
    wait_until_idle(stage.rig.address)


def test_a_background_response_fails_when_its_key_is_revoked(stage, tmp_path):
    kept, revoked, keys = "a" * 32, "b" * 32, tmp_path / "keys.toml"
    keys.write_text(f'[tenants.ann]\nkeys = ["{kept}", "{revoked}"]')
    flags = ("--server", stage.rig.address, "--http-port", 0, "--api-keys", keys)
    with Program(*OCTAVO, "gateway", *flags) as gateway, stage.rig.hold():
        client = connect(gateway.wait_until_ready())
        going, stopped = (
            client.with_options(api_key=key).responses.create(**request(**ENDLESS)).id
            for key in (kept, revoked)
        )
        keys.write_text(f'[tenants.ann]\nkeys = ["{kept}"]')
        responses = client.with_options(api_key=kept).responses
        wait_for(lambda: responses.retrieve(stopped).status == "failed", "it to fail")
        assert "revoked" in responses.retrieve(stopped).error.message
        assert responses.cancel(going).status == "cancelled"
    wait_until_idle(stage.rig.address)
