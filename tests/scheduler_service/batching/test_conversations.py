"""Conversations that outgrow the pool, on the real planner with a simulated clock."""

from array import array
from math import inf

import numpy as np
import pytest

from octavo_api.settings.kv import KvCacheSettings
from octavo_api.traces import TraceRequest, cacheable_tokens
from octavo_api.v1.kv_pb2 import CacheGroup
from scheduler_service.batching.fairness import Share
from scheduler_service.batching.sequence import Sequence
from scheduler_service.bench.eviction import cached_tokens
from scheduler_service.bench.instant_worker import InstantWorker
from scheduler_service.bench.simulation import Simulation
from scheduler_service.kv.manager import KvManager
from scheduler_service.kv.sequence_blocks import SequenceBlocks

BLOCK = 16
FIRST_COME_LRU = {"kv_hold_seconds": 0, "kv_seconds_per_turn": 0, "max_passed_over_seconds": 0}


def conversation(seed, turns=8, start=0.0, pause=0.05, first=1600, tenant="", **fields):
    """Each prompt extends the last one. It leaves out the output, as a template may."""
    random = np.random.default_rng(seed)
    prompt = array("i", random.integers(1000, size=first))
    for turn in range(turns):
        max_len = len(prompt) + int(random.integers(10, 40))
        own = {"share": Share(tenant), "blocks": SequenceBlocks(tenant), **fields}
        yield (pause if turn else start), Sequence(prompt[:], len(prompt), max_len, **own)
        prompt.extend(random.integers(1000, size=random.integers(20, 80)))


def run(clients, pool_tokens, **settings):
    """Returns each ended sequence with the time of its end."""
    simulation = Simulation(
        pool_tokens // BLOCK, BLOCK, KvCacheSettings(**settings), InstantWorker()
    )
    for client in clients:
        simulation.add(client)
    ends = {}
    simulation.run(inf, lambda sequence: ends.setdefault(sequence, simulation.now))
    simulation.kv.check([])
    return ends


def num_hits(sequences):
    return sum(sequence.stats.num_cached_tokens for sequence in sequences)


@pytest.mark.parametrize("pause", [0.0, 0.05, 0.2])
def test_conversations_that_need_twice_the_pool_keep_most_of_their_hits(pause):
    def talk(pool_tokens, **settings):
        ends = run([conversation(seed, pause=pause) for seed in range(16)], pool_tokens, **settings)
        assert len(ends) == 16 * 8
        return num_hits(ends)

    best = talk(100_000)
    assert talk(16_000) >= 0.8 * best
    assert talk(16_000, **FIRST_COME_LRU) < 0.6 * best


def test_questions_on_one_document_do_not_hold_it_several_times():
    def questions(seed):
        random = np.random.default_rng(seed)
        document = array("i", random.integers(1000, size=1600))
        for length in (0, *[100] * 7):
            prompt = document + array("i", random.integers(1000, size=length))
            yield 0.01, Sequence(prompt, len(prompt), len(prompt) + 10)

    def seconds(**settings):
        return max(run([questions(seed) for seed in range(8)], 24_000, **settings).values())

    assert seconds() == seconds(**FIRST_COME_LRU)


def end_of_latecomer(limit=30.0, **fields):
    """It finds a pool that four long conversations fill."""
    late = conversation(9, turns=1, start=2.0, first=1777, **fields)
    talks = [conversation(seed, turns=25, first=1000) for seed in range(4)]
    ends = run([*talks, late], 6000, max_passed_over_seconds=limit)
    (end,) = (time for sequence, time in ends.items() if sequence.num_prompt_tokens == 1777)
    return end - 2.0


def test_a_request_is_passed_over_only_up_to_the_limit():
    assert 1.0 < end_of_latecomer(limit=1.0) < 2.0 < end_of_latecomer()


@pytest.mark.parametrize("fields", [{"priority": 0.9}, {"tenant": "other"}])
def test_holds_yield_to_a_higher_priority_and_to_another_tenant(fields):
    assert end_of_latecomer(**fields) < 1.0


def test_requests_without_a_next_turn_are_served_as_they_come():
    def end_times(**settings):
        return list(run([conversation(s, turns=1) for s in range(40)], 8000, **settings).values())

    assert end_times() == end_times(**FIRST_COME_LRU)


@pytest.mark.parametrize(("pause", "is_kept"), [(20.0, True), (100.0, False)])
def test_a_conversations_blocks_outlast_newer_ones_for_a_while(pause, is_kept):
    def turns():
        quick = conversation(0, turns=3)
        yield from (next(quick), next(quick))
        yield pause, next(quick)[1]

    others = [conversation(s, turns=1, start=s * 1.5, first=800) for s in range(1, 80)]
    ends = run([turns(), *others], 6000)
    last = max(ends, key=lambda sequence: sequence.num_prompt_tokens)
    assert (last.stats.num_cached_tokens >= 1600) == is_kept


def test_the_host_pool_evicts_a_conversation_from_its_end():
    group = CacheGroup(num_blocks=4, num_host_blocks=4)
    kv = KvManager(b"root", BLOCK, [group], KvCacheSettings(partial_reuse=False))
    device, host = kv.groups[0].device, kv.groups[0].host
    for turn, num_blocks in enumerate((2, 3)):
        tokens = array("i", range(num_blocks * BLOCK + 1))
        blocks = SequenceBlocks(num_earlier_turns=turn)
        kv.start(blocks, kv.match(blocks, tokens), tokens, 0)
        kv.publish(blocks, tokens, len(tokens))
        kv.release(blocks, tokens, 0)
        device.release(device.allocate(4), 0)
    assert kv.num_cached_tokens(blocks.hashes) == 3 * BLOCK
    host.allocate(2)
    assert kv.num_cached_tokens(blocks.hashes) == 2 * BLOCK


def test_a_hint_keeps_a_prefix_within_the_tenants_share_and_never_blocks_an_allocation():
    kv = KvManager(b"root", BLOCK, [CacheGroup(num_blocks=64)], KvCacheSettings())

    def run(tenant, first_token, num_blocks, has_hint):
        tokens = array("i", range(first_token, first_token + num_blocks * BLOCK))
        blocks = SequenceBlocks(tenant, has_retention_hint=has_hint)
        kv.start(blocks, kv.match(blocks, tokens), tokens, 0)
        kv.publish(blocks, tokens, len(tokens))
        kv.release(blocks, tokens, 0)
        kv.refresh(kv.now + 1)
        return blocks.hashes

    greedy, modest = run("greedy", 0, 40, True), run("modest", 0, 4, True)
    plain = run("plain", 0, 4, False)
    for turn in range(1, 5):
        run("plain", 1000 * turn, 20, False)
    kept = [kv.num_cached_tokens(it) // BLOCK for it in (greedy, modest, plain)]
    assert kept == [64 // 4, 4, 0]
    kv.refresh(kv.now + 1000)
    newer = run("greedy", 9000, 16, True)
    for turn in range(5, 9):
        run("plain", 1000 * turn, 20, False)
    assert [kv.num_cached_tokens(it) // BLOCK for it in (greedy, newer)] == [0, 16]
    assert len(kv.groups[0].device.allocate(64)) == 64


def test_a_replayed_trace_hits_all_that_it_can_in_a_large_pool():
    runs = [(range(4),), (range(2), range(7, 9)), (range(5),)]
    requests = [
        TraceRequest(i, 3.0 * i, 0.0, 64 * sum(map(len, own)), 5, 64, own, scope=0)
        for i, own in enumerate(runs)
    ]
    hits = cached_tokens(requests, KvCacheSettings(), 4096, BLOCK, 0.01)
    assert hits == list(cacheable_tokens(requests)) == [0, 128, 256]
