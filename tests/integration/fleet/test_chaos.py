"""No stream is lost, whatever dies. CHAOS_FAULTS=100 or SOAK_MINUTES=30 gives the long runs."""

import itertools
import os
import time
from collections import Counter, defaultdict
from random import Random

import numpy as np
import psutil
import pytest

from octavo import Client
from tests.support.chaos import PROBE_TENANT, Fleet, Load
from tests.support.programs import child_services
from tests.support.usage import counts_of

FAULTS = [
    Fleet.break_transfer,
    Fleet.kill_worker,
    Fleet.freeze_worker,
    Fleet.kill_engine,
    Fleet.kill_scheduler,
    Fleet.empty_redis,
]
NUM_FAULTS = int(os.environ.get("CHAOS_FAULTS", 0))
SOAK_SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", 0))
# docs/usage.md promises that a killed scheduler loses no more usage than that of this long.
LOST_SECONDS = 3


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path) as fleet:
        yield fleet.start()
        assert not any("Traceback" in program.output for program in fleet.programs)


@pytest.mark.timeout(600 + 120 * NUM_FAULTS)
def test_every_answer_equals_an_undisturbed_one_and_counts_once(fleet):
    random = Random(0)
    faults = [*FAULTS, Fleet.restart_one_of_each]
    if NUM_FAULTS:
        # A rolling restart is five faults' work.
        kinds = [*FAULTS, Fleet.freeze_engine, Fleet.restart_everything]
        faults = random.choices(kinds, (4, 5, 5, 5, 5, 4, 2, 1), k=NUM_FAULTS)
    with Load(fleet.addresses, lambda: fleet.is_starting) as load:
        for fault in faults:
            load.wait_for_more(3)
            fault(fleet, random)
            fleet.wait_until_whole()
        load.wait_for_more(6)
    assert not load.problems
    print(load.num_done, "answers under", dict(Counter(fault.__name__ for fault in faults)))
    assert_usage_matches(fleet, load)


def assert_usage_matches(fleet, load):
    received, at_risk = (defaultdict(lambda: np.zeros(4, int)) for _ in range(2))
    for end_time, account, counts in load.answers:
        received[account] += counts
        # A client may read an answer a little after its scheduler has died.
        if any(-1 < kill_time - end_time < LOST_SECONDS for kill_time in fleet.kill_times):
            at_risk[account] += counts
    # A scheduler writes what it holds before it answers, so the second answer has everything.
    for address in fleet.addresses:
        with Client(address) as client:
            rows = [row for row in client.usage() if row.tenant != PROBE_TENANT]
    recorded = {(row.tenant, row.adapter): np.array(counts_of(row)) for row in rows}
    print("received", sum(received.values()), "recorded", sum(recorded.values()))
    assert recorded.keys() == received.keys()
    for account, counts in received.items():
        assert (recorded[account] <= counts).all(), account
        # A resumed stream's cached tokens may be those of its first scheduler, which are fewer.
        assert np.delete(recorded[account] >= counts - at_risk[account], 2).all(), account


@pytest.mark.skipif(not SOAK_SECONDS, reason="needs SOAK_MINUTES")
@pytest.mark.timeout(2 * SOAK_SECONDS + 300)
def test_memory_descriptors_and_disk_stay_flat(fleet):
    def measure():
        processes = [psutil.Process(it.process.pid) for it in (*fleet.schedulers, *fleet.workers)]
        for scheduler in fleet.schedulers:
            processes += child_services(scheduler.process.pid, "scheduler_service.processes")
        files = [path for path in (fleet.folder / "state").rglob("*") if path.is_file()]
        return {
            "MiB": [process.memory_info().rss >> 20 for process in processes],
            "descriptors": [process.num_fds() for process in processes],
            "disk KiB": [sum(path.stat().st_size for path in files) >> 10],
            "Redis KiB": [fleet.redis.client.info()["used_memory"] >> 10],
        }

    weights = fleet.folder / "adapter1" / "adapter_model.safetensors"
    started, samples = time.monotonic(), []
    with Load(fleet.addresses, lambda: True) as load, Client(fleet.addresses) as client:
        for number in itertools.count():
            # A new version each time, by its last value.
            weights.write_bytes(
                weights.read_bytes()[:-4] + (number + (1 << 29)).to_bytes(4, "little")
            )
            name = f"churned-{number % 20}"
            client.add_adapter(name, weights.parent)
            schema = {"properties": {f"field{number}": {"type": "string"}}, "type": "object"}
            client.generate([5], adapter=name, json_schema=schema, max_tokens=8, tenant=str(number))
            stream = client.stream([5], adapter=name, ignore_eos=True)
            next(stream)
            stream.close()
            if number % 7 == 0:
                client.remove_adapter(name)
            assert not load.problems
            time.sleep(0.25)
            if time.monotonic() - started > (len(samples) + 1) * SOAK_SECONDS / 6:
                samples.append(measure())
                print(f"{number} rounds, {load.num_done} answers: {samples[-1]}", flush=True)
                if len(samples) == 6:
                    break
    # Caches fill in the first third.
    slack = {"MiB": 16, "descriptors": 8, "disk KiB": 1024, "Redis KiB": 2048}
    for kind, most in slack.items():
        for early, late in zip(samples[1][kind], samples[-1][kind], strict=True):
            assert late <= early + most, kind
