"""Completions and commands on a tiny T5, whose prompt is the encoder's."""

import json

import openai
import pytest
import torch
from transformers import AutoTokenizer

from tests.support.encoders import tiny_encoder_model
from tests.support.http import metric, openai_client
from tests.support.programs import run_octavo, start_local_server
from tests.support.serving import wait_until_idle

CONTEXT = 12
# Longer than the decoder's context.
PROMPT = "translate English to German: The printer folded each sheet three times, and sewed it."


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("google-t5/t5-small")


@pytest.fixture(scope="module")
def model(tokenizer):
    return tiny_encoder_model("flan-t5", vocab_size=len(tokenizer))


@pytest.fixture(scope="module")
def server(tmp_path_factory, model, tokenizer):
    folder = tmp_path_factory.mktemp("t5")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    settings = {"kv_blocks": 16, "max_model_len": CONTEXT, "served_model_name": ["t5"]}
    with start_local_server(folder, gateway=True, **settings) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai_client(server.url, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def expected(model, tokenizer):
    ids = torch.tensor([tokenizer.encode(PROMPT)])
    (output,) = model.generate(ids, max_length=CONTEXT, use_cache=False)
    return tokenizer.decode(output, skip_special_tokens=True)


def complete(client, **options):
    return client.completions.create(
        **{"model": "t5", "prompt": PROMPT, "temperature": 0} | options
    )


def test_usage_and_metrics_count_the_encoders_tokens(server, client, tokenizer, expected):
    names = ("encoder_tokens_total", "cached_encoder_tokens_total", "step_encoder_tokens_total")
    before = [metric(server.url, f"octavo_{name}") for name in names]
    count = len(tokenizer.encode(PROMPT))
    answers = [complete(client, extra_headers={"X-Octavo-Tenant": name}) for name in "aab"]
    assert [answer.choices[0].text for answer in answers] == [expected] * 3
    assert {(it.usage.prompt_tokens, it.usage.completion_tokens) for it in answers} == {
        (count, CONTEXT - 1)
    }
    assert [it.usage.prompt_tokens_details.cached_tokens for it in answers] == [0, count, 0]
    wait_until_idle(server.address)
    after = [metric(server.url, f"octavo_{name}") for name in names]
    assert [a - b for a, b in zip(after, before, strict=True)] == [3 * count, count, 2 * count]
    assert metric(server.url, "octavo_cross_kv_blocks") == 16
    shown = run_octavo("status", "--server", server.address).stdout
    assert f"{after[2]:,.0f} tokens encoded; 0 of 16 cross-attention blocks in use" in shown


def test_the_prompts_ids_are_the_encoders(client, tokenizer):
    ids, extra = tokenizer.encode(PROMPT), {"return_token_ids": True}
    choices = complete(client, prompt=[PROMPT, [5, 1]], n=2, extra_body=extra).choices
    assert [choice.prompt_token_ids for choice in choices] == [ids, ids, [5, 1], [5, 1]]
    usage = {"include_usage": True, "continuous_usage_stats": True}
    chunks = complete(client, stream=True, stream_options=usage)
    assert {chunk.usage.prompt_tokens for chunk in chunks} == {len(ids)}


def test_offsets_allow_for_the_dropped_first_space(client, tokenizer):
    bias = {tokenizer.convert_tokens_to_ids("▁book"): 100}
    (choice,) = complete(client, logprobs=0, max_tokens=3, logit_bias=bias).choices
    assert (choice.text, choice.logprobs.text_offset) == ("book book book", [0, 4, 9])


def test_what_cannot_be_done_is_refused(client):
    with pytest.raises(openai.BadRequestError, match="echo: the prompt is the encoder's"):
        complete(client, echo=True, logprobs=1)
    limit = client.models.retrieve("t5").max_encoder_tokens
    assert complete(client, prompt=[5] * limit, max_tokens=1).usage.prompt_tokens == limit
    with pytest.raises(openai.BadRequestError) as caught:
        complete(client, prompt=[5] * (limit + 1))
    assert (caught.value.param, caught.value.code) == ("prompt", "context_length_exceeded")
    for call in (
        lambda: client.embeddings.create(model="t5", input="a"),
        lambda: client.audio.translations.create(model="t5", file=b"a"),
    ):
        with pytest.raises(openai.BadRequestError, match="use /v1/completions"):
            call()


def test_generate_and_batch_leave_the_context_to_the_decoder(server, expected, tmp_path):
    assert run_octavo("generate", PROMPT, "--server", server.address).stdout == f"{expected}\n"
    row = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": PROMPT, "temperature": 0}}
    (tmp_path / "in").write_text(json.dumps(row))
    run_octavo("batch", tmp_path / "in", "-o", tmp_path / "out", "--url", server.url)
    body = json.loads((tmp_path / "out").read_text())["response"]["body"]
    assert body["choices"][0]["text"] == expected
