"""What a chat's tools, tool choice and answer format become in each format of calls."""

import asyncio
import json
from unittest.mock import AsyncMock

import grpc
import pytest

from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.reply_plan import ReplyPlan, Tool
from octavo_api.errors import OctavoError
from octavo_api.reply_formats import CALL_FORMATS
from octavo_api.settings.core import GatewaySettings
from octavo_api.v1 import executor_pb2, request_pb2
from scheduler_service.admission.validation import MAX_SHOWN_TOKEN_IDS
from tests.support.reply_templates import SPECIAL_TOKENS, TEMPLATES, ByteVocabulary

TOKENS = sorted(SPECIAL_TOKENS)
DECLARED = json.dumps({"start_anchor": "x", "fields": {"content": {}}})


def prepared(name, tools=(), guide=None, declared="", **options):
    """Returns the request for a model whose format has this name, or is unknown."""
    info = executor_pb2.GetModelInfoResponse(
        model="m",
        chat_template=TEMPLATES.get(name, "{{ tools }}"),
        tool_call_format=name,
        response_template=declared,
    )
    page = executor_pb2.GetVocabularyResponse(
        tokens=map(str.encode, TOKENS), special_ids=range(len(TOKENS))
    )
    request = request_pb2.GenerateRequest(guide=guide)
    plan = ReplyPlan(request, tools, **options)
    asyncio.run(plan.prepare(request, ServedModel(info, [page], GatewaySettings()), None, ""))
    return request


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_the_special_tokens_of_a_format_reach_the_parser(name):
    request = prepared(name, [Tool("f")])
    shown = {TOKENS[it] for it in request.output.shown_token_ids}
    assert {it for it in TOKENS if it in TEMPLATES[name].rpartition("(tool ")[2]} <= shown
    assert len(shown) <= MAX_SHOWN_TOKEN_IDS and not request.HasField("guide")


@pytest.mark.parametrize(
    ("tool", "declared", "advice"),
    [
        (Tool("f"), "", "--tool-call-format"),
        (Tool("f"), '{"version": 99}', "--tool-call-format"),
        (Tool("f", strict=True), DECLARED, "strict"),
    ],
)
def test_tools_are_refused_where_their_calls_could_come_back_as_markup(tool, declared, advice):
    with pytest.raises(ApiError, match=f"format of tool calls is unknown.*{advice}"):
        prepared("", [tool], declared=declared)


def test_an_unknown_format_still_serves_what_needs_no_parsing_or_has_a_grammar():
    assert not prepared("").HasField("guide")
    assert not prepared("", [Tool("f")], declared=DECLARED).HasField("guide")
    assert prepared("", [Tool("f")], requires_call=True).guide.tool_calls.format == "llama"


def test_an_adapters_remembered_format_is_checked_again_before_tools_are_refused():
    """The adapter may have been replaced, or given to another tenant."""
    unknown = executor_pb2.GetModelInfoResponse(model="m", chat_template="{{ tools }}")
    model = ServedModel(unknown, [], GatewaySettings())
    model.learn_adapter_format("acme", "private", unknown)
    scheduler = AsyncMock()
    scheduler.adapter_version.side_effect = OctavoError(grpc.StatusCode.NOT_FOUND, "no adapter")
    request = request_pb2.GenerateRequest(lora={"name": "private"})
    with pytest.raises(OctavoError, match="no adapter"):
        asyncio.run(ReplyPlan(request, [Tool("f")]).prepare(request, model, scheduler, "acme"))


def test_one_tenants_adapter_does_not_set_the_format_of_anothers_with_that_name():
    info = executor_pb2.GetModelInfoResponse(model="m", chat_template="{{ messages }}")
    model = ServedModel(info, [], GatewaySettings())
    model.learn_adapter_format("acme", "support", info)
    scheduler = AsyncMock()
    scheduler.adapter_version.return_value, scheduler.adapter_info.return_value = "digest", info
    request = request_pb2.GenerateRequest(lora={"name": "support"})
    asyncio.run(ReplyPlan(request, []).prepare(request, model, scheduler, "other"))
    scheduler.adapter_info.assert_awaited_once_with("support", "digest", "other")


def test_a_name_that_the_format_cannot_hold_is_refused():
    prepared("hermes", [Tool("look up")])
    with pytest.raises(ApiError, match="cannot call one named 'look up'"):
        prepared("qwen3_coder", [Tool("look up")])


def test_in_harmony_a_structured_answer_gets_its_frame():
    request = prepared("harmony", guide={"choices": {"values": ["yes"]}}, reasoning_budget=3)
    request.guide.preamble.closing = request.reasoning.closing
    vocabulary = ByteVocabulary(SPECIAL_TOKENS)
    matcher = vocabulary.compile(request.guide)
    forced = request.reasoning.closing + request.reasoning.forced_start
    assert forced == "<|end|><|start|>assistant<|channel|>final<|message|>"
    assert vocabulary.accepts(matcher, f"Hm{forced}yes")
    assert not vocabulary.accepts(matcher, "Hm<|end|>yes")
