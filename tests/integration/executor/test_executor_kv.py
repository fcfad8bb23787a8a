"""The KV cache through TensorRT-LLM's names."""

import json
from datetime import timedelta

import pytest

import octavo as trtllm
from octavo.executor.settings import launch_settings
from tests.support.serving import random_prompts, wait_for, wait_until_idle

BLOCK = 16
Range = trtllm.KvCacheRetentionConfig.TokenRangeRetentionConfig


def keeping(num_events, **options):
    kv_cache = trtllm.KvCacheConfig(event_buffer_max_size=num_events, **options)
    return trtllm.ExecutorConfig(kv_cache_config=kv_cache)


@pytest.fixture(scope="module")
def owner(plain_model):
    config = keeping(0, max_tokens=32 * BLOCK, host_cache_size=200_000)
    executor = trtllm.Executor(
        plain_model, executor_config=config, device="cpu", kv_event_tokens=True
    )
    with executor:
        yield executor


@pytest.fixture
def executor(owner):
    owner.reset_reuse_state()
    with trtllm.Executor.connect(owner.address, keeping(1000), tenant="acme") as executor:
        yield executor


def run(executor, prompt, **options):
    output = trtllm.OutputConfig(return_perf_metrics=True)
    request = trtllm.Request(prompt, 2, output_config=output, **options)
    (response,) = executor.await_responses(executor.enqueue_request(request))
    return response.result


def read_until(executor, condition):
    events = []

    def holds():
        events.extend(executor.get_latest_kv_cache_events(timedelta(milliseconds=50)))
        return condition([event.data for event in events])

    wait_for(holds, "events")
    return events


def stored_blocks(data):
    return [block for each in data for block in getattr(each, "blocks", ())]


def test_stored_events_have_the_tokens_priorities_and_public_hashes(executor):
    (created,) = executor.get_kv_cache_event_manager().get_latest_events(0)
    assert (created.event_id, created.window_size) == (0, executor.model_config.max_seq_len)
    assert created.data.num_blocks_per_cache_level[0] == 32
    assert executor.get_latest_kv_cache_events() == []

    (prompt,) = random_prompts([3 * BLOCK], 320)
    ranges = [Range(2 * BLOCK, None, 10), Range(0, BLOCK, 90, timedelta(hours=1))]
    retention = trtllm.KvCacheRetentionConfig(ranges, 70)
    run(executor, prompt, kv_cache_retention_config=retention, cache_salt_id=7)
    events = read_until(executor, lambda data: len(stored_blocks(data)) == 4)
    assert [event.event_id for event in events] == list(range(1, len(events) + 1))
    assert events[0].data.parent_hash is None
    blocks = stored_blocks(event.data for event in events)
    assert [block.priority for block in blocks] == [90, 35, 10, 70]
    assert [token.token_id for block in blocks[:3] for token in block.tokens] == prompt
    parent = executor.get_root_hash(7)
    for block in blocks:
        key = trtllm.BlockKey([token.token_id for token in block.tokens])
        parent = trtllm.BlockKeyHasher.hash(key, parent)
        assert block.block_hash == parent


def test_a_block_is_offloaded_onboarded_and_removed(executor):
    first, *others = random_prompts([8 * BLOCK] * 5, 320)
    before = executor.get_kv_cache_stats()
    for prompt in (first, *others[:3]):
        run(executor, prompt)
    metrics = run(executor, first).request_perf_metrics.kv_cache_metrics
    assert metrics.num_reused_blocks >= 7 and metrics.num_onboarded_blocks > 0
    wait_until_idle(executor.address)
    stats = executor.get_kv_cache_stats()
    assert stats.offloaded_blocks > before.offloaded_blocks and stats.allocated_bytes > 0
    assert stats.num_free_blocks_per_window_size == {executor.model_config.max_seq_len: 32}
    assert json.loads(stats.to_json_str())["maxNumBlocks"] == 32
    executor.reset_reuse_state()

    def all_are_removed(data):
        removed = {each for item in data for each in getattr(item, "block_hashes", ())}
        is_emptied = isinstance(data[-1], trtllm.KVCacheCreatedData) and len(data) > 1
        return is_emptied or (removed and removed == {it.block_hash for it in stored_blocks(data)})

    events = read_until(executor, all_are_removed)
    moves = [e.data.cache_level for e in events if isinstance(e.data, trtllm.KVCacheUpdatedData)]
    assert {(move.old_value, move.new_value) for move in moves} == {(0, 1), (1, 0)}
    assert run(executor, first).request_perf_metrics.kv_cache_metrics.num_reused_blocks == 0


def test_pins_and_block_ids(executor):
    (prompt,) = random_prompts([2 * BLOCK + 3], 320)
    assert (run(executor, prompt).pin_id, run(executor, prompt).cache_block_ids) == (None, None)
    result = run(executor, prompt, pin_ms=timedelta(minutes=10), return_block_ids=True)
    (table,) = result.cache_block_ids
    assert len(set(table)) == 3
    assert executor.get_kv_cache_stats().pinned_blocks >= 2
    assert [executor.unpin_blocks(result.pin_id) for _ in range(2)] == [True, False]
    assert executor.get_kv_cache_stats().pinned_blocks == 0


def test_a_full_buffer_drops_the_oldest_and_shutdown_ends_the_wait(owner):
    assert owner.get_kv_cache_event_manager() is None
    with pytest.raises(trtllm.ExecutorError, match="event_buffer_max_size"):
        owner.get_latest_kv_cache_events()
    for prompt in random_prompts([20] * 3, 320, 1):
        run(owner, prompt)
    with trtllm.Executor.connect(owner.address, keeping(1)) as executor:
        manager = executor.get_kv_cache_event_manager()
        (event,) = manager.get_latest_events()
        assert event.event_id > 0
    with pytest.raises(trtllm.ExecutorError, match="ended"):
        while True:
            manager.get_latest_events()


def test_each_field_of_the_config_becomes_its_setting():
    config = keeping(
        8,
        max_tokens=100,
        max_attention_window=[64, 128],
        sink_token_length=4,
        free_gpu_memory_fraction=0.5,
        host_cache_size=1024,
        secondary_offload_min_priority=0,
        enable_partial_reuse=False,
        copy_on_partial_reuse=False,
    )
    assert launch_settings(config, {}) == {
        "kv_max_tokens": 100,
        "max_attention_window": "64,128",
        "sink_tokens": 4,
        "kv_memory_fraction": 0.5,
        "kv_host_bytes": 1024,
        "kv_offload_min_priority": 0,
        "partial_reuse": False,
        "copy_on_partial_reuse": False,
    }
    assert launch_settings(keeping(0, onboard_blocks=False), {}) == {"kv_host_bytes": 0}
    with pytest.raises(trtllm.ExecutorError, match="free_gpu_memory_fraction"):
        launch_settings(config, {"kv_blocks": 4})
