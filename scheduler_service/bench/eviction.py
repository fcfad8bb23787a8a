"""Replays a trace through the planner on a simulated clock, and compares hit rates with LRU's.

Every request is sent at its arrival time. The first half of them only warms the cache.
"""

import argparse
import sys
from array import array
from math import inf
from operator import attrgetter
from pathlib import Path

from octavo_api.settings.kv import KvCacheSettings
from octavo_api.traces import TraceRequest, cacheable_tokens, read_trace
from scheduler_service.batching.sequence import Sequence
from scheduler_service.bench.instant_worker import InstantWorker
from scheduler_service.bench.simulation import Simulation

_POLICIES = {
    "LRU": KvCacheSettings(kv_hold_seconds=0, kv_seconds_per_turn=0, max_passed_over_seconds=0),
    "default": KvCacheSettings(),
}
# The simulated worker is fast enough to keep up with Mooncake's 40,000 prompt tokens a second.
_SECONDS_PER_TOKEN = 10e-6


def cached_tokens(
    requests: list[TraceRequest],
    settings: KvCacheSettings,
    pool_tokens: int,
    block_tokens: int,
    step_seconds: float,
) -> list[int]:
    """Returns how many of each request's prompt tokens were found in the cache."""
    worker = InstantWorker(step_seconds, _SECONDS_PER_TOKEN)
    simulation = Simulation(pool_tokens // block_tokens, block_tokens, settings, worker)
    stats = []
    for request in requests:
        simulation.run(request.arrival_seconds)
        length = request.num_prompt_tokens
        prompt = array("i", request.prompt(1 << 30))
        sequence = Sequence(prompt, length, length + request.num_output_tokens)
        stats.append(sequence.stats)
        simulation.add(iter([(0.0, sequence)]))
    simulation.run(inf)
    return [it.num_cached_tokens or 0 for it in stats]


def main() -> None:
    parser = argparse.ArgumentParser("python -m scheduler_service.bench.eviction", None, __doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--pool-tokens", type=int, default=900_000)
    parser.add_argument("--tokens-per-block", type=int, default=256)
    parser.add_argument("--step-ms", type=float, default=15, help="The fixed time of a step.")
    options = parser.parse_args()
    try:
        turns = (turn for conversation in read_trace(options.trace) for turn in conversation)
        requests = sorted(turns, key=attrgetter("arrival_seconds"))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    longest = max(it.num_prompt_tokens + it.num_output_tokens for it in requests)
    if not 0 < options.tokens_per_block <= options.pool_tokens - longest:
        sys.exit(f"error: the pool's blocks cannot hold a request of {longest} tokens")
    half = len(requests) // 2
    total = sum(it.num_prompt_tokens for it in requests[half:])
    print(f"no limit: {sum([*cacheable_tokens(requests)][half:]) / total:.1%} cached")
    for name, settings in _POLICIES.items():
        hits = cached_tokens(
            requests,
            settings,
            options.pool_tokens,
            options.tokens_per_block,
            options.step_ms / 1000,
        )
        print(f"{name}: {sum(hits[half:]) / total:.2%} cached", flush=True)


if __name__ == "__main__":
    main()
