"""The Executor on models with encoders, against transformers."""

import json

import pytest
import torch

import octavo as trtllm
from octavo import FinishReason, ModelType, OutputConfig, Request, SamplingConfig
from tests.integration.executor.test_executor import assert_close, result, results
from tests.support.encoders import decoder_logprobs, random_inputs, tiny_encoder_model
from tests.support.executors import start_executor
from tests.support.parity import chosen

PROMPT = [2, 7, 8]
ENCODED = OutputConfig(return_encoder_output=True)
SCORED = OutputConfig(return_log_probs=True, exclude_input_from_output=True)


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    model = tiny_encoder_model("bart")
    cache = trtllm.KvCacheConfig(free_gpu_memory_fraction=0.002, cross_kv_cache_fraction=0.75)
    config = trtllm.ExecutorConfig(kv_cache_config=cache, request_stats_max_iterations=100)
    folder = tmp_path_factory.mktemp("bart")
    with start_executor(model, folder, ModelType.ENCODER_DECODER, config) as executor:
        yield model, executor


@pytest.fixture(scope="module")
def xmod(tmp_path_factory):
    model = tiny_encoder_model("xmod")
    with start_executor(model, tmp_path_factory.mktemp("xmod"), ModelType.ENCODER_ONLY) as executor:
        yield model, executor


def assert_greedy(ours, model, source, **arguments):
    (output,) = ours.output_token_ids
    expected = decoder_logprobs(model, source, PROMPT, output, **arguments)
    assert output == expected.argmax(dim=-1).tolist()
    assert_close(ours.log_probs[0], chosen(expected, output))


@torch.inference_mode()
def encode(model, source, **arguments):
    return model(torch.tensor([source]), **arguments).last_hidden_state[0]


def test_the_decoder_goes_on_from_its_prompt(bart):
    model, executor = bart
    (source,) = random_inputs(model, [21])
    options = {"encoder_input_token_ids": torch.tensor(source), "encoder_output_length": 21}
    scored = result(executor, Request(PROMPT, 6, output_config=SCORED, **options))
    assert_greedy(scored, model, source)
    whole = result(executor, Request(PROMPT, 6, output_config=ENCODED, **options))
    assert whole.output_token_ids == [PROMPT + scored.output_token_ids[0]]
    assert_close(whole.encoder_output, encode(model.get_encoder(), source))
    assert scored.encoder_output is None


@pytest.mark.parametrize(
    "sampling", [SamplingConfig(2), SamplingConfig(top_k=5, num_return_sequences=2)]
)
def test_a_streamed_sequences_first_result_has_the_encoder_output(bart, sampling):
    model, executor = bart
    (source,) = random_inputs(model, [13])
    request = Request(PROMPT, 20, True, sampling, ENCODED, encoder_input_token_ids=source)
    streamed = results(executor, request)
    for index in range(sampling.num_return_sequences or 1):
        first, *later = (it.encoder_output for it in streamed if it.sequence_index == index)
        assert_close(first, encode(model.get_encoder(), source))
        assert all(it is None for it in later)


def test_features_stand_for_the_output_of_an_encoder_of_tokens_under_a_mask(bart):
    model, executor = bart
    features = torch.randn(9, 48, generator=torch.manual_seed(0))
    mask = torch.tensor([[True, False, True] * 3])
    options = {"encoder_input_features": features, "cross_attention_mask": mask}
    ours = result(executor, Request(PROMPT, 6, output_config=SCORED, **options))
    assert_greedy(ours, model, None, encoder_outputs=(features[None],), attention_mask=mask)


def test_a_request_may_skip_cross_attention(bart):
    model, executor = bart
    (source,) = random_inputs(model, [12])
    options = {"output_config": SCORED, "encoder_input_token_ids": source}
    skipping, attending = (
        result(executor, Request(PROMPT, 6, skip_cross_attn_blocks=skips, **options))
        for skips in (torch.tensor([True]), torch.tensor([False]))
    )
    assert_greedy(attending, model, source)
    (output,) = skipping.output_token_ids
    # Given no encoder output, transformers' decoder leaves those blocks out too.
    hidden = encode(model.get_decoder(), PROMPT + output[:-1])[-len(output) :]
    with torch.inference_mode():
        expected = (model.lm_head(hidden) + model.final_logits_bias).log_softmax(dim=-1)
    assert_close(skipping.log_probs[0], expected.amax(dim=-1))


def test_stats_describe_the_cross_cache_and_the_encoder_ends_within_a_step(bart):
    model, executor = bart
    (source,) = random_inputs(model, [40], seed=9)
    executor.get_latest_request_stats()
    for _ in range(2):
        result(executor, Request(PROMPT, 3, encoder_input_token_ids=source))
    step = executor.get_latest_iteration_stats()[-1]
    own, cross = step.kv_cache_stats, step.cross_kv_cache_stats
    assert cross.max_num_blocks / own.max_num_blocks == pytest.approx(3, rel=0.05)
    assert cross.reused_blocks >= 40 / cross.tokens_per_block
    assert json.loads(step.to_json_str())["crossKvCacheStats"]["maxNumBlocks"] > 0
    first = executor.get_latest_request_stats()[0].request_stats[0]
    assert first.stage is trtllm.RequestStage.GENERATION_IN_PROGRESS
    assert executor.model_config.max_encoder_len == model.config.max_position_embeddings


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"encoder_input_token_ids": None}, "encoder_input_token_ids"),
        ({"encoder_input_features": torch.zeros(2, 48)}, "encoder"),
        ({"cross_attention_mask": torch.ones(2, 6, dtype=bool)}, "cross_attention_mask"),
        ({"skip_cross_attn_blocks": [True, False]}, "skip_cross_attn_blocks"),
    ],
)
def test_what_the_wire_would_misread_is_refused(bart, options, field):
    request = Request(PROMPT, 3, **{"encoder_input_token_ids": [4, 5, 6]} | options)
    with pytest.raises(trtllm.ExecutorError) as refusal:
        bart[1].enqueue_request(request)
    assert refusal.value.field == field


def test_whisper_takes_frames_and_the_model_type_may_be_left_out(tmp_path):
    model = tiny_encoder_model("whisper")
    (frames,) = random_inputs(model, [1])
    config = OutputConfig(True, exclude_input_from_output=True, return_encoder_output=True)
    options = {"output_config": config, "encoder_output_length": len(frames) // 2}
    with start_executor(model, tmp_path, kv_blocks=64) as executor:
        assert executor.model_type is ModelType.ENCODER_DECODER
        ours = result(executor, Request(PROMPT, 6, encoder_input_features=frames, **options))
        with pytest.raises(trtllm.ExecutorError, match=r"encoder_input_features: .*\[rows, 8\]"):
            executor.enqueue_request(Request(PROMPT, 6, encoder_input_features=frames.T))
    assert_greedy(ours, model, frames)
    assert_close(ours.encoder_output, encode(model.get_encoder(), frames.T.tolist()))


def test_an_encoder_alone_gives_hidden_states_in_each_language(xmod):
    model, executor = xmod
    (source,) = random_inputs(model, [17])
    options = {"output_config": ENCODED, "pad_id": 1, "end_id": -1}
    requests = [
        Request(source, 1, language_adapter_uid=0, **options),
        Request([0], 5, True, encoder_input_token_ids=source, language_adapter_uid=2, **options),
    ]
    for request in requests:
        ours = result(executor, request)
        language = torch.tensor([request.language_adapter_uid])
        assert_close(ours.encoder_output, encode(model, source, lang_ids=language))
        assert (ours.output_token_ids, ours.finish_reasons) == ([[]], [FinishReason.LENGTH])
    step = executor.get_latest_iteration_stats()[-1]
    assert step.cross_kv_cache_stats is None


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"output_config": OutputConfig()}, "output"),
        ({"sampling_config": SamplingConfig(2)}, "sampling"),
        ({"end_id": 2}, "end_id"),
        ({"language_adapter_uid": 3}, "encoder.language_adapter_uid"),
        ({"encoder_output_length": 4}, "encoder.output_len"),
    ],
)
def test_an_encoder_alone_refuses_what_it_cannot_do(xmod, options, field):
    _, executor = xmod
    request = Request(PROMPT, 1, **{"output_config": ENCODED, "language_adapter_uid": 0} | options)
    (response,) = executor.await_responses(executor.enqueue_request(request))
    assert response.error.field == field
