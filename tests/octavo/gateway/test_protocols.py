"""The three chat protocols mean the same, keep an agent's prefix cached, and share the limits."""

import asyncio
import base64
import json
import re
import secrets
from contextlib import ExitStack
from unittest.mock import AsyncMock

import anthropic
import openai
import pydantic
import pytest

from octavo.bench import gateway_cost
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.parsing import BodyParser
from octavo.gateway.protocols.chat import Chat
from octavo.gateway.protocols.messages import Messages
from octavo.gateway.protocols.responses.create import Responses
from octavo.gateway.routes import ROUTES
from octavo_api.settings.core import GatewaySettings
from octavo_api.v1.executor_pb2 import GetModelInfoResponse
from tests.support.http import anthropic_client, fetch, named_events, openai_client, sent
from tests.support.scripted_chat import MAX_BODY_BYTES, MAX_REQUESTS, OSLO, PARIS, SCRIPTS
from tests.support.serving import wait_for, wait_until_idle

MODEL = ServedModel(GetModelInfoResponse(model="m"), [], GatewaySettings())
PARSER = BodyParser()
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Looks it up.", "parameters": SCHEMA}
PICTURE = base64.b64encode(b"picture").decode()
PICTURE_URL = f"data:image/png;base64,{PICTURE}"
CACHED = {"cache_control": {"type": "ephemeral"}}
HI = [{"role": "user", "content": "Hi"}]
LEAST = {Chat: {"messages": HI}, Messages: {"messages": HI}, Responses: {"input": HI}}


def billing_line():
    return f"x-anthropic-billing-header: cc_version=2.1.0; cch={secrets.token_hex(3)};"


def read(kind, body):
    """Returns the operation, prepared as it would be for the scheduler."""

    async def run():
        operation = await PARSER.parse(kind, "", json.dumps(body).encode(), MODEL, "")
        operation.services = AsyncMock(settings=GatewaySettings())
        await operation.prepare()
        return operation

    return asyncio.run(run())


def text(words, kind="text", **fields):
    return {"type": kind, "text": words, **fields}


def chat_body(padding):
    function = {"name": "weather", "arguments": json.dumps(PARIS)}
    calls = [{"id": "c1", "type": "function", "function": function}]
    picture = {"type": "image_url", "image_url": {"url": PICTURE_URL}}
    return {
        "messages": [
            {"role": "system", "content": f"Be brief.{padding}"},
            {"role": "user", "content": [text("Where?"), picture]},
            {"role": "assistant", "reasoning": "Hm.", "content": "A moment.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "c1", "content": "Sunny"},
            {"role": "user", "content": "And?"},
            {"role": "system", "content": "It is late."},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "reasoning_effort": "high",
    }


def claude_code_body(padding):
    """It has the fields that Claude Code sends."""
    source = {"type": "base64", "media_type": "image/png", "data": PICTURE}
    turn = [
        {"type": "thinking", "thinking": "Hm.", "signature": "abc"},
        {"type": "redacted_thinking", "data": "abc"},
        text("A moment.", citations=None),
        {"type": "tool_use", "id": "c1", "name": "weather", "input": PARIS, "caller": {}},
    ]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [text("Sunny")]}
    tool = {"name": "weather", "description": "Looks it up.", "input_schema": SCHEMA}
    return {
        "system": [text(billing_line()), text(f"Be brief.{padding}", **CACHED)],
        "messages": [
            {"role": "user", "content": [text("Where?"), {"type": "image", "source": source}]},
            {"role": "system", "content": "Gone by now.", "clear_at": "next_user_message"},
            {"role": "assistant", "content": turn},
            {"role": "user", "content": [result | {"is_error": False}, text("And?", **CACHED)]},
            {"role": "system", "content": [text("It is late.")]},
        ],
        "tools": [tool | {"eager_input_streaming": True}],
        "metadata": {"user_id": "someone"},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "summarized"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "stream": True,
    }


def codex_body(padding):
    """It has the fields that Codex sends."""
    picture = {"type": "input_image", "image_url": PICTURE_URL, "detail": "high"}
    thought = {"summary": [], "content": [text("Hm.", "reasoning_text")], "encrypted_content": None}
    said = {"content": [text("A moment.", "output_text", annotations=[])], "phase": "commentary"}
    call = {"call_id": "c1", "name": "weather", "arguments": json.dumps(PARIS), "id": "fc_1"}
    return {
        "instructions": f"Be brief.{padding}",
        "input": [
            {"type": "message", "role": "user", "content": [text("Where?", "input_text"), picture]},
            {"type": "reasoning", **thought},
            {"type": "message", "role": "assistant", "status": "completed", **said},
            {"type": "function_call", **call},
            {"type": "function_call_output", "call_id": "c1", "output": "Sunny"},
            {"role": "user", "content": "And?"},
            {"role": "developer", "content": [text("It is late.", "input_text")]},
        ],
        "tools": [
            {"type": "function", **FUNCTION},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "high", "summary": "auto"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "0199",
        "client_metadata": {"x-codex-installation-id": "1"},
        "store": False,
        "stream": True,
    }


@pytest.mark.parametrize("padding", ["", "." * 100_000], ids=["small", "parsed in the child"])
@pytest.mark.parametrize(("kind", "body"), [(Messages, claude_code_body), (Responses, codex_body)])
def test_a_coding_agents_request_becomes_the_chat_that_chat_completions_would(kind, body, padding):
    own, expected = (
        read(*it).request.prompt.chat for it in ((kind, body(padding)), (Chat, chat_body(padding)))
    )
    assert (own.messages, own.tools) == (expected.messages, expected.tools)
    assert json.loads(own.template_variables)["reasoning_effort"] == "high"


def test_an_empty_system_prompt_leaves_the_templates_own():
    for kind, field in ((Messages, "system"), (Responses, "instructions")):
        chat = read(kind, LEAST[kind] | {field: ""}).request.prompt.chat
        assert [it.role for it in chat.messages] == ["user"]


def test_what_is_passed_over_is_named():
    assert {"client_metadata", "tools[].web_search"} < {
        *read(Responses, codex_body("")).ignored_fields
    }


def test_a_last_message_of_the_assistant_is_continued_and_a_failed_result_says_so():
    result = {"type": "tool_result", "tool_use_id": "c", "content": "No", "is_error": True}
    messages = [{"role": "user", "content": [result]}, {"role": "assistant", "content": "It"}]
    chat = read(Messages, {"messages": messages}).request.prompt.chat
    assert chat.continue_last_message and [it.content for it in chat.messages] == [
        "Error:\nNo",
        "It",
    ]


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (Chat, {"prompt_cache_retention": "24h"}),
        (Responses, {"prompt_cache_retention": "24h"}),
        (Messages, CACHED),
        (Messages, {"system": [text("Be brief.", **CACHED)]}),
    ],
)
def test_a_request_to_keep_the_prompt_is_a_hint_and_never_a_pin(kind, fields):
    options = read(kind, LEAST[kind] | fields).request.kv_cache
    assert [field.name for field, _ in options.ListFields()] == ["retention_hint"]
    assert not read(kind, LEAST[kind]).request.HasField("kv_cache")


def user_says(block):
    return [{"role": "user", "content": [block]}]


PDF = {"type": "document", "source": {"type": "base64", "data": "JVBE"}}
WEB_PICTURE = {"type": "image", "source": {"type": "url", "url": "file:///a.png"}}


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (Responses, {"conversation": "c"}, "conversation: would change the answer"),
        (Responses, {"prompt": {"id": "p"}}, "prompt: would change the answer"),
        (Responses, {"max_tokens": 5}, "use max_output_tokens"),
        (Responses, {"instruction": "Be brief."}, "did you mean instructions?"),
        (Responses, {"tools": [{"type": "file_search"}]}, "tools[0]: the type 'file_search' is"),
        (Responses, {"tools": [{"type": "web_search"}]}, "tools[0]: web_search is not supported"),
        (Responses, {"tools": [{"type": "function"}]}, "tools[0].name: Field required"),
        (Responses, {"tool_choice": {"type": "function", "name": "f"}}, "tool_choice: it names"),
        (Responses, {"input": [{"type": "compaction"}]}, "input[0]: the type 'compaction' is"),
        (Responses, {"input": user_says({"type": "input_file"})}, "input[0].content[0]: the type"),
        (Responses, {"input": user_says({"type": "text"})}, "input[0].content[0].text: Field"),
        (Responses, {"input": [{"type": ["message"]}, 7]}, "input[0]"),
        (Responses, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema: goes"),
        (Responses, {"include": ["message.output_text.logprobs"]}, "include: only"),
        (Responses, {"background": True, "stream": True}, "background: needs store"),
        (Messages, {"mcp_servers": [{"name": "a"}]}, "mcp_servers: would change the answer"),
        (Messages, {"stop": ["a"]}, "use stop_sequences"),
        (Messages, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type: must"),
        (Messages, {"context_management": {"edits": [{"type": "compact"}]}}, "edits[0].type"),
        (Messages, {"output_config": {"task_budget": {"total": 9}}}, "task_budget: would change"),
        (Messages, {"messages": user_says(PDF)}, "messages[0].content[0].source.type: must"),
        (Messages, {"messages": user_says(WEB_PICTURE)}, "messages[0].content: an image's url"),
        (Messages, {"messages": user_says({"type": "thinking"})}, "needs the role assistant"),
        (Messages, {"system": {"text": "a"}}, "system: must be a string or a list"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(kind, fields, message):
    with pytest.raises(ApiError) as caught:
        read(kind, LEAST[kind] | fields)
    assert caught.value.status == 400 and message in caught.value.message


def test_a_stream_that_fails_ends_with_an_event_that_its_sdk_knows():
    error = ApiError(503, "the worker was lost")
    (event,) = named_events(read(Messages, LEAST[Messages]).error_events(error))
    assert anthropic.types.ErrorResponse(**event).error.type == "overloaded_error"
    (event,) = named_events(read(Responses, LEAST[Responses]).error_events(error))
    failed = openai.types.responses.ResponseFailedEvent(**event).response
    assert (failed.status, failed.error.message) == ("failed", error.message)


class Person(pydantic.BaseModel):
    name: str
    age: int


def test_chat_completions_pass_the_strict_types_through_a_round_trip_and_a_format(stage):
    def ask(messages, **options):
        usage = {"include_usage": True}
        with chats.stream(model="actor", messages=messages, stream_options=usage, **options) as it:
            return it.get_final_completion().choices[0].message

    with openai_client(stage.url, _strict_response_validation=True) as client:
        chats, tools = client.chat.completions, [{"type": "function", "function": FUNCTION}]
        messages = [{"role": "user", "content": "Paris and Oslo?"}]
        calling = ask(messages, tools=tools)
        assert [json.loads(it.function.arguments) for it in calling.tool_calls] == [PARIS, OSLO]
        messages.append(calling)
        messages += [
            {"role": "tool", "tool_call_id": it.id, "content": "Sun"} for it in calling.tool_calls
        ]
        assert ask(messages, tools=tools).content == SCRIPTS["plain"]
        person = ask([{"role": "user", "content": "Who is Ada?"}], response_format=Person).parsed
        assert person == Person(name="Ada", age=36)


def chat_agent(url, system):
    """Each agent yields the length of a turn's prompt, and how much of it was cached."""
    client, tools = openai_client(url), [{"type": "function", "function": FUNCTION}]
    messages = [{"role": "system", "content": system}]
    while True:
        messages.append({"role": "user", "content": "Paris and Oslo?"})
        answer = client.chat.completions.create(model="actor", messages=messages, tools=tools)
        yield answer.usage.prompt_tokens, answer.usage.prompt_tokens_details.cached_tokens
        messages.append(said := answer.choices[0].message)
        messages += [
            {"role": "tool", "tool_call_id": it.id, "content": "Sun"} for it in said.tool_calls
        ]
        messages.append({"role": "system", "content": secrets.token_hex(4)})


def responses_agent(url, system):
    client, items, previous = openai_client(url), [], None
    options = {
        "model": "actor",
        "instructions": system,
        "tools": [{"type": "function", **FUNCTION}],
    }
    while True:
        items.append({"role": "user", "content": "Paris and Oslo?"})
        answer = client.responses.create(input=items, previous_response_id=previous, **options)
        yield answer.usage.input_tokens, answer.usage.input_tokens_details.cached_tokens
        previous, calls = answer.id, answer.output[1:]
        items = [
            {"type": "function_call_output", "call_id": it.call_id, "output": "Sun"} for it in calls
        ]
        items.append({"role": "developer", "content": secrets.token_hex(4)})


def messages_agent(url, system):
    client, messages = anthropic_client(url), []
    options = {"model": "actor", "max_tokens": 400}
    options["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
    while True:
        messages.append({"role": "user", "content": "Paris and Oslo?"})
        blocks = [text(billing_line()), text(system, **CACHED)]
        answer = client.messages.create(messages=messages, system=blocks, **options)
        num_cached = answer.usage.cache_read_input_tokens
        yield answer.usage.input_tokens + num_cached, num_cached
        results = [
            {"type": "tool_result", "tool_use_id": it.id, "content": "Sun"}
            for it in answer.content[1:]
        ]
        messages += [
            {"role": "assistant", "content": answer.content},
            {"role": "user", "content": results},
            {"role": "system", "content": secrets.token_hex(4)},
        ]


@pytest.mark.parametrize("agent", [chat_agent, responses_agent, messages_agent])
def test_each_of_five_turns_finds_the_previous_prompt_cached(stage, agent):
    turns = agent(stage.url, secrets.token_hex(50))
    length, _ = next(turns)
    for _ in range(4):
        previous, (length, num_cached) = length, next(turns)
        assert length > previous + 100 and num_cached >= 0.9 * previous


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_the_benchmark_of_the_gateway_can_stream_in_each_protocol(stage, monkeypatch, protocol):
    monkeypatch.setattr(gateway_cost, "_NUM_STREAMS", 2)
    monkeypatch.setattr(gateway_cost, "_NUM_TOKENS", 3)
    assert asyncio.run(gateway_cost._stream_round(stage.url, protocol)) >= 2 * 2


def call(route, stage, body, tenant):
    path, headers = re.sub("{.*?}", "x", route.path), {"X-Octavo-Tenant": tenant}
    with sent(stage.strict_url, path, body, headers, method=route.method) as connection:
        return connection.getresponse().status


def test_every_route_refuses_a_tenant_that_has_its_share_of_open_requests(stage):
    headers = {"X-Octavo-Tenant": "full", "Content-Length": "9999"}
    with ExitStack() as stack:
        # These wait for the rest of their bodies. The two routes are counted apart.
        paths = ("/v1/messages", "/v1/messages/count_tokens") * MAX_REQUESTS
        waiting = [stack.enter_context(sent(stage.strict_url, it, b" ", headers)) for it in paths]
        count = b"octavo_http_open_requests %d" % len(waiting)
        wait_for(lambda: count in fetch(stage.strict_url, "/metrics")[1], "them to be open")
        for route in ROUTES:
            for connection in waiting:
                connection.send(b" ")
            assert call(route, stage, b"{}", "full") == 429, route
        assert call(ROUTES[0], stage, b"{}", "other") == 400
    wait_until_idle(stage.rig.address)


WITH_BODIES = [
    it for it in ROUTES if it.method == "POST" and not it.path.endswith(("/cancel", "/adapters"))
]


@pytest.mark.parametrize("route", WITH_BODIES, ids=lambda it: it.path)
def test_every_route_refuses_a_body_that_is_too_large(stage, route):
    assert call(route, stage, bytes(MAX_BODY_BYTES + 1), "") == 413
