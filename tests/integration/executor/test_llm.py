"""TensorRT-LLM's LLM API, against transformers."""

import asyncio
import json

import pytest
import torch
from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from octavo import LLM, KvCacheConfig, LoRARequest, OctavoError, SamplingParams
from octavo.llm import GuidedDecodingParams
from tests.support.adapters import save_peft
from tests.support.serving import wait_for

PROMPTS = ["Hello, my name is", "The capital of France is", "One"]


@pytest.fixture(scope="module")
def llm(chat_model):
    cache = KvCacheConfig(max_tokens=8192)
    keywords = {"max_seq_len": 512, "max_batch_size": 4, "tensor_parallel_size": 1}
    with LLM(chat_model, kv_cache_config=cache, device="cpu", **keywords) as llm:
        yield llm
    with pytest.raises(RuntimeError, match="shut down"):
        llm.generate("Hi")


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    return AutoTokenizer.from_pretrained(chat_model)


@pytest.fixture(scope="module")
def model(chat_model):
    return AutoModelForCausalLM.from_pretrained(chat_model)


def reference(model, token_ids, count, **options):
    rows = model.generate(torch.tensor([token_ids]), max_new_tokens=count, **options)
    return rows[:, len(token_ids) :].tolist()


def test_a_list_longer_than_the_batch_comes_back_in_order(llm, model, tokenizer, capsys):
    params = [SamplingParams(max_tokens=12 - index) for index in range(12)]
    outputs = llm.generate(PROMPTS * 4, params)
    assert "12/12" in capsys.readouterr().err
    assert len({output.request_id for output in outputs}) == 12
    for prompt, own, output in zip(PROMPTS * 4, params, outputs, strict=True):
        assert (output.prompt, output.prompt_token_ids) == (prompt, tokenizer.encode(prompt))
        (sequence,) = output.outputs
        assert [sequence.token_ids] == reference(model, output.prompt_token_ids, own.max_tokens)
        assert sequence.text == tokenizer.decode(sequence.token_ids)
        assert (sequence.finish_reason, sequence.length) == ("length", own.max_tokens)


def test_one_input_gives_one_output_even_inside_an_event_loop(llm, tokenizer, capsys):
    async def in_a_notebook(prompt):
        return llm.generate(prompt, use_tqdm=False).outputs

    token_ids = tokenizer.encode("One")
    forms = ("One", token_ids, {"prompt": "One"}, {"prompt_token_ids": token_ids})
    first, *others = (asyncio.run(in_a_notebook(form)) for form in forms)
    assert first[0].length == 32
    assert others == [first] * 3
    assert llm.generate([], use_tqdm=False) == []
    assert not capsys.readouterr().err


def test_log_probabilities_have_ranks(llm, model):
    output = llm.generate(PROMPTS[0], SamplingParams(max_tokens=2, logprobs=3, prompt_logprobs=0))
    (sequence,), prompt = output.outputs, output.prompt_token_ids
    expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
    first = sequence.logprobs[0]
    assert {i: it.rank for i, it in first.items()} == dict(
        zip(expected[-1].topk(3).indices.tolist(), (1, 2, 3), strict=True)
    )
    assert [list(row) for row in sequence.prompt_logprobs] == [[i] for i in prompt[1:]]
    for row, scores in zip([*sequence.prompt_logprobs, first], expected, strict=True):
        for token_id, score in row.items():
            assert score.logprob == pytest.approx(scores[token_id].item(), abs=1e-4)


def test_beams_and_best_of(llm, model):
    beams = llm.generate("One", SamplingParams(max_tokens=5, use_beam_search=True, n=2, best_of=3))
    assert [it.token_ids for it in beams.outputs] == reference(
        model, beams.prompt_token_ids, 5, num_beams=3, num_return_sequences=2
    )
    sampled = {"max_tokens": 4, "temperature": 1.0, "seed": 1, "logprobs": 0}
    every = llm.generate("One", SamplingParams(n=4, **sampled)).outputs
    (best,) = llm.generate("One", SamplingParams(best_of=4, **sampled)).outputs
    assert best.token_ids == max(every, key=lambda it: it.cumulative_logprob).token_ids


def test_stops_and_bans(llm, tokenizer):
    def answer(**options):
        return llm.generate("One", SamplingParams(max_tokens=6, **options)).outputs[0]

    plain = answer()
    first = plain.token_ids[0]
    word = tokenizer.decode([first])
    stopped = answer(stop_token_ids=[first])
    assert (stopped.token_ids, stopped.finish_reason, stopped.stop_reason) == ([], "stop", first)
    assert answer(stop_token_ids=[first], include_stop_str_in_output=True).text == word
    assert (answer(stop=word).text, answer(stop=word).stop_reason) == ("", word)
    assert (answer(end_id=first).token_ids, answer(end_id=first).stop_reason) == ([], None)
    assert first not in answer(bad=word).token_ids + answer(bad_token_ids=[first]).token_ids


def test_a_pydantic_model_guides_the_output(llm):
    class Verdict(BaseModel, extra="forbid"):
        ok: bool

    params = SamplingParams(max_tokens=200, guided_decoding=GuidedDecodingParams(json=Verdict))
    assert json.loads(llm.generate("One", params).outputs[0].text).keys() == {"ok"}


def test_each_input_may_have_its_own_adapter(llm, model, tmp_path):
    adapted = save_peft(tmp_path, model)
    adapters = [None, LoRARequest("tuned", 1, str(tmp_path))]
    plain, tuned = llm.generate(["One"] * 2, SamplingParams(max_tokens=8), lora_request=adapters)
    assert [tuned.outputs[0].token_ids] == reference(adapted, tuned.prompt_token_ids, 8)
    assert plain.outputs != tuned.outputs


def test_a_bad_input_raises_and_cancels_the_others(llm):
    with pytest.raises(OctavoError, match="context limit of 512"):
        llm.generate(["One", [5] * 600], SamplingParams(max_tokens=400))
    wait_for(lambda: not llm.client.status().num_open_requests, "the other to be cancelled")
    with pytest.raises(ValueError, match="sampling_params has 1 items for 3 inputs"):
        llm.generate(PROMPTS, [SamplingParams()])
