"""Counting reasoning and closing it at a budget, with real steps of a tiny model."""

import pytest
from transformers import AutoTokenizer

from octavo.client.request import build_request
from octavo_api.v1 import request_pb2
from octavo_api.v1 import response_pb2 as pb
from scheduler_service.batching.sequence import Sequence
from scheduler_service.model.served_model import ServedModel
from scheduler_service.model.tokenizer import Tokenizer
from scheduler_service.output.decoding import Samples
from scheduler_service.output.reasoning import reasoning_state
from scheduler_service.output.sequence_output import Output
from tests.support.checkpoints import SMOL, save_tiny
from tests.support.in_process import Engine
from tests.support.recurrent import recurrent_model

MARKERS = {"opening": "<think>", "closing": "</think>"}
PROMPT = "How many legs has a spider? <think>\n"
BUDGET, MAX_TOKENS = 7, 20
GREEDY = {"max_tokens": MAX_TOKENS, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), tokenizer=SMOL)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer({it.name: it.read_bytes() for it in folder.glob("tokenizer*")})


@pytest.fixture(scope="module")
def model(tokenizer):
    return ServedModel("m", (), "", b"", "float32", tokenizer.num_ids, frozenset(), tokenizer)


def check_budget(engine, tokenizer, **options):
    """The output is the free one up to the budget, the closing, and then what follows those."""
    prompt, closing = (tokenizer.encode(it).tolist() for it in (PROMPT, MARKERS["closing"]))
    options = GREEDY | options
    budgeted = options | {"reasoning": MARKERS | {"max_tokens": BUDGET}, "top_logprobs": 2}
    completion = engine.generate(prompt, **budgeted)
    start = list(engine.generate(prompt, **options).token_ids[:BUDGET]) + closing
    rest = engine.generate(prompt + start, **options | {"max_tokens": MAX_TOKENS - len(start)})
    assert list(completion.token_ids) == start + list(rest.token_ids)
    assert list(completion.logprobs[BUDGET : len(start)]) == [0] * len(closing)
    return completion


def test_a_budget_closes_the_reasoning_and_survives_preemption(folder, tokenizer):
    engine = Engine(folder, has_tokenizer=True, tokens_per_block=4, kv_blocks=16)
    check_budget(engine, tokenizer, temperature=1, seed=3)
    options = GREEDY | {"reasoning": MARKERS | {"max_tokens": 30}, "max_tokens": 44}
    salted = [(PROMPT, options | {"cache_salt": str(index)}) for index in range(3)]
    first, *others = engine.generate_all(salted)
    assert any(it.metrics.num_preemptions for it in others)
    assert all(it.token_ids == first.token_ids and "</think>" in it.text for it in others)
    held = engine.generate(
        PROMPT, **options | {"choices": ["8"], "ignore_eos": False, "max_tokens": 50}
    )
    assert held.text.partition("</think>")[2].strip() == "8"


def test_drafts_past_the_budget_are_dropped(folder, tokenizer):
    settings = {"speculation": "draft-model", "draft_model": str(folder), "tokens_per_block": 4}
    engine = Engine(folder, has_tokenizer=True, adaptive_speculation=False, **settings)
    completion = check_budget(engine, tokenizer)
    assert completion.metrics.num_accepted_draft_tokens


def test_a_recurrent_state_does_not_keep_what_was_sampled_past_the_budget(tmp_path, tokenizer):
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(tmp_path)
    recurrent_model("mamba", vocab_size=tokenizer.num_ids).save_pretrained(tmp_path)
    check_budget(Engine(tmp_path, has_tokenizer=True), tokenizer)


class Queues(list):
    add = list.append


@pytest.mark.parametrize(
    ("config", "received", "added", "count"),
    [
        ({"max_tokens": 2}, "<think> one", "", 1),
        ({"max_tokens": 2}, "\n<think> one two", "</think>", 2),
        ({"max_tokens": 2}, "<think> one two</think> three", "", 2),
        ({"max_tokens": 9}, "<think> one.</think>\n two three four five six", "", None),
        ({"max_tokens": 0}, "No <think> one", "", 0),
        ({"max_tokens": 1}, "<think> 🕷", "</think>", 1),
        ({"max_tokens": 1, "forced_start": "So"}, "<think> one", "</think>So", 1),
        ({"max_tokens": 1, "may_reopen": True}, "<think> one</think> <think> a", "</think>", 1),
    ],
)
def test_a_resumed_stream_closes_its_reasoning_once(model, config, received, added, count):
    request = build_request("Hi", {"reasoning": MARKERS | config}, "")
    prompt, token_ids = model.tokenizer.encode("Hi"), model.tokenizer.encode(received)
    sequence = {"token_ids": token_ids, "num_text_bytes": len(received.encode())}
    samples = Samples(
        Output(request, model, prompt, 99), 1, None, request_pb2.Resume(sequences=[sequence])
    )
    samples.start(first := Sequence(prompt, len(prompt), 99), Queues())
    samples.outputs[0].move(output := pb.SequenceOutput(), 99)
    assert output.text == added
    assert model.tokenizer.decode(first.token_ids.tolist()) == "Hi" + received + added
    assert count in (None, samples.outputs[0].reasoning.num_tokens)


@pytest.mark.parametrize(
    ("prompt", "state"),
    [
        ("Hi", pb.REASONING_STATE_MAY_OPEN),
        ("Hi<think>\n", pb.REASONING_STATE_OPEN),
        ("Hi<think>\n\n</think>\n\n", pb.REASONING_STATE_CLOSED),
        ([{"role": "assistant", "content": "<think>Let me"}], pb.REASONING_STATE_OPEN),
        ([{"role": "assistant", "content": "It is"}], pb.REASONING_STATE_CLOSED),
    ],
)
def test_the_prompt_says_where_the_output_starts(tokenizer, prompt, state):
    request = build_request(prompt, {"reasoning": MARKERS}, "")
    if request.prompt.HasField("chat"):
        request.prompt.chat.continue_last_message = True
    assert reasoning_state(request, tokenizer.encode(request.prompt.text), tokenizer) == state
