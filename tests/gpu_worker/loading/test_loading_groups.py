"""From settings to cache groups and their pools, and steps over tables with holes."""

import pytest
import torch

from gpu_worker.batch.errors import BadStepError
from gpu_worker.startup import sizing
from gpu_worker.startup.replica import start_replica
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import pack_ints, unpack_floats, unpack_ints
from tests.support import parity
from tests.support.checkpoints import (
    TINY,
    TINY_GEMMA2,
    TINY_GEMMA3,
    narrow_attention,
    save_tiny,
    tiny_model,
)
from tests.support.serving import random_prompts

BLOCK_TOKENS = 8
LAYER_BLOCK_BYTES = 2 * TINY["num_key_value_heads"] * BLOCK_TOKENS * TINY["head_dim"] * 4


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Gemma's windows are 24, 0, 24, 0."""
    root = tmp_path_factory.mktemp("models")
    save_tiny(root / "llama", num_hidden_layers=4)
    save_tiny(root / "gemma", "gemma2", num_hidden_layers=4, **TINY_GEMMA2)
    save_tiny(root / "mistral", "mistral", num_hidden_layers=4, sliding_window=24)
    return root


@pytest.fixture(autouse=True)
def memory_for_200_blocks_of_4_layers(monkeypatch):
    # A CPU's pools take a quarter of what is free.
    monkeypatch.setattr(sizing, "free_memory", lambda: 4 * 800 * LAYER_BLOCK_BYTES)


def start(folder, **settings):
    defaults = {"device": "cpu", "tokens_per_block": BLOCK_TOKENS, "adapters": False}
    defaults |= {"max_batch_size": 2, "max_batch_tokens": 32}
    return start_replica(str(folder), WorkerSettings(**defaults | settings))


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("llama", {"max_attention_window": "16"}, {16: [0, 1, 2, 3]}),
        ("llama", {"max_attention_window": "40,0,16"}, {0: [1], 16: [2], 40: [0, 3]}),
        ("llama", {"max_attention_window": "64,63", "max_model_len": 64}, {0: [0, 2], 63: [1, 3]}),
        ("llama", {"max_attention_window": "64,16", "kv_blocks": 8}, {0: [0, 2], 16: [1, 3]}),
        ("gemma", {"max_attention_window": "99999999999"}, {0: [1, 3], 24: [0, 2]}),
        ("gemma", {"max_attention_window": "40,40,8"}, {8: [2], 24: [0], 40: [1, 3]}),
    ],
)
def test_windows_repeat_over_layers_and_only_narrow(models, name, settings, expected):
    groups = start(models / name, **settings).info.cache_groups
    assert [(it.window_tokens, it.layers) for it in groups] == list(expected.items())
    assert all(it.block_bytes == len(it.layers) * LAYER_BLOCK_BYTES for it in groups)


@pytest.mark.parametrize(
    ("name", "settings", "num_blocks", "max_model_len"),
    [
        ("llama", {}, [200], 1600),
        ("llama", {"kv_max_tokens": 100}, [13], 104),
        ("llama", {"kv_max_tokens": 9999}, [200], 1600),
        # Two rows of 3 + 1 blocks, and two steps of 4.
        ("gemma", {}, [384, 16], 2048),
        ("gemma", {"sink_tokens": 9}, [380, 20], 2048),
        ("gemma", {"max_batch_size": 256}, [200, 200], 1600),
        ("gemma", {"max_batch_size": 1, "max_batch_tokens": 1}, [393, 7], 2048),
        ("gemma", {"kv_max_tokens": 80}, [10, 10], 80),
        ("gemma", {"kv_blocks": 50}, [50, 50], 400),
        ("mistral", {}, [200], 2048),
        ("mistral", {"kv_blocks": 6}, [6], 2048),
        ("mistral", {"kv_blocks": 5}, [5], 40),
        ("mistral", {"kv_blocks": 6, "sink_tokens": 1}, [6], 48),
    ],
)
def test_pools_and_the_context_limit(models, name, settings, num_blocks, max_model_len):
    info = start(models / name, **settings).info
    assert [group.num_blocks for group in info.cache_groups] == num_blocks
    assert info.max_model_len == max_model_len
    for group in info.cache_groups:
        assert group.sink_tokens == (settings.get("sink_tokens", 0) if group.window_tokens else 0)


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("llama", {"sink_tokens": 4}, "--sink-tokens 4 needs a window"),
        ("llama", {"sink_tokens": 4, "max_attention_window": "2048"}, "--sink-tokens 4 needs"),
        ("llama", {"max_attention_window": "8,8,8,8,8"}, "has 5 values, for 4 layers"),
        ("mistral", {"kv_blocks": 5, "max_model_len": 41}, "exceeds the KV pool's 40 tokens"),
        ("gemma", {"kv_memory_fraction": 0.001}, "the KV pool does not fit"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(models, name, settings, named):
    with pytest.raises(StartupError, match=named):
        start(models / name, **settings)


def joining(number, prompt, num_computed, tables):
    """A step that finishes the prompt in a fresh slot. `tables` has each group's set entries."""
    step = worker_pb2.StepRequest(
        step_number=number,
        slots=pack_ints([number - 1]),
        num_tokens=pack_ints([len(prompt) - num_computed]),
    )
    step.new_sequences.add(
        slot=number - 1, token_ids=pack_ints(prompt), num_computed_tokens=num_computed, top_p=1
    )
    for indices in tables:
        step.block_appends.add(
            slots=pack_ints([number - 1] * len(indices)),
            indices=pack_ints(indices),
            block_ids=pack_ints([index + 1 for index in indices]),
        )
    return step


def test_block_ids_are_checked_against_their_own_group(models):
    runner = start(models / "gemma").runner
    with pytest.raises(BadStepError, match="block_ids must be below 16"):
        runner.launch(joining(1, [5], 0, [[0, 15], [0, 15]]))


@pytest.mark.parametrize("is_triton", [False, True])
@pytest.mark.parametrize(
    ("model_type", "sizes"), [("gemma2", TINY_GEMMA2), ("gemma3_text", TINY_GEMMA3)], ids=["2", "3"]
)
def test_a_sequence_joins_without_the_blocks_that_left_its_window(
    tmp_path, monkeypatch, model_type, sizes, is_triton
):
    """An entry that was never set names block 0, which holds NaN."""
    if is_triton:
        pytest.importorskip("triton", minversion="3.9")  # older interpreters fail on new NumPy
        if torch.cuda.is_available():
            pytest.skip("the kernels were not imported for the interpreter")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    model = tiny_model(model_type, **sizes)
    model.save_pretrained(tmp_path)
    narrow_attention(model, [3, 0, 3][: model.config.num_hidden_layers], sinks=2)
    settings = {"kv_blocks": 8, "tokens_per_block": 4, "max_attention_window": "3,0"}
    runner = start(tmp_path, sink_tokens=2, **settings).runner
    for group in runner.groups:
        group.pool.fill_(torch.nan)
    [prompt] = random_prompts([14], TINY["vocab_size"])
    runner.launch(joining(1, prompt[:12], 0, [range(3), range(3)]))
    runner.groups[1].pool[2] = torch.nan
    result = runner.launch(joining(2, prompt, 12, [range(4), [0, 2, 3]])).result()
    logprob, token_id = parity.teacher_forced(model, prompt, [0])[0].max(dim=0)
    assert unpack_ints(result.token_ids).tolist() == [token_id]
    assert unpack_floats(result.logprobs)[0] == pytest.approx(float(logprob), abs=1e-3)
