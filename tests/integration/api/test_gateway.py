"""The openai package, against a model whose answers transformers and peft can check."""

import signal

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import parity
from tests.support.http import events, fetch, openai_client, sent, strict_json
from tests.support.programs import OCTAVO, Program, free_port, start_worker
from tests.support.served_adapters import make_sample
from tests.support.serving import wait_for

ASKED = [{"role": "user", "content": "Hello"}]
PROMPT = "Café au lait, 咖啡"
IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def client(chat_server):
    with openai_client(chat_server.url) as client:
        yield client


@pytest.fixture(scope="module")
def model(chat_model):
    return AutoModelForCausalLM.from_pretrained(chat_model)


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    return AutoTokenizer.from_pretrained(chat_model)


def complete(client, extra=None, **options):
    options = {"model": "tiny", "prompt": PROMPT, "max_tokens": 8, "temperature": 0} | options
    return client.completions.create(extra_body=IDS | (extra or {}), **options)


def chat(client, extra=None, **options):
    options = {"model": "tiny", "messages": ASKED, "max_tokens": 8, "temperature": 0} | options
    return client.chat.completions.create(extra_body=IDS | (extra or {}), **options)


def greedy(model, prompt, count=8, **options):
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **options)
    return ids[0, len(prompt) :].tolist()


def test_a_chat_has_the_templates_tokens_and_transformers_answer(client, model, tokenizer):
    answer = chat(client, logprobs=True, top_logprobs=3)
    (choice,) = answer.choices
    prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]
    assert choice.prompt_token_ids == prompt and prompt[1] != tokenizer.bos_token_id == prompt[0]
    assert choice.token_ids == greedy(model, prompt)
    assert choice.message.content == tokenizer.decode(choice.token_ids)
    assert (answer.model, choice.message.role, choice.finish_reason) == (
        "tiny",
        "assistant",
        "length",
    )
    usage = answer.usage
    assert (usage.prompt_tokens, usage.total_tokens) == (len(prompt), len(prompt) + 8)
    expected = parity.teacher_forced(model, prompt, choice.token_ids).topk(3).values
    entries = choice.logprobs.content
    tops = torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in entries])
    assert (tops - expected).abs().max() < 1e-3
    assert [entry.logprob for entry in entries] == tops[:, 0].tolist()
    data = b"".join(bytes(entry.bytes) for entry in entries)
    assert data.decode(errors="replace") == choice.message.content


def test_parts_and_the_developers_role_are_plain_messages(client):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    given = [{"role": "developer", "content": parts[:1]}, {"role": "user", "content": parts}]
    plain = [{"role": "system", "content": "a"}, {"role": "user", "content": "a\nb"}]
    assert chat(client, messages=given).choices == chat(client, messages=plain).choices


def test_a_last_message_can_be_continued(client, tokenizer):
    messages = [*ASKED, {"role": "assistant", "content": "Good"}]
    (choice,) = chat(client, {"continue_final_message": True}, messages=messages).choices
    assert tokenizer.decode(choice.prompt_token_ids).endswith("assistant\nGood")


def test_a_template_with_no_place_for_tools_gets_them_as_text(client, tokenizer):
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    history = [*ASKED, {"role": "assistant", "content": None, "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": "1", "content": "Noon"})
    tools = [{"type": "function", "function": {"name": "now", "description": "The time"}}]
    text = tokenizer.decode(chat(client, messages=history, tools=tools).choices[0].prompt_token_ids)
    assert "The time" in text and '<tool_call>{"name": "now", "arguments": {}}</tool_call>' in text
    assert "user\n<tool_response>Noon</tool_response>" in text


def test_a_batch_of_prompts_in_any_form(client, model, tokenizer):
    texts = [PROMPT, "Two"]
    ids = tokenizer(texts)["input_ids"]
    expected = [greedy(model, prompt) for prompt in ids for _ in range(2)]
    for prompts in (texts, ids):
        answer = complete(client, prompt=prompts, n=2)
        assert [(c.index, c.token_ids) for c in answer.choices] == list(enumerate(expected))
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
            sum(map(len, ids)),
            32,
        )
    assert complete(client, prompt=ids[0]).choices[0].text == tokenizer.decode(expected[0])


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_an_echo_scores_the_prompt_even_when_it_is_cached(client, model, tokenizer, max_tokens):
    prompt = f"{PROMPT}<|im_end|>" * 5
    for _ in range(2):
        answer = complete(client, prompt=prompt, echo=True, logprobs=2, max_tokens=max_tokens)
        (choice,) = answer.choices
        ids, scores = choice.prompt_token_ids + choice.token_ids, choice.logprobs
        assert choice.text == prompt + tokenizer.decode(choice.token_ids)
        assert answer.usage.completion_tokens == len(choice.token_ids) == max_tokens
        expected = parity.chosen(parity.teacher_forced(model, ids[:1], ids[1:]), ids[1:])
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        assert (torch.tensor(scores.token_logprobs[1:]) - expected).abs().max() < 1e-3
        # The first is the BOS, which has no text.
        for token, offset in list(zip(scores.tokens, scores.text_offset, strict=True))[1:]:
            assert token.startswith("bytes:") or choice.text.startswith(token, offset)


def test_filtered_tokens_leave_the_json_strict(chat_server):
    body = {"prompt": PROMPT, "max_tokens": 4, "echo": True, "logprobs": 5, "top_k": 1}
    status, data = fetch(chat_server.url, "/v1/completions", body)
    tops = strict_json(data)["choices"][0]["logprobs"]["top_logprobs"]
    assert status == 200 and len(tops[-1]) == 5 and min(tops[-1].values()) > -100
    body = {"messages": ASKED, "logprobs": True, "top_logprobs": 5}
    body["structured_outputs"] = {"choice": ["yes", "no"]}
    status, data = fetch(chat_server.url, "/v1/chat/completions", body)
    (choice,) = strict_json(data)["choices"]
    assert status == 200 and choice["message"]["content"] in ("yes", "no")
    assert len(choice["logprobs"]["content"][0]["top_logprobs"]) == 5


@pytest.mark.parametrize("create", [complete, chat])
def test_a_stream_adds_up_to_the_whole_and_ends_each_choice_once(client, create):
    options = {"n": 2, "temperature": 1, "seed": 7, "logprobs": 1 if create is complete else True}
    whole = create(client, **options)
    *chunks, last = create(client, stream=True, stream_options={"include_usage": True}, **options)
    assert whole.choices[0].token_ids != whole.choices[1].token_ids
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + ["length"]
        assert [i for c in own for i in c.token_ids] == choice.token_ids
        if create is chat:
            assert "".join(c.delta.content or "" for c in own) == choice.message.content
            assert sum(len(c.logprobs.content) for c in own) == 8
        else:
            assert "".join(c.text for c in own) == choice.text
            assert [o for c in own for o in c.logprobs.text_offset] == choice.logprobs.text_offset
    assert last.choices == [] and {chunk.usage for chunk in chunks} == {None}
    counts = (last.usage.prompt_tokens, last.usage.completion_tokens)
    assert counts == (len(whole.choices[0].prompt_token_ids), 16)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.5, "seed": 3},
        {"temperature": 1, "seed": 3, "top_k": 3},
        {"temperature": 1, "seed": 3, "top_p": 0.01},
        {"temperature": 1, "seed": 3, "min_p": 0.5},
        {"temperature": 0, "presence_penalty": -20},
        {"temperature": 0, "frequency_penalty": -20},
        {"temperature": 0, "repetition_penalty": 0.05},
    ],
    ids=str,
)
def test_sampling_fields_reach_the_sampler(client, chat_client, options):
    ids = complete(client, options).choices[0].token_ids
    assert ids == chat_client.generate(PROMPT, max_tokens=8, **options).token_ids
    assert ids != complete(client).choices[0].token_ids


def test_the_ways_to_end(client, tokenizer):
    def ending(extra=None, **options):
        (choice,) = complete(client, extra, **options).choices
        return len(choice.token_ids), choice.finish_reason

    (plain,) = complete(client).choices
    stop = tokenizer.decode(plain.token_ids[3:5])
    assert complete(client, stop=stop).choices[0].text == plain.text.partition(stop)[0]
    assert ending(stop=["", stop]) == (5, "stop")
    assert ending({"stop_token_ids": plain.token_ids[2:3]}) == (3, "stop")
    eager = {"logit_bias": {str(tokenizer.eos_token_id): 100}}
    assert ending(**eager) == (1, "stop")
    assert ending({"min_tokens": 4}, **eager) == (5, "stop")
    assert ending({"ignore_eos": True}, **eager) == (8, "length")
    assert chat(client, max_completion_tokens=2).usage.completion_tokens == 2


def test_cached_tokens_are_shared_only_within_a_tenant_and_a_salt(client):
    def num_cached(tenant, salt=None):
        headers = {"X-Octavo-Tenant": tenant}
        answer = complete(client, {"cache_salt": salt}, prompt=[9] * 40, extra_headers=headers)
        return answer.usage.prompt_tokens_details.cached_tokens

    asked = [("a",), ("a",), ("b",), ("a", "s"), ("a", "s")]
    assert [num_cached(*own) for own in asked] == [0, 39, 0, 0, 39]


def test_names_and_adapters_are_models(client, chat_client, chat_model, model, tmp_path):
    sample = make_sample(tmp_path, model)
    chat_client.add_adapter("poet", sample.folder)
    try:
        cards = {card.id: card.parent for card in client.models.list()}
        assert cards == {"tiny": None, "little": None, str(chat_model): None, "poet": "tiny"}
        answers = {name: complete(client, model=name).choices[0] for name in cards}
    finally:
        chat_client.remove_adapter("poet")
    poet = answers.pop("poet")
    assert poet.token_ids == greedy(sample.model, poet.prompt_token_ids)
    assert all(
        own.token_ids == answers["tiny"].token_ids != poet.token_ids for own in answers.values()
    )


def test_a_gateway_outlives_its_scheduler(plain_model):
    port = free_port()
    endless = {"prompt": [5], "ignore_eos": True, "stream": True}
    with (
        start_worker(plain_model, "--kv-blocks", 4096) as worker,
        Program(*OCTAVO, "gateway", "--server", f"127.0.0.1:{port}", "--http-port", 0) as gateway,
    ):
        url = gateway.wait_for_line("listening on ")
        assert (fetch(url, "/health")[0], fetch(url, "/health/live")[0]) == (503, 200)
        command = ("scheduler", "--port", port, "--worker-address", worker.wait_until_ready())
        with Program(*OCTAVO, *command) as scheduler:
            gateway.wait_until_ready()
            with sent(url, "/v1/completions", endless) as connection:
                response = connection.getresponse()
                scheduler.process.send_signal(signal.SIGKILL)
                assert events(response.read())[-1]["error"]["type"] == "server_error"
        with openai_client(url, max_retries=0) as client:
            with pytest.raises(openai.InternalServerError, match="503"):
                client.completions.create(model="", prompt=[5])
            assert b"octavo_scheduler_up 0" in fetch(url, "/metrics")[1]
            with Program(*OCTAVO, *command):
                wait_for(lambda: fetch(url, "/health")[0] == 200, "the gateway to recover")
                assert client.completions.create(model="", prompt=[5], max_tokens=1).choices
