"""ExecutorConfig on servers that an Executor starts, and the options that it refuses."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch

import octavo.executor as trtllm
from octavo.executor import DecodingConfig, DecodingMode, KvCacheConfig
from octavo.executor.settings import launch_settings
from tests.support.programs import clean_environment, has_ended
from tests.support.serving import wait_for

# As written for TensorRT-LLM, but for its import. It never shuts its executor down.
SCRIPT = """
import datetime, sys
import octavo as trtllm

config = trtllm.ExecutorConfig(1, kv_cache_config=trtllm.KvCacheConfig(max_tokens=512))
executor = trtllm.Executor(sys.argv[1], trtllm.ModelType.DECODER_ONLY, config)
if executor.can_enqueue_requests():
    request = trtllm.Request(input_token_ids=[5, 6, 7], max_new_tokens=10, streaming=True)
    request_id = executor.enqueue_request(request)
    tokens, is_done = [], False
    while not is_done:
        for response in executor.await_responses(datetime.timedelta(milliseconds=10)):
            assert response.request_id == request_id and not response.has_error()
            tokens += response.result.output_token_ids[0]
            is_done = response.result.is_final
    print(tokens)
assert "torch" not in sys.modules
"""
PROMPT = [5, 6, 7]
LOOKAHEAD = trtllm.LookaheadDecodingConfig()
PROCESSOR = """
def force(request_id, logits, token_ids, stream, client_id):
    logits[..., client_id] = 1e9
"""


def test_a_script_for_tensorrt_llm_runs_and_leaves_nothing(plain_model, plain_client, tmp_path):
    environment = clean_environment(CUDA_VISIBLE_DEVICES="", TMPDIR=str(tmp_path))
    command = [sys.executable, "-c", SCRIPT, plain_model]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    assert run.returncode == 0 and "Traceback" not in run.stderr, run.stderr
    expected = plain_client.generate(PROMPT, max_tokens=10, ignore_eos=True).token_ids
    assert json.loads(run.stdout) == expected
    assert list(tmp_path.glob("octavo-*")) == []


def test_a_config_reaches_the_server_whose_loss_fails_open_requests(plain_model, tmp_path):
    config = trtllm.ExecutorConfig(
        max_beam_width=2,
        kv_cache_config=trtllm.KvCacheConfig(enable_block_reuse=False, max_tokens=30_001),
        request_stats_max_iterations=100,
        batching_type=trtllm.BatchingType.STATIC,
        max_batch_size=4,
        max_num_tokens=32,
    )
    others = set(psutil.Process().children())
    (tmp_path / "rules.py").write_text(PROCESSOR)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    settings = {"device": "cpu", "logits_processor": "force=rules:force"}
    with patch.dict(os.environ, PYTHONPATH=path):
        executor = trtllm.Executor(plain_model, executor_config=config, **settings)
    services = set(psutil.Process().children()) - others
    with executor:
        model = executor.model_config
        assert (model.max_beam_width, model.max_batch_size, model.max_num_tokens) == (2, 4, 32)
        request = trtllm.Request([5] * 40, 3, logits_post_processor_name="force", client_id=9)
        for _ in range(2):
            request_id = executor.enqueue_request(request)
            (response,) = executor.await_responses(request_id)
            assert response.result.output_token_ids[0][40:] == [9, 9, 9]
        last = executor.get_latest_iteration_stats()[-1]
        assert (last.kv_cache_stats.max_num_blocks, last.kv_cache_stats.reused_blocks) == (1876, 0)
        assert last.static_batching_stats and not last.inflight_batching_stats
        (stats,) = json.loads(executor.get_latest_request_stats()[-1].to_json_str())["requestStats"]
        assert (stats["id"], stats["numGeneratedTokens"]) == (request_id, 3)
        assert stats["stage"] == "GENERATION_COMPLETE"
        assert executor.get_latest_request_stats() == []

        ids = executor.enqueue_requests([trtllm.Request(PROMPT, 20_000)] * 2)
        (scheduler,) = (p for p in services if "scheduler_service" in " ".join(p.cmdline()))
        scheduler.kill()
        assert [response.has_error() for (response,) in executor.await_responses(ids)] == [True] * 2
        assert not executor.can_enqueue_requests()
    wait_for(lambda: all(map(has_ended, services)), "the services to end")


def test_only_what_a_config_changes_becomes_a_setting():
    assert launch_settings(trtllm.ExecutorConfig(), {}) == {}
    config = trtllm.ExecutorConfig(
        scheduler_config=trtllm.SchedulerConfig(
            trtllm.CapacitySchedulerPolicy.GUARANTEED_NO_EVICT,
            trtllm.ContextChunkingPolicy.EQUAL_PROGRESS,
        ),
        kv_cache_config=trtllm.KvCacheConfig(max_tokens=65, sink_token_length=0),
        parallel_config=trtllm.ParallelConfig(
            communication_mode=trtllm.CommunicationMode.ORCHESTRATOR,
            device_ids=[3, 1],
            orchestrator_config=trtllm.OrchestratorConfig(),
        ),
        gpu_weights_percent=0.5,
        peft_cache_config=trtllm.PeftCacheConfig(max_adapter_size=64, lora_prefetch_dir=Path("a")),
        max_seq_idle_microseconds=2_000_000,
    )
    assert launch_settings(pickle.loads(pickle.dumps(config)), {"tokens_per_block": 32}) == {
        "tokens_per_block": 32,
        "capacity_policy": "guaranteed-no-evict",
        "chunking_policy": "equal-progress",
        "kv_max_tokens": 65,
        "device_ids": "3,1",
        "gpu_weights_percent": 0.5,
        "peft_max_adapter_size": 64,
        "adapter_dir": "a",
        "max_sequence_idle_seconds": 2,
    }


@pytest.mark.parametrize(
    ("algorithms", "bits"),
    [
        ((), []),
        (("W8A16", "INT8"), [1, 6]),
        (("W4A16",), [0]),
        (("W4A16_GPTQ", "FP8"), [0, 5, 7]),
        (("W8A8_SQ_PER_TENSOR_PLUGIN",), [1, 2]),
        (("W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN",), [1, 2, 3, 4]),
        (("FP8",), [8]),
        (("FP8_ROWWISE",), [3, 4, 9]),
    ],
)
def test_a_quant_mode_has_tensorrt_llms_bits(algorithms, bits):
    mode = trtllm.QuantMode.from_quant_algo(*algorithms)
    assert mode.value == sum(1 << bit for bit in bits)
    names = "int4_weights int8_weights activations per_channel_scaling per_token_scaling"
    names += " per_group_scaling int8_kv_cache fp8_kv_cache fp8_qdq"
    for bit, name in enumerate(names.split()):
        flag = getattr(trtllm.QuantMode, name)()
        assert getattr(mode, f"has_{name}") == mode.is_set(flag) == (bit in bits)
        assert (mode + flag).value == mode.value | 1 << bit and not (mode - flag).is_set(flag)
    with pytest.raises(ValueError, match="'W2A2' is not"):
        trtllm.QuantMode.from_quant_algo("W2A2")


def test_a_decoding_config_chooses_how_the_server_drafts():
    def settings(*arguments, **keywords):
        config = trtllm.ExecutorConfig(decoding_config=DecodingConfig(*arguments))
        return launch_settings(config, keywords)

    assert settings(DecodingMode.Lookahead()) == {"speculation": "lookahead"}
    assert list(settings(None, LOOKAHEAD).values()) == ["lookahead", 4, 3, 4]
    medusa = {"speculation": "medusa", "medusa_choices": "[[0], [0, 1]]", "draft_model": "heads"}
    assert settings(None, None, ((0,), np.array([0, 1])), draft_model="heads") == medusa


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("max_attention_window", {"kv_cache_config": KvCacheConfig(max_attention_window=[])}),
        ("sink_token_length", {"kv_cache_config": KvCacheConfig(sink_token_length=-1)}),
        ("onboard_blocks", {"kv_cache_config": KvCacheConfig(True, None, 8, 0, 0.5, 1024, False)}),
        ("event_buffer_max_size", {"kv_cache_config": KvCacheConfig(event_buffer_max_size=-1)}),
        ("device_ids", {"parallel_config": trtllm.ParallelConfig(device_ids=[0, -1])}),
        ("participant_ids", {"parallel_config": trtllm.ParallelConfig(participant_ids=[0, 1])}),
        ("participant_ids", {"parallel_config": trtllm.ParallelConfig(participant_ids=[1])}),
        ("medusa_choices", {"decoding_config": DecodingConfig(medusa_choices=[0, 1])}),
        ("medusa_choices", {"decoding_config": DecodingConfig(None, LOOKAHEAD, [[0]])}),
        ("decoding_config", {"decoding_config": DecodingConfig(DecodingMode.TopK(), LOOKAHEAD)}),
        ("decoding_mode", {"decoding_config": DecodingConfig(DecodingMode.Medusa())}),
        ("gpu_weights_percent", {"gpu_weights_percent": 1.5}),
        ("max_beam_width", {"max_beam_width": 0}),
        ("max_batch_size", {"max_batch_size": 4}),
    ],
)
def test_a_config_is_refused_by_name_before_anything_starts(plain_model, name, options):
    with pytest.raises(trtllm.ExecutorError) as refusal:
        config = trtllm.ExecutorConfig(**options)
        trtllm.Executor(plain_model, trtllm.ModelType.DECODER_ONLY, config, max_batch_size=8)
    assert refusal.value.field.endswith(name)


def test_a_wrong_model_type_and_changes_to_a_running_server_are_refused(plain_model, plain_server):
    with pytest.raises(trtllm.ExecutorError, match="model_type: this model's is DECODER_ONLY"):
        trtllm.Executor(plain_model, trtllm.ModelType.ENCODER_ONLY, device="cpu", kv_blocks=16)
    with pytest.raises(trtllm.ExecutorError, match="enable_chunked_context: cannot change"):
        config = trtllm.ExecutorConfig(enable_chunked_context=False)
        trtllm.Executor.connect(plain_server.address, config)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("external_draft_tokens_config", trtllm.ExternalDraftTokensConfig([4], torch.zeros(1, 7))),
        ("context_phase_params", trtllm.ContextPhaseParams([4], 1, bytes(4), draft_tokens=[5])),
        ("encoder_input_token_ids", [4]),
        ("output_config", trtllm.OutputConfig(return_encoder_output=True)),
        ("embedding_bias", torch.zeros(7)),
        ("bad_words", torch.zeros(3, 4)),
        ("prompt_tuning_config", trtllm.PromptTuningConfig(torch.zeros(2, 96))),
        ("client_id", -1),
    ],
)
def test_a_request_is_refused_by_name_as_it_is_enqueued(plain_server, name, value):
    refused = pytest.raises(trtllm.ExecutorError, match=f"^{name}")
    with trtllm.Executor.connect(plain_server.address) as executor, refused:
        executor.enqueue_request(trtllm.Request(PROMPT, 2, **{name: value}))


@pytest.mark.parametrize(
    "make",
    [
        lambda: trtllm.Request([], 1),
        lambda: trtllm.Request(PROMPT, 0),
        lambda: trtllm.Request(PROMPT, 1, embedding_bias=torch.zeros(1, 320)),
        lambda: trtllm.SamplingConfig(top_p=1.5),
        lambda: trtllm.SamplingConfig(temperature=float("nan")),
        lambda: trtllm.LoraConfig(1, weights=torch.zeros(1, 8)),
        lambda: trtllm.GuidedDecodingParams(trtllm.GuideType.REGEX),
        lambda: trtllm.ExternalDraftTokensConfig([]),
        lambda: trtllm.ExternalDraftTokensConfig([4, 5], torch.zeros(1, 320)),
        lambda: trtllm.ExternalDraftTokensConfig([4], torch.zeros(1, 320), 0),
        lambda: trtllm.LookaheadDecodingConfig(0, 3, 4),
        lambda: trtllm.LookaheadDecodingConfig(4, 1, 4),
        lambda: trtllm.LookaheadDecodingConfig(4, 3, 1 << 40),
    ],
)
def test_bad_values_raise_on_construction(make):
    with pytest.raises(RuntimeError):
        make()


def test_later_names_are_the_same_options_and_unknown_ones_raise():
    sampling = trtllm.SamplingConfig(seed=3)
    sampling.min_tokens = 2
    assert sampling == trtllm.SamplingConfig(random_seed=3, min_length=2)
    assert trtllm.Request(PROMPT, 4).max_tokens == 4
    with pytest.raises(TypeError):
        trtllm.Request(PROMPT, max_new_tokens=4, max_tokens=5)
    with pytest.raises(AttributeError):
        trtllm.KvCacheConfig().use_uvm = True
