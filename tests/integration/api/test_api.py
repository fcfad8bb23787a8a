"""The Executor's calls, through the Python clients."""

import asyncio
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from transformers import AutoTokenizer

from octavo import AsyncClient, Client, Completion, OctavoError, Usage
from octavo_api.rpc.transport import channel_options
from tests.support.neighbour import assert_same_output
from tests.support.programs import health

TEXT = "The fox 🦊 jumps over\n\n  the dog"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    return AutoTokenizer.from_pretrained(chat_model)


@pytest.mark.parametrize("prompt", [TEXT, CHAT], ids=["text", "chat"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_p": 0.9, "seed": 7}])
def test_every_way_to_generate_gives_the_same_output(
    chat_server, chat_client, tokenizer, prompt, sampling
):
    options = {"max_tokens": 12, "logprobs": True, "ignore_eos": True, **sampling}
    token_ids = chat_client.tokenize(prompt)

    async def generate_asynchronously(prompt):
        async with AsyncClient(chat_server.address) as client, client.multiplex() as multiplexer:
            return [
                await client.generate(prompt, **options),
                Completion.join([piece async for piece in client.stream(prompt, **options)]),
                await multiplexer.generate(prompt, **options),
            ]

    expected = chat_client.generate(prompt, **options)
    assert len(expected.token_ids) == len(expected.logprobs) == 12
    assert expected.text == tokenizer.decode(expected.token_ids, skip_special_tokens=True)
    for form in (prompt, token_ids):
        pieces = list(chat_client.stream(form, **options))
        assert not any(piece.finish_reason or piece.usage for piece in pieces[:-1])
        others = asyncio.run(generate_asynchronously(form))
        for completion in (chat_client.generate(form, **options), Completion.join(pieces), *others):
            assert_same_output(completion, expected)
            assert completion.finish_reason == "length"
            assert completion.usage.num_prompt_tokens == len(token_ids)
            assert completion.usage.num_output_tokens == 12


@pytest.mark.parametrize("text", [TEXT, "", " ", "a<|im_end|>b", "word " * 70_000], ids=len)
def test_text_is_tokenised_as_transformers_does(chat_client, tokenizer, text):
    assert chat_client.tokenize(text) == tokenizer(text).input_ids


def test_a_chat_has_one_bos_when_template_and_tokenizer_both_add_it(chat_client, tokenizer):
    rendered = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    doubled = tokenizer(rendered).input_ids
    assert doubled[:2] == [tokenizer.bos_token_id] * 2
    expected = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True).input_ids
    assert chat_client.tokenize(CHAT) == expected == doubled[1:]
    assert chat_client.generate(CHAT, max_tokens=1).usage.num_prompt_tokens == len(expected)


def test_model_info_describes_the_model(chat_client, plain_client, chat_model, tokenizer):
    info = chat_client.model_info()
    assert (info.model, info.served_names) == (str(chat_model), ["tiny", "little"])
    assert (info.architecture, info.dtype) == ("LlamaForCausalLM", "float32")
    assert (info.vocab_size, info.max_model_len) == (len(tokenizer), 65536)
    assert info.end_token_ids == [tokenizer.eos_token_id]
    assert info.has_tokenizer and info.has_chat_template
    info = plain_client.model_info()
    assert not info.has_tokenizer and not info.has_chat_template


def test_the_async_client_gets_what_the_blocking_one_does(chat_server, chat_client):
    async def ask():
        async with AsyncClient(chat_server.address) as client:
            assert await client.model_info() == chat_client.model_info()
            assert await client.tokenize(CHAT) == chat_client.tokenize(CHAT)
            assert (await client.status()).workers[0].num_blocks == 4096
            for call in (client.generate([-1]), anext(client.stream([-1]))):
                with pytest.raises(OctavoError) as caught:
                    await call
                assert caught.value.code == grpc.StatusCode.INVALID_ARGUMENT
                assert caught.value.field == "prompt"

    asyncio.run(ask())


@pytest.mark.parametrize("options", [{}, {"num_sequences": 1}], ids=["unary", "streamed"])
def test_a_list_of_prompts_gives_a_list_of_answers(chat_server, chat_client, options):
    prompts, options = ["One", "Two", CHAT, [5, 6]], options | {"max_tokens": 4, "request_id": "r"}
    expected = [chat_client.generate(prompt, **options).token_ids for prompt in prompts]

    async def ask():
        async with AsyncClient(chat_server.address) as client:
            return await client.generate(prompts, **options)

    for answers in (chat_client.generate(prompts, **options), asyncio.run(ask())):
        assert [answer.token_ids for answer in answers] == expected
    with pytest.raises(OctavoError, match="this call takes one prompt"):
        next(chat_client.stream(prompts))


def test_the_model_answers_to_its_served_names_only(chat_client, chat_model):
    for name in ("", str(chat_model), "tiny", "little"):
        assert chat_client.generate(TEXT, max_tokens=1, model=name).finish_reason == "length"
    with pytest.raises(OctavoError, match="'large'") as caught:
        chat_client.generate(TEXT, max_tokens=1, model="large")
    assert (caught.value.code, caught.value.field) == (grpc.StatusCode.NOT_FOUND, "model")


def test_tenants_share_no_cached_prefix(plain_server, plain_client):
    # One of another test's prompts may start with the same token.
    plain_client.reset_prefix_cache()
    prompt = list(range(200, 265))
    for tenant in ("first", "second", ""):
        with Client(plain_server.address, tenant=tenant) as client:
            assert client.generate(prompt, max_tokens=1).usage == Usage(65, 0, 1)
            assert client.generate(prompt, max_tokens=1).usage == Usage(65, 64, 1)


@pytest.mark.parametrize(
    ("role", "methods"),
    [
        ("Executor", {"Generate", "GenerateStream", "Multiplex", "Cancel", "Tokenize"}),
        ("Worker", {"GetInfo", "Lease", "Step"}),
    ],
)
def test_health_and_reflection_are_served(plain_server, role, methods):
    address = plain_server.address if role == "Executor" else plain_server.workers[0].address
    service = f"octavo_api.v1.{role}"
    assert health(address) == health(address, service) == "SERVING"
    with grpc.insecure_channel(address, channel_options()) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {service, "grpc.health.v1.Health"} <= set(database.get_services())
        (described,) = database.FindFileContainingSymbol(service).service
    assert methods <= {method.name for method in described.method}


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's memory maps")
def test_only_the_worker_loads_torch(chat_server, chat_client):
    def has_torch(service):
        return any("libtorch" in m.path for m in psutil.Process(service.process.pid).memory_maps())

    chat_client.generate(CHAT, max_tokens=2)
    assert has_torch(chat_server.workers[0])
    assert not has_torch(chat_server.scheduler)
