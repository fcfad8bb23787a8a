"""ms-marco-MiniLM-L6-v2 through the gateway and the clients, against sentence-transformers."""

import asyncio

import cohere
import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from transformers import AutoModelForSequenceClassification

from octavo import AsyncClient, Client, OctavoError
from octavo_api.rpc.channels import Credentials
from tests.support.adapters import save_peft
from tests.support.http import fetch, strict_json
from tests.support.programs import start_local_server
from tests.support.serving import wait_for

MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many leaves does an octavo have?"
DOCUMENTS = [
    "Berlin has many parks.",
    "An Octavo has eight leaves.\r\n",
    "Grüße, 書 🦊",
    "",
    "[SEP] a",
]
LONG = "sixteen pages " * 300
ADMIN, JINA, SMALL = (f"hush-{letter * 16}" for letter in "abc")
KEYS = f"""
[tenants.ops]
admin_keys = ["{ADMIN}"]
[tenants.jina]
keys = ["{JINA}"]
[tenants.small]
keys = ["{SMALL}"]
max_open_requests = 1
max_requests_per_minute = 1
"""


@pytest.fixture(scope="module")
def library():
    return CrossEncoder(MARCO, device="cpu")


@pytest.fixture(scope="module")
def expected(library):
    return library.predict([(QUERY, it) for it in DOCUMENTS])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys.toml").write_text(KEYS)
    settings = {"dtype": "float32", "truncate_inputs": True, "api_keys": str(keys)}
    with start_local_server(MARCO, gateway=True, **settings) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.address, credentials=Credentials(api_key=ADMIN)) as client:
        yield client
        wait_for(lambda: not client.status().num_open_requests, "every batch to close")


def post(server, route, body, status=200, key=ADMIN):
    got, data = fetch(server.url, route, body, {"Authorization": f"Bearer {key}"})
    assert got == status, data
    return strict_json(data)


def assert_close(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def assert_ranked(ours, scores, count=None):
    order = np.argsort(-scores, kind="stable")[:count]
    assert [index for index, _ in ours] == order.tolist()
    assert_close([score for _, score in ours], scores[order])


def test_both_of_coheres_clients_rerank(server, expected):
    asked = {"model": MARCO, "query": QUERY}
    with cohere.ClientV2(ADMIN, base_url=server.url) as sdk:
        answer = sdk.rerank(**asked, documents=DOCUMENTS, top_n=3, max_tokens_per_doc=4096)
        assert_ranked([(it.index, it.relevance_score) for it in answer.results], expected, 3)
        with pytest.raises(cohere.NotFoundError):
            sdk.rerank(model="rerank-v3.5", query=QUERY, documents=DOCUMENTS)
    with cohere.Client(ADMIN, base_url=server.url) as sdk:
        documents = [{"body": it, "id": "x"} for it in DOCUMENTS]
        answer = sdk.rerank(
            **asked, documents=documents, rank_fields=["body"], return_documents=True
        )
    assert_ranked([(it.index, it.relevance_score) for it in answer.results], expected)
    assert [it.document.text for it in answer.results] == [
        DOCUMENTS[it.index] for it in answer.results
    ]


def test_jinas_shape_is_answered_and_metered(server, client, library, expected):
    body = {"query": QUERY, "documents": [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]]}
    answer = post(server, "/v1/rerank", body, key=JINA)
    assert_ranked([(it["index"], it["relevance_score"]) for it in answer["results"]], expected)
    assert answer["results"][0]["document"] == {"text": DOCUMENTS[1]}
    count = sum(map(len, library.tokenizer([(QUERY, it) for it in DOCUMENTS]).input_ids))
    client.rerank(QUERY, DOCUMENTS, tenant="jina")
    (row,) = client.usage(tenant="jina")
    assert answer["usage"]["total_tokens"] == count
    assert (row.num_requests, row.num_prompt_tokens) == (2 * len(DOCUMENTS), 2 * count)
    bare = post(server, "/v1/rerank", body | {"return_documents": False})
    assert "document" not in bare["results"][0]


def test_a_call_is_one_request_within_its_tenants_limits(server):
    post(server, "/v1/rerank", {"query": "a", "documents": ["b"]}, 401, key="wrong")
    with Client(server.address, credentials=Credentials(api_key=SMALL)) as own:
        with pytest.raises(OctavoError, match="tenant"):
            own.rerank("a", ["b"], tenant="jina")
        assert len(own.rerank("a", [""] * 130)) == 130
        with pytest.raises(OctavoError, match="max_requests_per_minute"):
            own.rerank("a", ["b"])


def test_score_takes_one_query_or_one_for_each(server, expected):
    for body in (
        {"text_1": QUERY, "text_2": DOCUMENTS},
        {"queries": [QUERY] * len(DOCUMENTS), "documents": DOCUMENTS},
    ):
        assert_close([it["score"] for it in post(server, "/v1/score", body)["data"]], expected)


def test_long_pairs_are_cut_as_the_library_cuts_them(server, client, library):
    pairs = [(LONG * 20, QUERY), (LONG, "eight " * 401)]
    assert_close(client.score(pairs), library.predict(pairs))
    (cut,) = client.rerank(QUERY, [LONG], max_tokens_per_document=4)
    assert_close([cut.score], library.predict([(QUERY, "sixteen pages " * 2)]))
    body = {"query": QUERY, "documents": ["a"] * 130 + [LONG], "truncate": False}
    error = post(server, "/v1/rerank", body, 400)["error"]
    assert (error["param"], error["code"]) == ("documents[130]", "context_length_exceeded")
    with pytest.raises(OctavoError, match=r"documents\[130\]: .* 512 tokens.* set truncate"):
        client.rerank(QUERY, body["documents"], truncate=False)


def test_a_huge_query_is_not_copied_for_each_of_many_documents(server, client):
    query, documents = "leaves " * 150_000, ["a"] * 1000
    with pytest.raises(OctavoError, match=r"query: .*max_open_bytes"):
        client.rerank(query, documents)
    for route, name in (("/v1/rerank", "query"), ("/v1/score", "queries")):
        error = post(server, route, {name: query, "documents": documents}, 400)["error"]
        assert error["param"] == name


def test_the_clients_keep_the_order_over_many_batches(server, client, library):
    documents = [str(number) for number in range(300)]
    sample = documents[::40]
    theirs = library.predict([("7", it) for it in sample])
    by_index = {it.index: it.score for it in client.rerank("7", documents)}
    assert_close([by_index[int(it)] for it in sample], theirs)

    async def run():
        async with AsyncClient(server.address, credentials=Credentials(api_key=ADMIN)) as own:
            ranked = await own.rerank("7", sample, top_n=2)
            assert_ranked([(it.index, it.score) for it in ranked], theirs, 2)
            assert_close(await own.score([("7", it) for it in sample]), theirs)
            assert_close((await own.classify(("7", sample[0]))).scores, theirs[:1])

    asyncio.run(run())


def test_one_base_serves_adapters_with_heads_of_their_own(server, client, library, tmp_path):
    inputs, theirs = library.tokenizer(DOCUMENTS[:3], padding=True, return_tensors="pt"), {}
    for name, count, targets in (("moods", 3, ["query", "dense"]), ("topics", 7, ["value"])):
        base = AutoModelForSequenceClassification.from_pretrained(
            MARCO, num_labels=count, ignore_mismatched_sizes=True
        )
        adapted = save_peft(tmp_path / name, base, task_type="SEQ_CLS", target_modules=targets)
        client.add_adapter(name, tmp_path / name)
        with torch.inference_mode():
            theirs[name] = adapted(**inputs).logits

    async def run():
        async with AsyncClient(server.address, credentials=Credentials(api_key=ADMIN)) as own:
            calls = (own.classify(DOCUMENTS[:3], adapter=it, raw_scores=True) for it in theirs)
            return await asyncio.gather(*calls)

    for ours, logits in zip(asyncio.run(run()), theirs.values(), strict=True):
        assert_close([it.scores for it in ours], logits)
    data = post(server, "/classify", {"model": "moods", "input": DOCUMENTS[:3]})["data"]
    assert_close([it["probs"] for it in data], theirs["moods"].softmax(dim=1))
    assert [it["label"] for it in data] == [f"LABEL_{it}" for it in theirs["moods"].argmax(dim=1)]
    with pytest.raises(OctavoError, match="3 labels, and a score needs one"):
        client.rerank(QUERY, DOCUMENTS, adapter="moods")


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/v1/rerank", {"query": "", "documents": ["a"]}, "query"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": ["a"] * 10001}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": ["a", {"image": "b"}]}, "documents[1]"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "top_k": 1}, "top_k"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "prompt_name": "b"}, "prompt_name"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "text_1"),
        ("/v1/score", {"text_1": "a"}, "text_2"),
        ("/classify", {}, "input"),
        ("/classify", {"input": [[101, 102], [101, 30522, 102]]}, "input[1]"),
        ("/classify", {"messages": [{"role": "user", "content": "a"}]}, "messages"),
        ("/v1/embeddings", {"input": "a"}, "model"),
        ("/v1/completions", {"prompt": "a"}, "model"),
    ],
)
def test_a_bad_field_is_refused_by_name(server, route, body, param):
    assert post(server, route, body, 400)["error"]["param"] == param
