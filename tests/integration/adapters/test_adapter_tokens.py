"""An adapter's added tokens, end tokens and sampling defaults hold for that adapter alone."""

import hashlib
from types import SimpleNamespace

import grpc
import httpx2
import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from octavo import Client, LocalServer, OctavoError
from octavo_api.rpc.channels import Credentials, open_channel
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from octavo_api.v1.request_pb2 import GenerateRequest
from tests.support import parity
from tests.support.adapter_kinds import generate_together
from tests.support.adapters import save_peft
from tests.support.checkpoints import SMOL, tiny_model
from tests.support.serving import gathering

NUM_IDS = 49152
WORD, DONE = NUM_IDS, NUM_IDS + 1
TEXT = "Fold it octavoish <|done|> twice"
TEMPLATE = "{% for m in messages %}{{ m.content }}<|done|>{% endfor %}"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The model has two rows of padding and the server two spare ids. "own" uses three of them."""
    root = tmp_path_factory.mktemp("tokens")
    base, own = (AutoTokenizer.from_pretrained(SMOL) for _ in range(2))
    model = tiny_model(vocab_size=NUM_IDS + 2, num_hidden_layers=1)
    with torch.no_grad():
        # The head's row of padding makes WORD every model's likeliest token after token 5.
        model.lm_head.weight[WORD] = model.model(torch.tensor([[5]])).last_hidden_state[0, 0]
    for part in (model, base):
        part.save_pretrained(root / "base")
    own.add_tokens(["octavoish"])
    own.add_special_tokens({"eos_token": "<|done|>", "pad_token": "<|pad|>"})
    own.chat_template = TEMPLATE
    new = {"vocab_size": len(own), "trainable_token_indices": [WORD, DONE]}
    adapted = save_peft(root / "own", model, target_modules=["q_proj"], **new)
    own.save_pretrained(root / "own")
    save_peft(root / "plain", model, target_modules=["q_proj"])
    base.save_pretrained(root / "plain")
    save_peft(root / "greedy", model, target_modules=["q_proj"])
    GenerationConfig(do_sample=False, max_new_tokens=3, eos_token_id=[2, 77]).save_pretrained(
        root / "greedy"
    )
    with (
        LocalServer(root / "base", device="cpu", adapter_extra_vocab_size=2, http_port=0) as server,
        Client(server.address) as client,
        httpx2.Client(base_url=server.url, trust_env=False, timeout=60) as http,
    ):
        for name in ("own", "plain", "greedy"):
            client.add_adapter(name, root / name)
        yield SimpleNamespace(**locals())


def test_added_tokens_tokenise_and_detokenise_for_their_adapter_alone(served):
    client, token_ids = served.client, served.own.encode(TEXT)
    assert {WORD, DONE} <= set(token_ids)
    assert client.tokenize(TEXT, adapter="own") == token_ids
    assert client.detokenize(token_ids, adapter="own") == TEXT
    for other in (None, "plain"):
        assert client.tokenize(TEXT, adapter=other) == served.base.encode(TEXT)
        for options in ({"prompt": token_ids}, {"prompt": TEXT, "stop_token_ids": [WORD]}):
            with pytest.raises(OctavoError, match=str(NUM_IDS - 1) + "|" + str(NUM_IDS)):
                client.generate(adapter=other, **options)
    completion = client.generate(TEXT, adapter="own", **parity.OPTIONS)
    parity.assert_greedy_match(served.adapted, token_ids, completion)


def test_a_user_cannot_spell_an_added_control_token(served):
    chat = [{"role": "user", "content": TEXT}]
    token_ids = served.client.tokenize(chat, adapter="own")
    assert token_ids.count(DONE) == 1 and token_ids[-1] == DONE and WORD in token_ids


def test_only_their_adapter_samples_added_tokens_in_a_shared_batch(served):
    requests = [(name, [5]) for name in ("own", "plain", None)]
    options = {"max_tokens": 1, "top_logprobs": 5, "logprobs": True}
    with gathering(served.server, len(requests)):
        own, *others = generate_together(served.server.address, requests, **options)
    assert own.token_ids == [WORD]
    for other in others:
        assert max(other.token_ids[0], *dict(other.top_logprobs[0])) < NUM_IDS
    said = served.client.generate("a", adapter="own", max_tokens=2, logit_bias={WORD: 100})
    assert (said.token_ids, said.text) == ([WORD] * 2, "octavoish" * 2)


@pytest.mark.parametrize(("name", "end_id"), [("own", DONE), ("greedy", 77)])
def test_an_adapter_ends_at_its_own_end_token(served, name, end_id):
    options = {"max_tokens": 4, "logit_bias": {end_id: 100}}
    ended = served.client.generate("a", adapter=name, **options)
    assert ended.usage.num_output_tokens == 1
    assert (
        served.client.generate("a", adapter=name, ignore_eos=True, **options).token_ids
        == [end_id] * 4
    )
    if end_id < NUM_IDS:
        assert served.client.generate("a", adapter="plain", **options).token_ids == [end_id] * 4


def test_http_spells_added_tokens_in_logprobs(served):
    body = {"model": "own", "prompt": "a", "max_tokens": 1, "logprobs": 1}
    answer = served.http.post("/v1/completions", json=body | {"logit_bias": {WORD: 100}}).json()
    assert answer["choices"][0]["logprobs"]["tokens"] == ["octavoish"]


def test_a_remembered_template_does_not_hide_a_versions_added_tokens(served):
    request = GenerateRequest(lora={"name": "own"}, max_tokens=1)
    request.prompt.chat.messages.add(role="user", content="Hi")
    request.prompt.chat.template_sha256 = hashlib.sha256(TEMPLATE.encode()).digest()
    channel = open_channel(served.server.address, Credentials())
    with channel, pytest.raises(grpc.RpcError, match="template_sha256"):
        ExecutorStub(channel).Generate(request)


def test_http_bans_a_word_that_is_an_added_token(served):
    body = {"model": "own", "prompt": [5], "max_tokens": 1, "temperature": 0}
    plain, banned = (
        served.http.post("/v1/completions", json=body | extra).json()["choices"][0]["text"]
        for extra in ({}, {"bad_words": ["octavoish"]})
    )
    assert plain == "octavoish" != banned


def test_sampling_defaults_fill_in_what_an_http_request_leaves_out(served):
    def ask(name, **fields):
        body = {"model": name, "messages": [{"role": "user", "content": "Hi"}], **fields}
        answer = served.http.post("/v1/chat/completions", json=body).json()
        return answer["choices"][0]["message"]["content"], answer["usage"]["completion_tokens"]

    greedy = ask("plain", temperature=0, max_tokens=3)
    assert ask("greedy", seed=1) == greedy
    assert ask("greedy", seed=1, temperature=1) == ask("plain", seed=1, max_tokens=3) != greedy
    assert ask("greedy", max_tokens=5)[1] == 5
