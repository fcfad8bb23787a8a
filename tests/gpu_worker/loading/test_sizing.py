"""Default memory sizing for published models' shapes, on a card that is only described."""

from types import SimpleNamespace

import pytest
import torch

from gpu_worker.batch.groups import DraftKv, pool_bytes
from gpu_worker.distributed.shard import WHOLE
from gpu_worker.loading.config import Config
from gpu_worker.models.registry import read_spec
from gpu_worker.startup import sizing
from octavo_api.settings.core import WorkerSettings

GIB = 1 << 30
QWEN3_5_35B = {"model_type": "qwen3_5_moe_text", "max_position_embeddings": 262144}
GEMMA4_31B = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 60,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "max_position_embeddings": 262144,
}


@pytest.fixture
def choose(monkeypatch):
    def choose(values, free_gib, step_gib, num_sms=132):
        """`free_gib` is what the weights leave, and `step_gib` what is kept for activations."""
        spec = read_spec(Config(values))[1]
        slot_bytes = sum(it.num_bytes(torch.bfloat16) for it in spec.states)

        def measure(limits, make_runner):
            return int((free_gib - step_gib) * GIB) - limits.max_batch_size * slot_bytes

        monkeypatch.setattr(sizing, "_free_after_weights", lambda world: int(free_gib * GIB))
        monkeypatch.setattr(sizing, "count_sms", lambda device: num_sms)
        monkeypatch.setattr(sizing, "_free_device_bytes", measure)
        world = SimpleNamespace(
            device=torch.device("cuda"), shard=WHOLE, least=int, place=SimpleNamespace(num_local=1)
        )
        settings = WorkerSettings(adapters=False)
        limits = sizing.choose_limits(settings, spec, [], DraftKv(), torch.bfloat16, world, None)
        state_bytes = (limits.max_batch_size + limits.num_state_snapshots) * slot_bytes
        assert pool_bytes(limits.groups) + state_bytes <= (free_gib - step_gib) * GIB
        return limits

    return choose


def test_recurrent_state_leaves_room_for_kv_on_a_card_that_the_weights_nearly_fill(choose):
    tight = choose(QWEN3_5_35B, free_gib=12, step_gib=6)
    assert tight.max_batch_size >= 32
    assert tight.max_model_len >= 65536
    assert tight.num_state_snapshots >= 8
    roomy = choose(QWEN3_5_35B, free_gib=72, step_gib=6)
    assert (roomy.max_batch_size, roomy.max_model_len) == (256, 262144)


@pytest.mark.parametrize(
    ("free_gib", "least_context", "least_windows"), [(95, 262144, 64), (40, 131072, 24)]
)
def test_large_windowed_layers_do_not_take_the_contexts_memory(
    choose, free_gib, least_context, least_windows
):
    limits = choose(GEMMA4_31B, free_gib, step_gib=6)
    _, windowed = limits.groups
    assert limits.max_model_len >= least_context
    assert windowed.num_blocks >= least_windows * (windowed.num_seen_blocks + 1)


def test_windowed_layers_keep_the_memory_that_a_window_needs(choose):
    limits = choose(GEMMA4_31B, free_gib=1.1, step_gib=0)
    assert limits.max_model_len > 1024


def test_the_default_batch_follows_the_card_and_the_model(choose):
    llama = {"model_type": "llama", "num_key_value_heads": 8, "max_position_embeddings": 8192}
    assert [choose(llama, gib, 4).max_batch_size for gib in (124, 64, 8)] == [1024, 512, 256]
    assert choose(llama, 124, 4, num_sms=58).max_batch_size == 256
    # Its windows would otherwise take the memory that long contexts need.
    assert choose(GEMMA4_31B, 80, 6).max_batch_size == 256
