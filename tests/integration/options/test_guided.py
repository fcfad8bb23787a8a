import asyncio
import json
import re
import shutil

import grpc
import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from octavo import AsyncClient, Completion, OctavoError
from tests.support import serving
from tests.support.checkpoints import SMOL
from tests.support.neighbour import healthy_neighbour
from tests.support.option_servers import serve
from tests.support.schemas import (
    BAD_GUIDES,
    HUGE_ENUM,
    SCHEMAS,
    endless_schema,
    record,
    reference_chain,
)
from tests.support.serving import random_prompts, wait_until_idle, worker_status

PROMPT = "Answer in the form that is asked for:"
SAMPLED = {"temperature": 1.0, "max_tokens": 200}
PERSON = SCHEMAS["two fields"]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def small_server(chat_model, tokenizer, tmp_path_factory):
    """The chat model in few blocks, with padding columns whose logits are the largest."""
    model = AutoModelForCausalLM.from_pretrained(chat_model)
    model.resize_token_embeddings(len(tokenizer) + 100, mean_resizing=False)
    with torch.no_grad():
        model.lm_head.weight[len(tokenizer) :].normal_(0, 20, generator=torch.manual_seed(0))
        logits = model(torch.tensor([tokenizer.encode(PROMPT)])).logits
    assert (logits.argmax(-1) >= len(tokenizer)).all()
    folder = tmp_path_factory.mktemp("padded")
    shutil.copytree(chat_model, folder / "model")
    settings = {"kv_blocks": 16, "tokens_per_block": 16, "max_batch_tokens": 48}
    with serve(folder, model, **settings) as served:
        yield served


def generate_each(address, requests, prompt=PROMPT):
    """Sends them at once. Each is a dict of options."""
    return serving.generate_each(address, [(prompt, options) for options in requests])


def assert_valid(completion, schema):
    assert completion.finish_reason == "end_id", completion.text
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    jsonschema.validate(json.loads(completion.text), schema, format_checker=checker)


def test_200_generations_under_20_schemas_all_validate(chat_server):
    requests = [
        {"json_schema": schema, "seed": seed, **SAMPLED}
        for seed, schema in enumerate(10 * list(SCHEMAS.values()))
    ]
    completions = generate_each(chat_server.address, requests)
    for request, completion in zip(requests, completions, strict=True):
        assert_valid(completion, request["json_schema"])
    assert len(completions) == 200 and len({c.text for c in completions}) > 150
    wait_until_idle(chat_server.address)


@pytest.mark.parametrize(
    ("guide", "pattern"),
    [
        ({"regex": r"[A-Z][a-zé]{2,9} \d{1,3}(\.\d)?"}, r"[A-Z][a-zé]{2,9} [0-9]{1,3}(\.[0-9])?"),
        ({"ebnf": 'root ::= word "s" (", " word)?\nword ::= [a-z]{1,6}'}, "[a-z]+s(, [a-z]+)?"),
        ({"ebnf": 'start: "(" N ("+" N)~1..3 ")"\nN: /[0-9]{1,2}/'}, r"\(\d\d?(\+\d\d?){1,3}\)"),
        ({"choices": ["yes", "yes, but", "no", "😀"]}, "yes|yes, but|no|😀"),
    ],
)
def test_the_other_guides_give_their_language(chat_server, guide, pattern):
    requests = [guide | SAMPLED | {"seed": seed} for seed in range(8)]
    completions = generate_each(chat_server.address, requests)
    for completion in completions:
        assert completion.finish_reason == "end_id"
        assert re.fullmatch(pattern, completion.text)
    assert len({c.text for c in completions}) > 1


def test_a_structural_tag_takes_over_where_the_model_is_made_to_trigger_it(chat_server, tokenizer):
    begin, end = "<reponame>", "<filename>"  # special tokens
    tag = {
        "structures": [{"begin": f"{begin}a", "schema": PERSON, "end": end}],
        "triggers": [begin],
    }
    ids = tokenizer.convert_tokens_to_ids([begin, end])
    options = SAMPLED | {"structural_tag": tag, "shown_token_ids": ids, "seed": 0}
    free, triggered = generate_each(
        chat_server.address, [options | {"max_tokens": 8}, options | {"logit_bias": {ids[0]: 99.0}}]
    )
    assert len(free.token_ids) == 8 and begin not in free.text
    *calls, _ = triggered.text.split(end)
    assert len(calls) > 1
    for call in calls:
        assert call.startswith(f"{begin}a")
        jsonschema.validate(json.loads(call.removeprefix(f"{begin}a")), PERSON)


def test_any_json(chat_server, tokenizer):
    # Left alone, a random model opens a string and hardly ever closes it.
    pushes = {'"': 8.0, "[": 8.0, "{": 8.0, "]": 9.0, "}": 9.0}
    bias = {tokenizer.convert_tokens_to_ids(token): push for token, push in pushes.items()}
    requests = [{"any_json": True, "logit_bias": bias, "seed": s, **SAMPLED} for s in range(12)]
    completions = generate_each(chat_server.address, requests)
    assert {c.finish_reason for c in completions} == {"end_id"}
    assert len({type(json.loads(c.text)) for c in completions}) > 1


def test_a_bad_guide_fails_alone(chat_server, chat_client):
    overflow = json.dumps(reference_chain(10_000, lambda link: {"items": link}))
    with healthy_neighbour(chat_server.address):
        for kind, value, text in [*BAD_GUIDES, ("json_schema", overflow, "nested too deeply")]:
            with pytest.raises(OctavoError, match=text) as refusal:
                chat_client.generate(PROMPT, **{kind: value}, **SAMPLED)
            assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT
            assert f"guide.{kind}" in str(refusal.value)
        assert_valid(chat_client.generate(PROMPT, json_schema=HUGE_ENUM, **SAMPLED), HUGE_ENUM)


def test_abandoned_compiles_leave_the_compilers_free(chat_server):
    """Left to run, these would take the tenant's two compilers for 200 s."""

    async def run():
        async with AsyncClient(chat_server.address) as client:
            for number in range(0, 40, 4):
                schemas = map(endless_schema, range(number, number + 4))
                calls = (client.generate(PROMPT, json_schema=it) for it in schemas)
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(asyncio.gather(*calls), 0.25)
            return await asyncio.wait_for(client.generate(PROMPT, regex="free", **SAMPLED), 60)

    assert asyncio.run(run()).text == "free"
    wait_until_idle(chat_server.address)


def test_a_guide_that_fails_midway_fails_alone(chat_server, chat_client):
    regex = "123[a-z ]*[a-m][a-z ]{40}!"
    with healthy_neighbour(chat_server.address), pytest.raises(OctavoError, match="too many"):
        chat_client.generate(PROMPT, regex=regex, seed=0, **SAMPLED)


def test_padding_is_never_picked(small_server, tokenizer):
    requests = [
        {"temperature": temperature, "seed": 0, "top_logprobs": 5, "logprobs": True, **guide}
        for temperature in (0.0, 1.0)
        for guide in (
            {"json_schema": PERSON, "max_tokens": 100},
            {"regex": ".*", "max_tokens": 8},
            {"max_tokens": 8},
        )
    ]
    completions = generate_each(small_server.address, requests)
    for completion in completions:
        listed = [token_id for top in completion.top_logprobs for token_id in top]
        assert listed and max(completion.token_ids + listed) < len(tokenizer)
    for completion in completions[::3]:
        assert_valid(completion, PERSON)


@pytest.mark.parametrize("options", [{"min_tokens": 20}, {"ignore_eos": True}])
@pytest.mark.parametrize("picking", [{}, {"temperature": 1.0}, {"beam_width": 2}])
def test_a_complete_output_that_may_not_end_stops_cleanly(
    chat_server, chat_client, tokenizer, options, picking
):
    result = chat_client.generate(PROMPT, choices=["yes"], max_tokens=30, **options, **picking)
    assert {sequence.finish_reason for sequence in result.sequences} == {"no_token_allowed"}
    assert result.text == tokenizer.decode(result.token_ids) == "yes"
    wait_until_idle(chat_server.address)


def test_min_tokens_holds_where_the_guide_can_go_on(chat_client, tokenizer):
    eager = {tokenizer.eos_token_id: 100.0}
    result = chat_client.generate(PROMPT, regex="[0-9]+", min_tokens=6, logit_bias=eager, **SAMPLED)
    assert result.finish_reason == "end_id" and re.fullmatch("[0-9]{6}", result.text)


def test_bans_that_leave_the_guide_nothing_stop_cleanly(chat_client, tokenizer):
    result = chat_client.generate(PROMPT, regex="12", bad_words=[tokenizer.encode("2")], **SAMPLED)
    assert (result.text, result.finish_reason) == ("1", "no_token_allowed")
    assert result.usage.num_output_tokens == len(result.token_ids) == 1


def test_a_requests_own_end_id_waits_for_the_guide(chat_client, tokenizer):
    (nine,) = tokenizer.encode("9")
    options = {"end_id": nine, "logit_bias": {nine: 100.0}}
    result = chat_client.generate(PROMPT, regex="[0-9]{3,9}", **options, **SAMPLED)
    assert re.fullmatch("[0-8]{3}", result.text)
    assert (result.token_ids[-1], result.finish_reason) == (nine, "end_id")


def test_each_of_several_sequences_follows_the_guide(chat_server, chat_client):
    options = {"json_schema": PERSON, **SAMPLED}
    sequences = chat_client.generate(PROMPT, num_sequences=4, seed=3, **options).sequences
    alone = generate_each(chat_server.address, [options | {"seed": 3 + i} for i in range(4)])
    assert [s.token_ids for s in sequences] == [c.token_ids for c in alone]
    for sequence in sequences:
        assert_valid(sequence, PERSON)


def test_each_beam_follows_the_guide(chat_server, chat_client):
    beams = chat_client.generate(PROMPT, json_schema=PERSON, beam_width=4, max_tokens=200).sequences
    assert len({tuple(beam.token_ids) for beam in beams}) == 4
    for beam in beams:
        assert_valid(beam, PERSON)
    # Fewer outputs exist than beams, and none may be made up.
    few = chat_client.generate(PROMPT, choices=["1", "2"], beam_width=4, max_tokens=200).sequences
    assert sorted((b.text, b.finish_reason) for b in few[:2]) == [("1", "end_id"), ("2", "end_id")]
    assert [(b.token_ids, b.finish_reason) for b in few[2:]] == [([], "no_token_allowed")] * 2
    wait_until_idle(chat_server.address)


def test_scheduling_changes_no_answer(chat_server, chat_client, small_server):
    text = {"type": "string", "minLength": 60, "maxLength": 70}
    schema = record(name=text, story=text)
    request = {
        "json_schema": schema,
        "seed": 7,
        "frequency_penalty": 1.0,
        "metrics": True,
    } | SAMPLED
    (prompt,) = random_prompts([54], 49_000)
    # Each has a tenant of its own, so that none finds the prompt cached.
    alone = chat_client.generate(prompt, tenant="unchanged alone", **request)
    assert_valid(alone, schema)

    endless = {"seed": 1, "temperature": 1.0, "ignore_eos": True, "metrics": True}
    guides = {"guided": {"regex": ".*"}, "free": {}}
    streams = {
        name: chat_client.stream(prompt, request_id=name, **endless, **guide)
        for name, guide in guides.items()
    }
    firsts = {name: next(stream) for name, stream in streams.items()}
    batched = chat_client.generate(prompt, tenant="unchanged batch", **request)
    for name, stream in streams.items():
        chat_client.cancel(name)
        beside = Completion.join([firsts[name], *stream])
        assert beside.metrics.first_step < batched.metrics.first_step < beside.metrics.last_step

    chunked = small_server.generate(prompt, **request)
    assert worker_status(small_server.address).peak_step_tokens == 48 < len(prompt)
    # Four prompts fit in the blocks, and outgrow them after ten tokens each.
    crowd = small_server.generate_together([(prompt, request | {"tenant": t}) for t in "abcd"])
    wait_until_idle(small_server.address)
    # One was paused in the middle of its output: it took more steps than it has tokens.
    assert any(
        c.metrics.num_preemptions and c.metrics.last_step - c.metrics.first_step > len(c.token_ids)
        for c in crowd
    )
    for completion in (batched, chunked, *crowd):
        assert (completion.token_ids, completion.usage) == (alone.token_ids, alone.usage)
