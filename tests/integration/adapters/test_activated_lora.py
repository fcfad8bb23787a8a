"""Activated LoRA gives peft's answers, and shares the base model's KV before its invocation."""

from types import SimpleNamespace

import pytest
import torch

from octavo import Client, LocalServer, prompt_hashes
from octavo.client.request import build_request
from octavo_api.rpc.channels import Credentials, open_channel
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from tests.support import parity
from tests.support.adapter_kinds import ACTIVATED, INVOCATION, generate_together, save_kinds
from tests.support.checkpoints import TINY, tiny_model
from tests.support.serving import gathering, random_prompts, worker_status
from tests.support.usage import recorded

OPTIONS = parity.OPTIONS | {"max_tokens": 6}
(CONTEXT,) = random_prompts([2000], TINY["vocab_size"])
QUESTION = [*INVOCATION, *range(30, 60)]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("activated"), tiny_model(max_position_embeddings=2200)
    model.save_pretrained(root / "base")
    with_head = ACTIVATED | {"target_modules": ["k_proj", "v_proj", "down_proj", "lm_head"]}
    models = {None: model, **dict(save_kinds(root, model, {"one": ACTIVATED, "two": with_head}))}
    settings = {"kv_blocks": 150, "max_batch_tokens": 256, "shared_prefix_attention": "always"}
    with (
        LocalServer(root / "base", device="cpu", speculation="ngram", **settings) as server,
        Client(server.address) as client,
    ):
        for name in ("one", "two"):
            client.add_adapter(name, root / name)

        def ask(name, prompt, tenant):
            completion = client.generate(prompt, adapter=name, tenant=tenant, **OPTIONS)
            parity.assert_greedy_match(models[name], prompt, completion, name)
            return completion.usage.num_cached_tokens

        yield SimpleNamespace(server=server, client=client, models=models, ask=ask)


def test_a_second_adapter_computes_only_from_the_invocations_block(served):
    prompt = [*CONTEXT, 5, 6, *QUESTION]
    cached = [served.ask(name, prompt, "long") for name in ("one", "two", None, "one")]
    # No other request takes any part of a block that the first adapter has touched.
    assert cached == [0, 2000, 2000, len(prompt) - 1]


@pytest.mark.parametrize("start", [0, 1, 31, 32, 33])
def test_the_base_models_later_blocks_are_not_reused(served, start):
    prompt = CONTEXT[:start] + QUESTION
    cached = [served.ask(name, prompt, f"at {start}") for name in (None, "one", "two")]
    assert cached == [0, start // 16 * 16, start // 16 * 16]


def test_only_the_last_invocation_counts(served):
    first_turn = CONTEXT[:40] + QUESTION
    served.ask("one", first_turn, "turns")
    assert served.ask("one", first_turn + CONTEXT[:20] + QUESTION, "turns") == 32


def test_without_an_invocation_the_adapter_is_the_base_model(served):
    prompt = CONTEXT[:50] + INVOCATION[:-1]
    assert [served.ask(name, prompt, "never") for name in ("one", None)] == [0, len(prompt) - 1]


def test_requests_wait_for_one_computation_and_read_it_once(served):
    address, prompt = served.server.address, CONTEXT[:600] + QUESTION
    before, names = worker_status(address), ["one", None, "two"]
    with gathering(served.server, len(names)):
        requests = [(name, prompt) for name in names]
        completions = generate_together(address, requests, tenant="together", **OPTIONS)
    assert sorted(it.usage.num_cached_tokens for it in completions) == [0, 592, 592]
    assert worker_status(address).num_shared_tokens > before.num_shared_tokens
    for name, completion in zip(names, completions, strict=True):
        parity.assert_greedy_match(served.models[name], prompt, completion, name)


def test_preempted_sequences_keep_their_invocation(served):
    address = served.server.address
    requests = [(("one", "two")[i % 2], CONTEXT[i:][:220] + QUESTION) for i in range(9)]
    before, options = worker_status(address), OPTIONS | {"max_tokens": 50}
    with gathering(served.server, len(requests)):
        completions = generate_together(address, requests, tenant="crowd", **options)
    assert worker_status(address).num_preemptions > before.num_preemptions
    for (name, prompt), completion in zip(requests, completions, strict=True):
        parity.assert_greedy_match(served.models[name], prompt, completion, name)
    requests, prompt_tokens, _, output_tokens = recorded(served.client, "crowd")
    assert (requests, prompt_tokens, output_tokens) == (9, 9 * (220 + len(QUESTION)), 9 * 50)


def test_a_resumed_stream_keeps_its_invocation(served):
    request = build_request(CONTEXT[:40] + QUESTION, OPTIONS | {"adapter": "one"}, "resumed")
    with open_channel(served.server.address, Credentials()) as channel:
        whole = ExecutorStub(channel).Generate(request)
        request.resume.origin.CopyFrom(whole.origin)
        request.resume.sequences.add(token_ids=whole.outputs[0].token_ids[:2])
        served.client.reset_prefix_cache()
        rest = ExecutorStub(channel).Generate(request)
    expected = whole.outputs[0].logprobs.values[2:]
    assert rest.outputs[0].logprobs.values[:] == pytest.approx(expected, abs=1e-4)


def test_prompt_logprobs_change_only_from_the_invocation_on(served):
    prompt = CONTEXT[:20] + QUESTION
    completion = served.client.generate(prompt, adapter="two", prompt_logprobs=True, **OPTIONS)
    with torch.inference_mode():
        logprobs = served.models["two"](torch.tensor([prompt])).logits[0].log_softmax(dim=-1)
    expected = parity.chosen(logprobs, prompt[1:]).tolist()
    assert completion.prompt_logprobs[-len(expected) :] == pytest.approx(expected, abs=1e-3)


def test_hashes_are_the_base_models_until_the_invocation():
    prompt, audience = CONTEXT[:2000], {"tenant": "a", "num_public_blocks": 2}
    base = prompt_hashes(b"root", prompt, 16, **audience)
    own = prompt_hashes(b"root", prompt, 16, adapter_digest="d", invocation_start=1500, **audience)
    assert own[:93] == base[:93]
    assert not set(own[93:]) & set(base)
