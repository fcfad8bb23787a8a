"""Where a recurrent model's state snapshots are taken, and what they save."""

import random

import pytest

from octavo_api.block_hash import root_hash
from octavo_api.settings.kv import KvCacheSettings
from octavo_api.v1.kv_pb2 import CACHE_KIND_EMPTY, CACHE_KIND_STATE, CacheGroup
from scheduler_service.kv.manager import KvManager
from tests.scheduler_service.batching.fake_model import VOCAB_SIZE
from tests.scheduler_service.batching.simulation import Simulation

BLOCK = 16
PAGED = {"hybrid": {}, "pure": {"kind": CACHE_KIND_EMPTY}}


def recurrent(paged="hybrid", num_blocks=128, num_snapshots=16, **limits):
    groups = [
        CacheGroup(num_blocks=num_blocks, **PAGED[paged]),
        CacheGroup(kind=CACHE_KIND_STATE, window_tokens=BLOCK + 1, num_blocks=num_snapshots),
    ]
    kv = KvManager(b"root", BLOCK, groups, KvCacheSettings())
    return Simulation(kv=kv, **{"max_batch_tokens": 256} | limits)


def tokens(count, seed):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def run(simulation, prompt, max_tokens=2):
    """Returns the tokens that came from the cache, and the output."""
    request = simulation.add(prompt, max_tokens)
    simulation.finish()
    return request.usage.num_cached_tokens, [token_id for token_id, _ in request.output]


def num_snapshots(simulation):
    return simulation.kv.all_pools[-1].num_cached


def test_a_long_request_leaves_two_snapshots_and_its_next_turn_finds_either():
    simulation, prompt = recurrent(), tokens(500, 0)
    _, output = run(simulation, prompt, 200)
    assert num_snapshots(simulation) == 2
    assert run(simulation, [*prompt, *output, *tokens(20, 1)])[0] == 672
    # A template that drops the reasoning also drops the prompt's last few tokens.
    assert run(simulation, [*prompt[:-5], *tokens(50, 2)])[0] == 480


@pytest.mark.parametrize("paged", ["hybrid", "pure"])
@pytest.mark.parametrize(("is_burst", "second"), [(False, 0), (True, 288)])
def test_a_shared_prompt_is_reused_from_the_fork(paged, is_burst, second):
    simulation, shared = recurrent(paged), tokens(300, 0)
    for seed in range(1, 5):
        simulation.add([*shared, *tokens(100, seed)], 2)
        if not is_burst:
            simulation.finish()
    simulation.finish()
    assert [it.usage.num_cached_tokens for it in simulation.requests] == [0, second, 288, 288]
    assert num_snapshots(simulation) == 1 + len(simulation.requests)


def test_a_request_that_arrives_during_a_long_prefill_gets_a_snapshot_at_its_fork():
    simulation, shared = recurrent(), tokens(900, 0)
    first = simulation.add([*shared, *tokens(200, 1)], 2)
    simulation.run_until(lambda: first.sequence.num_computed > 0)
    assert run(simulation, [*shared, *tokens(200, 2)])[0] == 896


def test_a_crowd_on_a_few_prefixes_computes_each_once_and_reads_it_once():
    simulation = recurrent(num_blocks=512, max_batch_size=32, max_batch_tokens=1024)
    for index in range(48):
        simulation.add([*tokens(512, index % 4), *tokens(64, 10 + index)], 8)
    simulation.finish()
    steps = simulation.steps
    prefills = [step.scheduled_tokens[it] for step in steps for it in step.prefill_rows]
    assert sum(prefills) == 4 * 512 + 48 * 64
    # Only a prefix's first request is cut for a snapshot.
    assert sum(len(step.state_saves) for step in steps) == 4
    assert max(len(step.cascade_spans) for step in steps) == 4


def test_unrelated_requests_take_one_extra_chunk_and_few_copies():
    simulation = recurrent(num_blocks=512, num_snapshots=64, max_batch_tokens=4096)
    for index in range(8):
        simulation.add(tokens(300 + 13 * index, index), 200)
    simulation.finish()
    assert sum(len(step.prefill_rows) for step in simulation.steps) == 2 * 8
    assert sum(len(step.state_saves) for step in simulation.steps) == 3 * 8


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_drafts_make_way_for_the_snapshots_of_an_output(depth):
    simulation, prompt = recurrent(has_drafts=True, seed=1, depth=depth), tokens(100, 0)
    request = simulation.add(prompt, 400, max_drafts=5, falls_short=True)
    simulation.finish()
    assert len(simulation.steps) < 200
    output = [token_id for token_id, _ in request.output]
    assert run(simulation, [*prompt, *output, 1])[0] == 80 + 4 * 96


def test_the_samples_of_one_request_compute_its_prompt_once():
    simulation = recurrent()
    simulation.add(tokens(400, 0), 1, num_sequences=4)
    simulation.finish()
    assert sum(sum(step.scheduled_tokens.values()) for step in simulation.steps) == 400 + 3 * 16


def test_a_preempted_request_resumes_from_its_newest_snapshot():
    simulation = recurrent()
    request = simulation.add(tokens(100, 0), 200)
    simulation.run_until(lambda: request.sequence.num_computed > 220)
    simulation.planner.queues.preempt(request.sequence)
    simulation.events["preemption"] += 1
    while simulation.worker.in_flight:
        simulation.deliver()
    assert simulation.plan().state_restores
    assert request.sequence.num_computed == 176
    simulation.finish()


def test_unfinished_outputs_leave_half_of_the_snapshots_to_be_reused():
    simulation, kept = recurrent(num_snapshots=4), []
    for seed in range(6):
        simulation.add(tokens(10, seed), 40)
    while simulation.live:
        simulation.advance()
        pool = simulation.kv.all_pools[-1]
        kept.append(pool.num_blocks - pool.num_free)
    assert max(kept) == 2


def test_blocks_that_were_computed_again_are_evicted_no_sooner_than_their_conversation():
    simulation, prompt = recurrent(num_blocks=24), tokens(100, 0)
    _, output = run(simulation, prompt, 30)
    run(simulation, tokens(100, 1))
    # This turn continues from token 80, and so computes three cached blocks again.
    second = [*prompt, *output, *tokens(60, 2)]
    assert run(simulation, second)[0] == 80
    # This takes the empty blocks and those of the other conversation.
    run(simulation, tokens(180, 3))
    assert run(simulation, second)[0] == 176


def test_blocks_that_were_computed_again_replace_their_equals_if_those_are_evicted():
    simulation, prompt = recurrent(num_blocks=24), tokens(100, 0)
    second = [*prompt, *run(simulation, prompt, 30)[1], *tokens(60, 2)]
    # Its output fills the pool, and so evicts the three cached blocks that it computed again.
    assert run(simulation, second, 190)[0] == 80
    assert run(simulation, second)[0] == 176


def test_snapshots_change_no_block_hash():
    paged = [CacheGroup(layers=[0], window_tokens=64)]
    state = CacheGroup(kind=CACHE_KIND_STATE, window_tokens=BLOCK + 1)
    assert root_hash(b"m", "float32", BLOCK, [*paged, state]) == root_hash(
        b"m", "float32", BLOCK, paged
    )
