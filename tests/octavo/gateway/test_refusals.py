"""Bad requests get OpenAI's errors, and name their cause."""

import gzip
import json

import openai
import pytest

from tests.support.http import fetch, sent
from tests.support.scripted_chat import MAX_BODY_BYTES

ASKED = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def with_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


def refusal(create, **options):
    with pytest.raises(openai.BadRequestError) as caught:
        create(**options)
    error = caught.value
    assert error.type == "invalid_request_error"
    assert error.body["message"].startswith(f"{error.param}: ")
    return error


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"min_p": 2}, "min_p"),
        ({"n": 0}, "n"),
        ({"n": 129}, "n"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 1 << 40}, "max_tokens"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"logprobs": 1000}, "logprobs"),
        ({"stop": ["a"] * 33}, "stop"),
        ({"stop_token_ids": [99999]}, "stop_token_ids"),
        ({"cache_salt": "s" * 257}, "cache_salt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [99999]}, "prompt"),
        ({"prompt": [1.5]}, "prompt"),
        ({"prompt": ["fine", ""]}, "prompt"),
        ({"prompt": ["a"] * 2049}, "prompt"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "end"}, "suffix"),
        ({"use_beam_search": True, "n": 65}, "beam_width"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"response_format": with_schema({"type": "nothing"})}, "response_format"),
        ({"response_format": {"type": "structural_tag"}}, "response_format"),
        ({"response_format": {"type": "structural_tag", "format": {}}}, "response_format.format"),
        ({"response_format": {"type": "text", "triggers": ["a"]}}, "response_format"),
        ({"structured_outputs": {"structural_tag": "{"}}, "structured_outputs.structural_tag"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_completion(client, fields, param, stream):
    options = {"model": "actor", "prompt": "Hi", "max_tokens": 1, "stream": stream}
    assert refusal(client.completions.create, extra_body=fields, **options).param == param


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": TOOL | {"function": {"name": "g"}}}, "tool_choice"),
        ({"tools": [TOOL, TOOL]}, "tools"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"modalities": ["text", "audio"]}, "modalities"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_chat(client, fields, param):
    create = client.chat.completions.create
    assert refusal(create, model="actor", messages=ASKED, extra_body=fields).param == param


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [5] * 4097},
        {"prompt": "a", "max_tokens": 4096},
        {"prompt": "a" * 500_000},
        {"prompt": "", "extra_body": {"prompt": [5] * 100_000}},
    ],
    ids=["ids", "max_tokens", "hopeless text", "hopeless ids"],
)
def test_a_stream_beyond_the_context_gets_no_headers_first(client, fields):
    error = refusal(client.completions.create, model="actor", stream=True, **fields)
    assert error.code == "context_length_exceeded"


def test_an_empty_prompt_is_not_too_long(client):
    assert refusal(client.completions.create, model="actor", prompt="").code is None


def test_a_batch_that_could_never_fit_is_not_told_to_retry(client):
    error = refusal(client.completions.create, model="actor", prompt=["a" * 200_000] * 16, n=128)
    assert "max_open_bytes" in error.message


def test_brackets_count_only_outside_strings(client):
    options = {"model": "actor", "prompt": "a", "max_tokens": 1}
    assert client.completions.create(user='\\"[{\\' * 40_000, **options).choices
    with pytest.raises(openai.BadRequestError, match="32768 objects and arrays"):
        client.completions.create(extra_body={"metadata": ["\\", *[{}] * 40_000]}, **options)


def test_without_max_tokens_an_answer_fills_the_context(stage, client):
    extra = {"ignore_eos": True}
    answer = client.completions.create(model="actor", prompt=[5] * 4070, extra_body=extra)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (4096, "length")


@pytest.mark.parametrize("name", ["absent", "a/b c", "x" * 1000])
def test_an_unknown_model(client, name):
    with pytest.raises(openai.NotFoundError) as caught:
        client.chat.completions.create(model=name, messages=ASKED)
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve(name)


@pytest.mark.parametrize(
    ("body", "headers", "status", "phrase"),
    [
        (b"", {}, 400, "not valid JSON"),
        (b'{"prompt": "a",}', {}, 400, "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', {}, 400, "not valid JSON"),
        (b'{"prompt": "\\ud800"}', {}, 400, "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', {}, 400, "not valid JSON"),
        (b'["a"]', {}, 400, "must be an object"),
        (b'{"prompt": ' + b"[" * 30_000 + b"]" * 30_000 + b"}", {}, 400, "200 levels"),
        (gzip.compress(b"{}", mtime=0), {"Content-Encoding": "gzip"}, 415, "compressed"),
        ([b" " * MAX_BODY_BYTES, b"{}"], {}, 413, "max_http_body_bytes"),
        # Refused from its headers: the rest is never sent.
        (b"{", {"Content-Length": str(1 << 40)}, 413, "max_http_body_bytes"),
        (b"{", {"Content-Length": "2"}, 408, "no more of the body"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body(stage, body, headers, status, phrase):
    got, data = fetch(stage.strict_url, "/v1/completions", body, headers)
    assert got == status and phrase in json.loads(data)["error"]["message"]
    fine = b'\xef\xbb\xbf{"prompt": "a", "max_tokens": 1, "user": "u", "seed": null}'
    assert fetch(stage.strict_url, "/v1/completions", fine)[0] == 200


@pytest.mark.parametrize(("route", "status"), [("/v1/nothing", 404), ("/v1/completions", 405)])
def test_a_wrong_route(stage, route, status):
    with sent(stage.url, route) as connection:
        response = connection.getresponse()
        assert response.status == status and response.headers["X-Request-Id"]
        assert route in json.load(response)["error"]["message"]
