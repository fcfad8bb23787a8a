"""Times the planner on made-up step results: `octavo bench planner`."""

import gc
import json
import statistics
import time
from array import array
from collections import deque
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table

from octavo_api.runtime.bench_arguments import read_arguments
from octavo_api.settings.kv import KvCacheSettings
from octavo_api.v1.kv_pb2 import CacheGroup
from scheduler_service.adapter import Adapter
from scheduler_service.batching.fairness import Share
from scheduler_service.batching.planner import Planner, PlannerLimits
from scheduler_service.batching.policies import POLICIES
from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import StepPlan, StepResult
from scheduler_service.bench.instant_worker import InstantWorker
from scheduler_service.engine.step_codec import encode_step
from scheduler_service.kv.manager import KvManager
from scheduler_service.kv.sequence_blocks import SequenceBlocks
from scheduler_service.peft.cache.cache import AdapterCache

# These are a GPU's limits, with which steps are paced and searched for shared prefixes.
_LIMITS = PlannerLimits(
    max_batch_size=256,
    max_batch_tokens=8192,
    pipeline_depth=2,
    step_target_seconds=0.04,
    min_shared_tokens=8192,
)
_TOKENS_PER_BLOCK = 16
_VOCAB_SIZE = 128256
_ADAPTERS = [Adapter(f"{index:064x}", Path(), 0, 8, 32) for index in range(32)]
_FILL_TOKENS = 4096
_WARM_UP_STEPS = 64
_NUM_ROUNDS = 8
_STEPS_PER_ROUND = 64
_PHASES = ("plan", "encode", "reconcile", "turnover")


class Case(NamedTuple):
    has_adapters: bool
    num_queued: int
    num_blocks: int
    num_tenants: int = 1

    @property
    def name(self) -> str:
        adapters = "on" if self.has_adapters else "off"
        name = f"adapters {adapters}, {self.num_queued} queued, {self.num_blocks // 1000}k blocks"
        return f"{name}, {self.num_tenants} tenants" if self.num_tenants > 1 else name


CASES = [Case(*values) for values in product((False, True), (500, 5_000), (50_000, 500_000))]
CASES += [Case(True, 5_000, 50_000, num_tenants) for num_tenants in (16, 2_000)]


@dataclass(frozen=True)
class Figure:
    """Times are the mean CPU microseconds of a step."""

    case: str
    num_cached_blocks: int
    num_rows: float  # the mean of a step
    step_us: float  # plan, encode and reconcile
    plan_us: float
    encode_us: float
    reconcile_us: float
    turnover_us: float  # adding and removing requests


class _PlannerBench:
    """A planner with a full pool and a full queue, and a worker that answers at once."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._random = np.random.default_rng(0)
        self._kv = KvManager(
            bytes(16),
            _TOKENS_PER_BLOCK,
            [CacheGroup(num_blocks=case.num_blocks)],
            KvCacheSettings(),
        )
        num_pages = sum(adapter.num_pages for adapter in _ADAPTERS)
        self._adapter_cache = (
            AdapterCache(num_pages, num_pages, len(_ADAPTERS)) if case.has_adapters else None
        )
        self._planner = Planner(self._kv, _LIMITS, POLICIES["max-utilization"], self._adapter_cache)
        self._num_added = 0
        self._num_open = 0
        self._results: deque[StepResult] = deque()
        self._worker = InstantWorker()
        self._nanoseconds = dict.fromkeys(_PHASES, 0)
        self._row_counts: list[int] = []
        self._fill_pool(case.num_blocks)

    def run(self, num_steps: int) -> None:
        for _ in range(num_steps):
            self._top_up()
            self._advance()

    def forget_times(self) -> None:
        self._nanoseconds = dict.fromkeys(_PHASES, 0)
        self._row_counts.clear()

    def figure(self) -> Figure:
        plan, encode, reconcile, turnover = (
            self._nanoseconds[phase] / 1000 / len(self._row_counts) for phase in _PHASES
        )
        (pool,) = self._kv.pools
        return Figure(
            case=self._case.name,
            num_cached_blocks=pool.num_cached,
            num_rows=statistics.fmean(self._row_counts),
            step_us=plan + encode + reconcile,
            plan_us=plan,
            encode_us=encode,
            reconcile_us=reconcile,
            turnover_us=turnover,
        )

    def _fill_pool(self, num_blocks: int) -> None:
        """Leaves every block cached, so that each allocation evicts one."""
        count = self._kv.blocks_for(_FILL_TOKENS)
        for _ in range(-(-num_blocks // count)):
            self._add(Sequence(self._tokens(_FILL_TOKENS), _FILL_TOKENS, _FILL_TOKENS + 1))
        while self._num_open:
            self._advance()

    def _top_up(self) -> None:
        while self._num_open < self._case.num_queued + _LIMITS.max_batch_size:
            self._add(self._next_sequence())

    def _add(self, sequence: Sequence) -> None:
        self._num_open += 1
        started = time.thread_time_ns()
        self._planner.queues.add(sequence)
        self._charge("turnover", started)

    def _advance(self) -> None:
        # As in the engine, the last call of each turn finds the pipeline full.
        while step := self._plan():
            started = time.thread_time_ns()
            encode_step(step, 1).SerializeToString()
            self._charge("encode", started)
            self._results.append(self._worker.answer(step))
        if self._results:
            self._reconcile()

    def _plan(self) -> StepPlan | None:
        started = time.thread_time_ns()
        step = self._planner.plan()
        self._charge("plan", started)
        if self._adapter_cache:
            for load in self._adapter_cache.take_loads():
                self._adapter_cache.finish_load(load)
        return step

    def _reconcile(self) -> None:
        result = self._results.popleft()
        started = time.thread_time_ns()
        _, outputs = self._planner.reconcile(result)
        self._charge("reconcile", started)
        self._row_counts.append(len(result.epochs))
        for sequence in (progress.sequence for progress in outputs):
            if len(sequence.token_ids) >= sequence.max_len:
                self._worker.forget(sequence)
                self._num_open -= 1
                started = time.thread_time_ns()
                self._planner.queues.remove(sequence)
                self._charge("turnover", started)

    def _next_sequence(self) -> Sequence:
        """The lengths are those of the `chat` workload."""
        index, self._num_added = self._num_added, self._num_added + 1
        num_prompt_tokens, num_output_tokens = 128 + 389 * index % 897, 64 + 211 * index % 449
        if index < _LIMITS.max_batch_size:
            # The first requests count as partly done, so requests end at a steady rate from the
            # start.
            num_output_tokens = 1 + num_output_tokens * index // _LIMITS.max_batch_size
        adapter = _ADAPTERS[index % len(_ADAPTERS)] if self._adapter_cache else None
        return Sequence(
            self._tokens(num_prompt_tokens),
            num_prompt_tokens,
            num_prompt_tokens + num_output_tokens,
            blocks=SequenceBlocks(adapter_digest=adapter.digest if adapter else ""),
            adapter=adapter,
            share=Share(str(index % self._case.num_tenants)),
        )

    def _tokens(self, count: int) -> "array[int]":
        return array("i", self._random.integers(_VOCAB_SIZE, size=count, dtype=np.int32).tobytes())

    def _charge(self, phase: str, started: int) -> None:
        self._nanoseconds[phase] += time.thread_time_ns() - started


def measure(cases: list[Case]) -> list[Figure]:
    benches = [_PlannerBench(case) for case in cases]
    for bench in benches:
        bench.run(_WARM_UP_STEPS)
        bench.forget_times()
    # A full collection would walk every case's objects, and charge the case that was running.
    gc.collect()
    gc.freeze()
    # The cases alternate, so that a change in the machine's speed affects all of them alike.
    for _, bench in product(range(_NUM_ROUNDS), benches):
        bench.run(_STEPS_PER_ROUND)
    return [bench.figure() for bench in benches]


def _print_table(figures: list[Figure]) -> None:
    cases = ("Case", "Cached blocks", "Rows")
    table = Table(*cases, "Step", "Plan", "Encode", "Reconcile", "Add and remove", box=None)
    for f in figures:
        times = (f.step_us, f.plan_us, f.encode_us, f.reconcile_us, f.turnover_us)
        numbers = (f.num_cached_blocks, f.num_rows, *times)
        table.add_row(f.case, *(f"{n:,.0f}" for n in numbers))
    title = "Mean CPU microseconds a step. Step is plan, encode and reconcile together."
    Console(markup=False, highlight=False, width=120).print(title, table)


def main() -> None:
    names, as_json = read_arguments([case.name for case in CASES])
    figures = measure([case for case in CASES if case.name in names])
    if as_json:
        print(json.dumps([asdict(figure) for figure in figures], indent=2))
    else:
        _print_table(figures)


if __name__ == "__main__":
    main()
