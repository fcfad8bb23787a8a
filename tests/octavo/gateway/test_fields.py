"""Fields that change no answer are ignored and named. Those that would change it are refused."""

import json

import pytest
from openai.types import completion_create_params, embedding_create_params
from openai.types.audio import transcription_create_params
from openai.types.chat import completion_create_params as chat_create_params

from octavo.client.request import Options
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.validation import MAX_UNKNOWN_NAMES, validate
from octavo.gateway.protocols.chat import ChatBody
from octavo.gateway.protocols.completions import CompletionBody
from octavo.gateway.protocols.embeddings import EmbeddingsBody
from octavo.gateway.protocols.speech import SpeechForm
from octavo.openai_api.fields import ANSWER_CHANGING_FIELDS, HINTS, IGNORED_FIELDS_HEADER
from tests.support.http import events, fetch, sent
from tests.support.scripted_chat import SCRIPTS
from tests.support.serving import wait_for

ROUTE = "/v1/chat/completions"
ASKED = {"messages": [{"role": "user", "content": "Hi"}]}
LEAST = {
    ChatBody: ASKED,
    CompletionBody: {"prompt": "Hi"},
    EmbeddingsBody: {"input": "Hi"},
    SpeechForm: {"file": b"RIFF"},
}
# The names are those of each server's own request types.
OTHER_SERVERS = {
    "OpenAI": "functions function_call audio modalities web_search_options suffix best_of",
    "vLLM": """guided_json guided_regex guided_choice guided_grammar chat_template documents
        prompt_embeds mm_processor_kwargs include_reasoning logits_processors""",
    "SGLang": """lora_path regex ebnf json_schema stop_regex no_stop_trim custom_logit_processor
        session_params separate_reasoning input_ids return_hidden_states extra_key""",
    "LoRAX": "adapter_id merged_adapters typical_p max_new_tokens ignore_eos_token tool_prompt",
    "llama.cpp": "repeat_penalty n_predict mirostat dry_multiplier top_n_sigma grammar",
}


def refusal(schema, fields):
    with pytest.raises(ApiError) as caught:
        validate(schema, LEAST[schema] | fields)
    return caught.value


def ask(stage, body, tenant=""):
    with sent(stage.url, ROUTE, body, {"X-Octavo-Tenant": tenant}) as connection:
        response = connection.getresponse()
        return response.status, response.headers[IGNORED_FIELDS_HEADER], json.load(response)


def logged(stage, message, tenant):
    lines = [json.loads(line) for line in stage.gateway.output.splitlines() if message in line]
    return [line["names"] for line in lines if line.get("tenant") == tenant]


def test_hints_and_unknown_fields_change_nothing_and_are_named_and_logged_once(stage):
    labels = {"id": "m1", "provider_specific_fields": {}, "cache_control": {"type": "ephemeral"}}
    hints = {
        "promptCacheKey": "k",
        "safety_identifier": "s",
        "prediction": {"type": "content", "content": "Hello"},
        "store": True,
        "verbosity": "low",
        "return_hidden_states": False,
        "best_of": 1,
        "functions": [],
    }
    body = {"messages": [ASKED["messages"][0] | labels], **hints, "absent": None}
    names = [*(f"messages[].{name}" for name in labels), *hints]
    _, unnamed, plain = ask(stage, ASKED)
    assert unnamed is None
    for _ in range(2):
        status, named, answer = ask(stage, body, "hinting")
        assert (status, named, answer["choices"]) == (200, ", ".join(names), plain["choices"])
        assert answer["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"]
    ask(stage, body | {"trace": 1}, "hinting")
    wait_for(lambda: ["trace"] in logged(stage, "ignoring request", "hinting"), "the log")
    assert logged(stage, "ignoring request", "hinting") == [names, ["trace"]]


def test_every_refused_field_is_in_one_message_and_logged_with_its_tenant(stage):
    fields = {"temprature": 0, "guided_json": {}, "lora_path": "a", "best_of": 2}
    status, _, answer = ask(stage, ASKED | fields | {"top_p": "high"}, "careless")
    lines = answer["error"]["message"].splitlines()
    assert (status, answer["error"]["param"]) == (400, "temprature")
    assert [line.partition(":")[0] for line in lines] == [*fields, "top_p"]
    assert lines[0].endswith("did you mean temperature?") and lines[2].endswith("use model")
    wait_for(lambda: logged(stage, "refused request", "careless") == [list(fields)], "the log")


def test_a_fields_name_stays_text_in_the_header_and_cannot_make_it_long(stage):
    assert ask(stage, ASKED | {"a\r\nX: é,": 1})[:2] == (200, "a%0D%0AX%3A%20%C3%A9%2C")
    many = {f"{index}{'é' * 999}": 1 for index in range(MAX_UNKNOWN_NAMES)}
    status, named, _ = ask(stage, ASKED | many)
    assert status == 200 and len(named) < 1100 and named.endswith(", ...")
    status, _, answer = ask(stage, ASKED | many | {"one_more": 1})
    assert status == 400 and "over 64 unknown fields" in answer["error"]["message"]


@pytest.mark.parametrize("server", OTHER_SERVERS)
@pytest.mark.parametrize("schema", [ChatBody, CompletionBody])
def test_other_servers_answer_changing_fields_are_never_taken_for_unknown(server, schema):
    for name in OTHER_SERVERS[server].split():
        assert refusal(schema, {name: "changed"}).message.startswith(f"{name}: would change")


@pytest.mark.parametrize("schema", LEAST)
def test_each_field_of_the_table_is_read_or_else_refused_unless_it_is_neutral(schema):
    for name, effect in ANSWER_CHANGING_FIELDS[schema.kind].items():
        if name not in schema.model_fields:
            assert refusal(schema, {name: "changed"}).refused_fields == [name]
            for value in effect.neutral_values:
                assert validate(schema, LEAST[schema] | {name: value})[1] == [name]


@pytest.mark.parametrize(
    ("schema", "params"),
    [
        (ChatBody, chat_create_params.CompletionCreateParamsStreaming),
        (CompletionBody, completion_create_params.CompletionCreateParamsStreaming),
        (EmbeddingsBody, embedding_create_params.EmbeddingCreateParams),
        (SpeechForm, transcription_create_params.TranscriptionCreateParamsStreaming),
    ],
)
def test_every_field_of_openais_sdk_has_been_classified(schema, params):
    known = {*schema.model_fields, *ANSWER_CHANGING_FIELDS[schema.kind], *HINTS}
    assert not params.__annotations__.keys() - known


def test_the_python_clients_options_are_read_or_refused_unless_they_change_no_answer():
    harmless = """request_id client_id metrics retention_ranges decode_retention pin_ms
        return_block_ids draft_token_ids draft_logits lookahead max_draft_tokens
        min_draft_tokens in_bulk"""
    # Each of these has an effect only beside an option that is refused.
    dependent = """top_p_min top_p_reset_id early_stopping diversity_rate extra_ids
        multimodal_positions multimodal_lengths multimodal_hashes context_phase_params
        encoder_output_len prompt_name instruction raw_scores"""
    others = {*ChatBody.model_fields, *harmless.split(), *dependent.split()}
    for name in Options.__annotations__.keys() - others:
        assert refusal(ChatBody, {name: "changed"}).refused_fields == [name]
    assert "X-Octavo-Tenant" in refusal(EmbeddingsBody, {"tenant": "acme"}).message


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("tempreture", "temperature"),
        ("Temperature", "temperature"),
        ("maxTokens", "max_tokens"),
        ("max_token", "max_tokens"),
        ("top-p", "top_p"),
        ("stpo", "stop"),
        ("tool", "tools"),
        ("modle", "model"),
        ("responseFormat", "response_format"),
        ("guidedJson", "guided_json"),
        ("adaptor_id", "adapter_id"),
    ],
)
def test_a_near_miss_is_refused_with_the_field_that_it_resembles(name, meant):
    assert meant in refusal(ChatBody, {name: 2}).message.removeprefix(name)


def test_what_proxies_and_frameworks_add_is_no_near_miss():
    text = """request_id session_id rid prompt_id model_id timeout max_retries tags api_token route
        litellm_call_id provider transforms usage stream_interval keep_alive speed n_keep type"""
    names = text.split()
    assert validate(ChatBody, ASKED | dict.fromkeys(names, 1))[1] == names


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [{"role": "user", "contnet": "Hi"}]}, "messages[0].contnet"),
        ({"messages": [{"role": "user", "parts": [{"text": "Hi"}]}]}, "messages[0].parts"),
        ({"messages": [{"role": "assistant", "function_call": {}}]}, "messages[0].function_call"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}},
            "response_format.json_schema.type",
        ),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema"),
        (
            {"tools": [{"type": "function", "function": {"name": "f", "inputSchema": {}}}]},
            "tools[0].function.inputSchema",
        ),
        (
            {"structured_outputs": {"structural_tag": '{"format": {}}'}},
            "structured_outputs.structural_tag.format",
        ),
    ],
)
def test_a_nested_field_whose_loss_would_change_the_answer_is_refused(fields, param):
    assert refusal(ChatBody, fields).refused_fields == [param]


def test_values_that_ask_for_nothing_new_are_taken():
    assert validate(CompletionBody, {"prompt": "a", "n": 3, "best_of": 3})[1] == ["best_of"]
    form = {"file": b"", "top_p": "1.0", "use_beam_search": "False", "chunking_strategy": "auto"}
    assert validate(SpeechForm, form)[1] == list(form)[1:]


def test_an_assistants_refusal_reaches_the_model_as_its_text(stage):
    def prompt_ids(said):
        body = {"messages": [{"role": "assistant", **said}, *ASKED["messages"]]}
        return ask(stage, body | {"return_token_ids": True})[2]["prompt_token_ids"]

    as_part = {"content": [{"type": "refusal", "refusal": "No."}]}
    assert prompt_ids({"refusal": "No."}) == prompt_ids(as_part) == prompt_ids({"content": "No."})


def test_a_chat_gives_the_prompts_ids_at_the_top_level_too(stage):
    body, ids = ASKED | {"return_token_ids": True}, stage.tokenizer.encode("[user]Hi|<|plain|>")
    answer = ask(stage, body)[2]
    assert answer["prompt_token_ids"] == answer["choices"][0]["prompt_token_ids"] == ids
    first, *rest = events(fetch(stage.url, ROUTE, body | {"stream": True})[1])
    assert first["prompt_token_ids"] == ids
    assert not any("prompt_token_ids" in chunk for chunk in rest)
    assert "prompt_token_ids" not in ask(stage, ASKED)[2]


@pytest.mark.parametrize("include_usage", [False, True])
def test_continuous_usage_is_sent_only_with_include_usage(stage, include_usage):
    options = {"continuous_usage_stats": True} | ({"include_usage": True} if include_usage else {})
    chunks = events(fetch(stage.url, ROUTE, ASKED | {"stream": True, "stream_options": options})[1])
    assert {"usage" in chunk for chunk in chunks} == {include_usage}
    answer = ask(stage, ASKED | {"stream_options": options})[2]
    assert answer["choices"][0]["message"]["content"] == SCRIPTS["plain"]
