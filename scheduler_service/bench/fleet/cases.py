"""The benchmark's cases, each of which returns some named figures."""

import random
import statistics
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from octavo_api.v1.request_pb2 import GenerateRequest
from scheduler_service.bench.fleet.routing_cost import RouterBench
from scheduler_service.bench.fleet.simulated_fleet import Totals, start_fleet
from scheduler_service.bench.fleet.worker import VOCAB_SIZE

Figures = dict[str, float]
Case = Callable[[], Awaitable[Figures]]


def requests(
    count: int, num_prefixes: int, prefix_tokens: int, own_tokens: int, mean_output: int
) -> Iterator[GenerateRequest]:
    ids = range(VOCAB_SIZE)
    prefixes = [random.Random(seed).choices(ids, k=prefix_tokens) for seed in range(num_prefixes)]
    for _ in range(count):
        request = GenerateRequest(max_tokens=random.randint(mean_output // 2, 3 * mean_output // 2))
        request.prompt.token_ids.ids.extend(random.choice(prefixes))
        request.prompt.token_ids.ids.extend(random.choices(ids, k=own_tokens))
        yield request


def _spread(totals: Totals) -> Figures:
    return {
        "hit_rate": totals.num_cached_tokens / totals.num_prompt_tokens,
        "busiest_share": max(totals.tokens_by_worker) / sum(totals.tokens_by_worker),
    }


async def shared_prefixes(routing: str, count: int = 1500) -> Figures:
    """Sends 40 prefixes of 64 blocks to 4 workers that hold 1,024 blocks each."""
    async with start_fleet(4, 1024, routing, engine_processes=1) as fleet:
        await fleet.run(requests(count // 3, 40, 1024, 16, 8), 16)
        return _spread(await fleet.run(requests(count, 40, 1024, 16, 8), 16))


async def hot_prefix() -> Figures:
    async with start_fleet(4, 1024, engine_processes=1) as fleet:
        await fleet.run(requests(1, 1, 4096, 16, 8), 1)
        return _spread(await fleet.run(requests(1000, 1, 4096, 16, 32), 64))


async def drive(num_workers: int, streams_per_worker: int) -> Figures:
    """Measures the CPU time of a scheduler without engine processes, which is one core's limit.

    Prompts have 256 tokens, and outputs about 128.
    """
    concurrency = num_workers * streams_per_worker
    async with start_fleet(num_workers, 8192, engine_processes=0) as fleet:
        await fleet.wait_until_idle()
        totals = await fleet.run(requests(4 * concurrency, 1, 0, 256, 128), concurrency)
    num_tokens = sum(totals.tokens_by_worker)
    return {
        "tokens_per_s": num_tokens / totals.seconds,
        "scheduler_cpu_share": totals.cpu_seconds / totals.seconds,
        "rows_per_step": num_tokens / totals.num_steps,
        "cpu_us_per_step": 1e6 * totals.cpu_seconds / totals.num_steps,
        "tokens_per_cpu_s": num_tokens / totals.cpu_seconds,
        # Each worker runs 100 steps a second.
        "workers_per_core": totals.num_steps / totals.cpu_seconds / 100,
    }


async def routing_cost() -> Figures:
    benches = {count: RouterBench(count) for count in (8, 32, 64, 256)}
    # The sizes take turns, so that a change in the machine's speed affects all alike.
    rounds = [{count: bench.run(500) for count, bench in benches.items()} for _ in range(9)]
    return {f"us_at_{n}_workers": 1e6 * statistics.median(r[n] for r in rounds) for n in benches}


CASES: dict[str, Case] = {
    "shared prefixes, cache-aware": partial(shared_prefixes, "cache-aware"),
    "shared prefixes, round-robin": partial(shared_prefixes, "round-robin"),
    "hot prefix": hot_prefix,
    **{
        f"drive {workers} x {streams} streams": partial(drive, workers, streams)
        for workers, streams in ((32, 1), (16, 8), (8, 32), (4, 128), (2, 256))
    },
    "routing cost": routing_cost,
}
