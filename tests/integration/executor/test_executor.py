"""The Executor's results on a shared server, against transformers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import octavo as trtllm
from octavo import FinishReason, OutputConfig, Request, SamplingConfig
from tests.support.adapters import save_peft, trtllm_rows
from tests.support.parity import chosen, teacher_forced
from tests.support.serving import random_prompts, wait_until_idle

PROMPT, OTHER = random_prompts([9, 21], 320, seed=5)
VOCAB = 320
ENDLESS = 60_000
EVERYTHING = OutputConfig(True, True, True, exclude_input_from_output=True)


@pytest.fixture(scope="module")
def model(plain_model):
    return AutoModelForCausalLM.from_pretrained(plain_model).eval()


@pytest.fixture
def executor(plain_server):
    with trtllm.Executor.connect(plain_server.address) as executor:
        yield executor


def results(executor, request):
    request_id = request if isinstance(request, int) else executor.enqueue_request(request)
    found = []
    while not (found and found[-1].is_final):
        found += [response.result for response in executor.await_responses(request_id)]
    return found


def result(executor, request):
    (only,) = results(executor, request)
    return only


def output(executor, prompt, max_tokens, **options):
    request = Request(prompt, max_tokens, **options)
    return result(executor, request).output_token_ids[0][len(prompt) :]


def generate(model, prompt, max_tokens, **options):
    ids = model.generate(
        input_ids=torch.tensor([prompt]),
        **{"max_new_tokens": max_tokens, "eos_token_id": -1, "pad_token_id": 0} | options,
    )
    return ids[:, len(prompt) :].tolist()


@torch.inference_mode()
def logits(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0]


def assert_close(ours, theirs):
    torch.testing.assert_close(torch.as_tensor(ours), theirs, atol=1e-3, rtol=0)


def test_a_result_holds_the_prompt_and_the_greedy_output(executor, model):
    request_id = executor.enqueue_request(Request(PROMPT, max_tokens=12, client_id=77))
    (response,) = executor.await_responses(request_id)
    assert (response.request_id, response.client_id) == (request_id, 77)
    assert response.result == trtllm.Result(
        is_final=True,
        is_sequence_final=True,
        output_token_ids=[PROMPT + generate(model, PROMPT, 12)[0]],
        finish_reasons=[FinishReason.LENGTH],
    )
    (again,) = executor.await_responses(request_id)
    assert again.has_error() and "already taken" in again.error_msg


def test_the_end_id_is_left_out_and_a_stop_word_is_not(executor, model):
    (greedy,) = generate(model, PROMPT, 12)
    end_id = greedy[5]
    kept = greedy[: greedy.index(end_id)]
    ended = result(executor, Request(PROMPT, 12, end_id=end_id, output_config=EVERYTHING))
    assert (ended.output_token_ids, ended.finish_reasons) == ([kept], [FinishReason.END_ID])
    assert len(ended.log_probs[0]) == len(kept)
    assert ended.generation_logits.shape == (1, 12, VOCAB)
    assert not ended.generation_logits[0, len(kept) :].any()

    streamed = results(executor, Request(PROMPT, 12, True, end_id=end_id))
    assert [id for part in streamed for id in part.output_token_ids[0]] == kept

    word = greedy[3:6]
    for words in ([word], torch.tensor([[*word, 0], [3, -1, -1, -1]], dtype=torch.int32)):
        stopped = result(executor, Request(PROMPT, 12, stop_words=words))
        assert stopped.output_token_ids == [PROMPT + greedy[:6]]
        assert stopped.finish_reasons == [FinishReason.STOP_WORDS]


def test_a_bias_forces_even_the_models_end_id_which_then_ends_nothing(executor, model):
    bias = torch.zeros(VOCAB)
    bias[model.config.eos_token_id] = torch.finfo(torch.float32).max
    assert output(executor, PROMPT, 3, embedding_bias=bias) == [model.config.eos_token_id] * 3
    banned = result(executor, Request(PROMPT, 3, embedding_bias=torch.full([VOCAB], -torch.inf)))
    assert banned.finish_reasons == [FinishReason.NO_TOKEN_ALLOWED]


def test_penalties_and_bans_match_transformers(executor, model):
    bad_words = [generate(model, PROMPT, 1)[0]]
    options = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}
    ours = output(
        executor, PROMPT, 20, sampling_config=SamplingConfig(**options), bad_words=bad_words
    )
    assert [ours] == generate(model, PROMPT, 20, bad_words_ids=bad_words, **options)


@pytest.mark.parametrize("streaming", [False, True])
def test_log_probs_and_logits_match_transformers(executor, model, streaming):
    parts = results(executor, Request(OTHER, 10, streaming, output_config=EVERYTHING))
    (tokens,) = generate(model, OTHER, 10)
    expected = logits(model, OTHER + tokens[:-1])
    assert [id for part in parts for id in part.output_token_ids[0]] == tokens
    assert_close(parts[0].context_logits, expected[: len(OTHER)])
    assert all(part.context_logits is None for part in parts[1:])
    rows = expected[len(OTHER) - 1 :]
    assert_close(
        torch.cat([part.generation_logits for part in parts]),
        rows[:, None] if streaming else rows[None],
    )
    log_probs = chosen(rows.log_softmax(-1), tokens)
    assert_close([value for part in parts for value in part.log_probs[0]], log_probs)
    assert_close(parts[-1].cum_log_probs[0], log_probs.sum())


def test_normalised_greedy_log_probs_are_zero(plain_server):
    config = trtllm.ExecutorConfig(normalize_log_probs=True)
    with trtllm.Executor.connect(plain_server.address, config) as executor:
        ours = result(executor, Request(PROMPT, 3, output_config=OutputConfig(True)))
    assert ours.log_probs == [[0, 0, 0]] and ours.cum_log_probs[0] < 0


def test_streaming_can_repeat_all_that_was_generated(executor, model):
    (greedy,) = generate(model, PROMPT, 30)
    request = Request(PROMPT, 30, True, output_config=EVERYTHING, return_all_generated_tokens=True)
    for part in results(executor, request):
        (tokens,) = part.output_token_ids
        assert tokens == greedy[: len(tokens)]
        assert len(part.log_probs[0]) == len(part.generation_logits) == len(tokens)
    assert tokens == greedy


@pytest.mark.parametrize("streaming", [False, True])
def test_beams_match_transformers(executor, model, streaming):
    search = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0}
    end_id = generate(model, PROMPT, 8, **search)[0][4]
    padded = generate(model, PROMPT, 8, eos_token_id=end_id, early_stopping=True, **search)
    expected = [beam[: beam.index(end_id)] if end_id in beam else beam for beam in padded]
    request = Request(PROMPT, 8, streaming, SamplingConfig(3), EVERYTHING, end_id, pad_id=-7)
    last = results(executor, request)[-1]
    assert last.output_token_ids == expected
    assert FinishReason.END_ID in last.finish_reasons
    longest = max(map(len, expected))
    assert last.output_ids.tolist() == [beam + [-7] * (longest - len(beam)) for beam in expected]
    by_beam = last.generation_logits.transpose(0, 1) if streaming else last.generation_logits
    for beam, rows, log_probs in zip(expected, by_beam, last.log_probs, strict=True):
        wanted = logits(model, PROMPT + beam)[len(PROMPT) - 1 : -1]
        assert_close(rows[: len(beam)], wanted)
        assert_close(log_probs, chosen(wanted.log_softmax(-1), beam))


def test_fewer_beams_than_the_width_are_the_best(executor, model):
    sampling = SamplingConfig(4, temperature=1.0, top_k=0, top_p=0.0, num_return_sequences=2)
    ours = result(executor, Request(PROMPT, 5, sampling_config=sampling))
    expected = generate(model, PROMPT, 5, num_beams=4, num_return_sequences=2)
    assert ours.output_token_ids == [PROMPT + beam for beam in expected]


def test_beams_that_are_dropped_leave_nothing_behind(executor):
    sampling = SamplingConfig(beam_width_array=[4, 3, 2])
    last = results(executor, Request(PROMPT, 30, True, sampling, EVERYTHING))[-1]
    assert [len(beam) for beam in last.output_token_ids if beam] == [30, 30]
    assert last.cum_log_probs == pytest.approx(list(map(sum, last.log_probs)), abs=1e-3)


@pytest.mark.parametrize("streaming", [False, True])
def test_each_return_sequence_takes_the_next_seed(executor, streaming):
    def sampling(seed):
        return SamplingConfig(temperature=1.0, seed=seed)

    request = Request(PROMPT, 6, streaming, sampling(40), EVERYTHING, num_return_sequences=3)
    parts = results(executor, request)
    for index in range(3):
        own = [part for part in parts if part.sequence_index == index]
        assert [part.is_sequence_final for part in own] == [False] * (len(own) - 1) + [True]
        tokens = [id for part in own for id in part.output_token_ids[0]]
        assert tokens == output(executor, PROMPT, 6, sampling_config=sampling(40 + index))


def test_a_prompt_table_and_positions_match_transformers(executor, model):
    table = model.get_input_embeddings().weight[PROMPT[:4]]
    virtual = [executor.model_config.vocab_size + row for row in range(4)] + PROMPT[4:]
    tuning = trtllm.PromptTuningConfig(table, [1] * 4 + [0] * 5)
    assert [output(executor, virtual, 6, prompt_tuning_config=tuning)] == generate(model, PROMPT, 6)

    positions = list(range(0, 3 * len(PROMPT), 3))
    ours = result(executor, Request(PROMPT, 1, output_config=EVERYTHING, position_ids=positions))
    ids, mask = torch.tensor([PROMPT]), torch.ones(1, len(PROMPT))
    theirs = model(ids, attention_mask=mask, position_ids=torch.tensor([positions])).logits[0]
    assert_close(ours.context_logits, theirs)


def test_lora_weights_are_sent_once_and_then_named(
    executor, model, plain_server, plain_client, tmp_path
):
    adapted = save_peft(tmp_path, model, target_modules=["q_proj", "down_proj"])
    rows = trtllm_rows(adapted)
    config = torch.tensor([[kind, layer, len(a)] for kind, layer, a, *_ in rows], dtype=torch.int32)
    weights = torch.nn.utils.rnn.pad_sequence(
        [torch.cat([a.flatten(), b.flatten()]) for _, _, a, b, _ in rows], batch_first=True
    )
    loras = [
        (501, weights, config),
        (501,),
        (501, weights, config),
        (502,),
        (503, weights[1:], config),
    ]
    ids = executor.enqueue_requests(
        Request(PROMPT, 6, output_config=EVERYTHING, lora_config=trtllm.LoraConfig(*lora))
        for lora in loras
    )
    *served, (unknown,), (malformed,) = executor.await_responses(ids)
    digest = plain_client.get_adapter(501).digest
    plain_client.remove_adapter(501)
    for (response,) in served:
        assert response.result.adapter_digest == digest
        (tokens,) = response.result.output_token_ids
        assert [tokens] == generate(adapted, PROMPT, 6) != generate(model, PROMPT, 6)
        expected = chosen(teacher_forced(adapted, PROMPT, tokens), tokens)
        assert_close(response.result.log_probs[0], expected)
    assert isinstance(unknown.error, trtllm.PeftTaskNotCachedException)
    assert "rows" in malformed.error_msg

    with trtllm.Executor.connect(plain_server.address, tenant="acme") as own:
        request = Request(PROMPT, 1, lora_config=trtllm.LoraConfig(504, weights, config))
        own.await_responses(own.enqueue_request(request))
    owners = {adapter.name: adapter.tenants for adapter in plain_client.list_adapters()}
    plain_client.remove_adapter(504)
    assert owners["504"] == ["acme"]


def test_a_guide_shapes_the_output_and_wide_logits_come_whole(chat_server, chat_model):
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    guide = trtllm.GuidedDecodingParams(trtllm.GuidedDecodingParams.GuideType.REGEX, "[0-9]{3}-ab")
    (prompt,) = random_prompts([100], len(tokenizer))
    with trtllm.Executor.connect(chat_server.address) as executor:
        request = Request(prompt, 20, output_config=EVERYTHING, guided_decoding_params=guide)
        ours = result(executor, request)
    assert re.fullmatch(guide.guide, tokenizer.decode(ours.output_token_ids[0]))
    assert ours.finish_reasons == [FinishReason.END_ID]
    # These are more than one message holds.
    assert_close(
        ours.context_logits, logits(AutoModelForCausalLM.from_pretrained(chat_model), prompt)
    )


def test_a_structural_tag_holds_what_follows_a_forced_trigger(chat_server, chat_model):
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    tag = {"structures": [{"begin": "@f", "schema": {"const": 1}, "end": ";"}], "triggers": ["@"]}
    guide = trtllm.GuidedDecodingParams(trtllm.GuideType.STRUCTURAL_TAG, json.dumps(tag))
    bias = torch.zeros(len(tokenizer))
    bias[tokenizer.convert_tokens_to_ids(["@", "f", "1", ";"])] = torch.tensor([200.0, 99, 99, 99])
    with trtllm.Executor.connect(chat_server.address) as executor:
        ours = output(executor, PROMPT, 8, guided_decoding_params=guide, embedding_bias=bias)
    assert tokenizer.decode(ours) == "@f1;@f1;"


def test_waiting_cancelling_and_allotted_time(executor, plain_server):
    assert executor.await_responses(timedelta(milliseconds=1)) == []
    assert executor.await_responses(0.001) == executor.await_responses(timeout=0) == []
    endless, short = executor.enqueue_requests([Request(PROMPT, ENDLESS), Request(OTHER, 2)])
    assert [response.request_id for response in executor.await_responses()] == [short]
    assert executor.await_responses([endless], 0.01) == [[]]
    assert executor.get_num_responses_ready() == executor.get_num_responses_ready(endless) == 0
    executor.cancel_request(endless)
    executor.cancel_request(short)
    assert result(executor, endless).finish_reasons == [FinishReason.CANCELLED]

    for sampling in (SamplingConfig(), SamplingConfig(2)):
        limit = timedelta(milliseconds=20)
        timed = result(executor, Request(PROMPT, 5000, False, sampling, allotted_time_ms=limit))
        assert set(timed.finish_reasons) == {FinishReason.TIMED_OUT}
    wait_until_idle(plain_server.address)


def test_a_bad_request_fails_alone_and_a_long_one_is_cut(executor):
    ids = executor.enqueue_requests([Request([VOCAB], 2, client_id=3), Request(PROMPT, 2)])
    (bad,), (good,) = executor.await_responses(ids=ids)
    assert (bad.error.field, bad.client_id, good.has_error()) == ("prompt", 3, False)
    with pytest.raises(RuntimeError, match="failed: prompt"):
        _ = bad.result
    first = output(executor, PROMPT, 1)
    with pytest.warns(UserWarning, match="max_new_tokens is cut"):
        assert output(executor, PROMPT, 1 << 20, stop_words=[first]) == first


def test_threads_share_an_executor(executor, model):
    prompts = random_prompts([5] * 12, VOCAB)
    with ThreadPoolExecutor(6) as threads:
        outputs = list(threads.map(lambda prompt: output(executor, prompt, 4), prompts))
    assert outputs == [generate(model, prompt, 4)[0] for prompt in prompts]


def test_shutdown_answers_open_requests_and_wakes_waiters(executor, plain_server):
    request_id = executor.enqueue_request(Request(PROMPT, ENDLESS))
    with ThreadPoolExecutor(1) as thread:
        waiter = thread.submit(executor.await_responses, request_id)
        executor.shutdown()
    assert "shut down" in waiter.result()[0].error_msg
    assert not executor.can_enqueue_requests() and executor.await_responses() == []
    with pytest.raises(RuntimeError, match="shut down"):
        executor.enqueue_request(Request(PROMPT, 1))
    wait_until_idle(plain_server.address)


def test_metrics_and_iteration_stats(executor):
    (prompt,) = random_prompts([40], VOCAB, seed=501)
    output_config = OutputConfig(return_perf_metrics=True)
    request = Request(prompt, 5, output_config=output_config, max_draft_tokens=0)
    result(executor, request)
    before = executor.get_latest_iteration_stats()
    metrics = result(executor, request).request_perf_metrics
    assert metrics.kv_cache_metrics.num_reused_blocks == 3
    assert timedelta(0) < metrics.timing_metrics.arrival_time
    assert metrics.last_iter - metrics.first_iter == 4

    steps = executor.get_latest_iteration_stats()
    assert [step.iter - before[-1].iter for step in steps] == list(range(1, len(steps) + 1))
    assert sum(step.inflight_batching_stats.num_ctx_tokens for step in steps) == 1
    last = json.loads(steps[-1].to_json_str())
    assert last["kvCacheStats"]["maxNumBlocks"] == 4096 and last["staticBatchingStats"] is None
    assert {"iterLatencyMS", "gpuMemUsage", "maxNumActiveRequests"} < last.keys()
    assert executor.get_latest_request_stats() == []
    assert executor.get_memory_counters().cpu > 0


def test_the_model_and_world_configs(executor):
    model, world = executor.model_config, executor.world_config
    assert (model.vocab_size, model.vocab_size_padded(3), model.hidden_size) == (VOCAB, 321, 48)
    assert (model.num_attention_layers(), model.num_heads, model.num_kv_heads) == (2, 6, 2)
    assert (model.size_per_head, model.data_type) == (16, trtllm.DataType.FLOAT)
    assert (world.size, world.device, world.is_tensor_parallel) == (1, None, False)
