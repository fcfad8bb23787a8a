"""all-MiniLM-L6-v2 through the gateway and the clients, against sentence-transformers."""

import asyncio
import base64
import json

import grpc
import numpy as np
import openai
import pytest
from sentence_transformers import SentenceTransformer

from octavo import AsyncClient, Client, OctavoError
from octavo_api.rpc.channels import Credentials, open_channel
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from octavo_api.v1.request_pb2 import GenerateRequest
from tests.support.adapters import save_peft
from tests.support.http import fetch, metric, openai_client, strict_json
from tests.support.programs import assert_clear_error, run_octavo, start_local_server
from tests.support.serving import gathering, wait_until_idle, worker_status

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["a", " An Octavo has eight leaves.\r\n", "Grüße, 書 🦊", "folded three times " * 20]
TEXTS += [f"page {number} of the book" for number in range(20)]
LONG = "sixteen pages " * 200


@pytest.fixture(scope="module")
def library():
    return SentenceTransformer(MINILM, device="cpu")


@pytest.fixture(scope="module")
def expected(library):
    return library.encode(TEXTS)


@pytest.fixture(scope="module")
def server():
    with start_local_server(MINILM, gateway=True, dtype="float32") as server:
        yield server
        wait_until_idle(server.address)


@pytest.fixture(scope="module")
def client(server):
    with openai_client(server.url, max_retries=0) as client:
        yield client


def vectors(client, inputs, model=MINILM, **options):
    answer = client.embeddings.create(model=model, input=inputs, **options)
    assert [item.index for item in answer.data] == list(range(len(answer.data)))
    return np.array([item.embedding for item in answer.data])


def assert_close(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_batch_matches_and_is_counted(server, client, library, expected):
    names = ("encoder_tokens_total", "step_encoder_tokens_total", "request_seconds_count")
    names += ("queue_seconds_count", "prompt_tokens_total", "output_tokens_total")
    before = np.array([metric(server.url, f"octavo_{name}") for name in names])
    num_steps = worker_status(server.address).num_steps
    answer = client.embeddings.create(model=MINILM, input=TEXTS)
    assert worker_status(server.address).num_steps - num_steps == 1
    assert_close([item.embedding for item in answer.data], expected)
    count = sum(map(len, library.tokenizer(TEXTS).input_ids))
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (count, count)
    wait_until_idle(server.address)
    growth = [metric(server.url, f"octavo_{name}") for name in names] - before
    assert growth.tolist() == [count, count, len(TEXTS), len(TEXTS), 0, 0]


def test_batches_of_any_lengths_keep_their_order_and_count_each_input(server, client, library):
    # The first batch takes two sequences, and the last input travels alone.
    texts = [f"{n} " + "sixteen pages " * (100 if n < 12 else n % 3) for n in range(129)]
    theirs, ids = library.encode(texts), library.tokenizer(texts).input_ids
    with Client(server.address, tenant="batches") as own:
        assert_close(own.embed(ids), theirs)
        (row,) = own.usage(tenant="batches")
    assert (row.num_requests, row.num_prompt_tokens) == (129, sum(map(len, ids)))
    assert_close(vectors(client, texts[12:]), theirs[12:])


def test_a_step_may_hold_more_inputs_than_it_has_rows(server, expected):
    with Client(server.address) as own:
        num_batches = own.model_info().max_batch_size // 128 + 3
        with gathering(server, num_batches):
            ours = own.embed(TEXTS[-2:] * 64 * num_batches)
    assert_close(ours, np.tile(expected[-2:], (64 * num_batches, 1)))


@pytest.mark.parametrize(
    ("prompt", "output", "field"),
    [
        ({"batch": {}}, {}, "prompt.batch"),
        ({"batch": {"prompts": [{"text": "a"}] * 129}}, {}, "prompt.batch"),
        ({"batch": {"prompts": [{"batch": {"prompts": [{"text": "a"}]}}]}}, {}, "prompt.batch"),
        ({"batch": {"prompts": [{"text": "a"}]}}, {"encoder_output": True}, "prompt.batch"),
        ({"batch": {"prompts": [{"text": "a"}]}, "truncate_end": True}, {}, "prompt.truncate_end"),
        ({"batch": {"prompts": [{"text": "a"}, {}]}}, {}, "prompt"),
    ],
)
def test_a_bad_batch_is_refused_by_name(server, prompt, output, field):
    request = GenerateRequest(prompt=prompt, output={"embedding": True} | output)
    channel = open_channel(server.address, Credentials())
    with channel, pytest.raises(grpc.RpcError) as caught:
        list(ExecutorStub(channel).GenerateStream(request))
    assert OctavoError.from_rpc(caught.value).field == field


def test_every_form_of_input_and_output(server, client, library, expected):
    ids = library.tokenizer(TEXTS[:3]).input_ids
    assert_close(vectors(client, TEXTS[1], encoding_format="float"), expected[1:2])
    assert_close(vectors(client, ids[1]), expected[1:2])
    assert_close(vectors(client, ids), expected[:3])
    body = {"input": TEXTS[0], "encoding_format": "base64"}
    (item,) = strict_json(fetch(server.url, "/v1/embeddings", body)[1])["data"]
    assert_close(np.frombuffer(base64.b64decode(item["embedding"]), "<f4"), expected[0])


def test_another_tokenizers_ids_are_refused_with_the_fix(client):
    # These are tiktoken's ids for "Hello world", as LangChain sends them.
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        vectors(client, [[9906, 1917]])


def test_dimensions_are_cut_and_renormalised(client, library):
    theirs = library.encode(TEXTS[:2], truncate_dim=32, normalize_embeddings=True)
    assert_close(vectors(client, TEXTS[:2], dimensions=32), theirs)


def test_a_long_text_is_cut_only_if_asked(client, library):
    with pytest.raises(openai.BadRequestError, match="1 to 256 tokens") as caught:
        vectors(client, ["short", LONG])
    assert (caught.value.param, caught.value.code) == ("input[1]", "context_length_exceeded")
    theirs = library.encode([LONG])
    for extra in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        assert_close(vectors(client, LONG, extra_body=extra), theirs)


def test_an_adapter_is_a_model(server, client, library, expected, tmp_path):
    adapted = save_peft(tmp_path, library[0].auto_model, target_modules=["query", "value"])
    with Client(server.address) as control:
        control.add_adapter("tuned", tmp_path)
    hidden = adapted(**library.tokenizer(TEXTS[1], return_tensors="pt")).last_hidden_state
    mean = hidden.mean(dim=1).detach().numpy()
    ours = vectors(client, TEXTS[1], model="tuned")
    assert_close(ours, mean / np.linalg.norm(mean))
    assert np.abs(ours - expected[1]).max() > 1e-3
    with pytest.raises(openai.NotFoundError):
        vectors(client, "a", model="text-embedding-3-small")


def test_a_split_does_not_divide_one_calls_vectors(server, library, tmp_path):
    with Client(server.address) as control:
        for seed, percent in enumerate((None, 50)):
            save_peft(tmp_path, library[0].auto_model, seed, target_modules=["query"])
            control.add_adapter("split", tmp_path, canary_percent=percent)
        digest = control.generate(TEXTS[0], adapter="split", embedding=True).adapter_digest
        # With a request id, each text is a request of its own.
        ours = control.embed(TEXTS, adapter="split", request_id="each")
        assert_close(ours, control.embed(TEXTS, adapter=f"split@{digest}"))


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": None}, "input"),
        ({"input": ""}, "input"),
        ({"input": []}, "input"),
        ({"input": ["a", ""]}, "input[1]"),
        ({"input": ["a", 5]}, "input"),
        ({"input": [[101, 102], [101, 30522, 102]]}, "input[1]"),
        ({"input": [[101, 102]] * 140 + [[101, 30522, 102], [101, 102]]}, "input[140]"),
        ({"input": ["a"] * 128 + [LONG]}, "input[128]"),
        ({"input": ["a"] * 2049}, "input"),
        ({"dimensions": 0}, "dimensions"),
        ({"dimensions": 385}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
        ({"input": [101, 102], "truncate": True}, "truncate"),
        ({"language_adapter": "de_DE"}, "language_adapter"),
        ({"normalize": False}, "normalize"),
    ],
)
def test_a_bad_field_is_refused_by_name(server, body, param):
    status, data = fetch(server.url, "/v1/embeddings", {"input": "a"} | body)
    assert (status, strict_json(data)["error"]["param"]) == (400, param)


def test_whatever_would_generate_is_pointed_here(server, client):
    for call in (
        lambda: client.completions.create(model=MINILM, prompt="a"),
        lambda: client.chat.completions.create(model=MINILM, messages=[]),
        lambda: client.audio.transcriptions.create(model=MINILM, file=b"a"),
    ):
        with pytest.raises(openai.BadRequestError, match="generates nothing; use /v1/embeddings"):
            call()
    assert_clear_error(run_octavo("generate", "a", "--server", server.address), "generates nothing")
    with Client(server.address) as own, pytest.raises(OctavoError, match="takes no audio"):
        own.transcribe(b"a")


def test_the_clients_embed_one_text_or_many(server, library, expected):
    # More than a client keeps open at once.
    many, theirs = TEXTS[:2] * 70, np.tile(expected[:2], (70, 1))

    async def run():
        async with AsyncClient(server.address) as client:
            assert_close(await client.embed(TEXTS[1]), expected[1])
            assert_close(await client.embed(many, request_id="many"), theirs)
            with pytest.raises(OctavoError, match="1 to 256 tokens"):
                await client.embed(["a", LONG, "b"])

    asyncio.run(run())
    with Client(server.address) as client:
        assert_close(client.embed(TEXTS[1]), expected[1])
        assert_close(client.embed(library.tokenizer.encode(TEXTS[1])), expected[1])
        assert_close(client.embed(TEXTS[:1]), expected[:1])
        assert_close(client.embed(many), theirs)
        with pytest.raises(OctavoError, match="1 to 256 tokens"):
            client.embed(["a", LONG, "b"])


def test_a_batch_file_may_ask_for_embeddings(server, expected, tmp_path):
    row = {"custom_id": "a", "url": "/v1/embeddings", "body": {"input": TEXTS[1]}}
    (tmp_path / "in").write_text(json.dumps(row))
    result = run_octavo("batch", tmp_path / "in", "-o", tmp_path / "out", "--url", server.url)
    assert result.returncode == 0, result.stderr
    body = json.loads((tmp_path / "out").read_text())["response"]["body"]
    assert_close(body["data"][0]["embedding"], expected[1])
