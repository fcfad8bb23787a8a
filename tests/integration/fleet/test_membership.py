"""Workers and schedulers that come and go."""

import signal

import pytest

from octavo.cli.status import status
from tests.support.fleets import SimulatedFleet, expected_tokens
from tests.support.serving import wait_for


@pytest.fixture
def fleet(tmp_path):
    with SimulatedFleet(tmp_path) as fleet:
        yield fleet


def assert_serves(scheduler):
    completion = scheduler.client.generate([5, 6], max_tokens=4)
    assert list(completion.token_ids) == expected_tokens([5, 6], 4)


def test_schedulers_share_the_workers_and_outlive_redis_and_each_other(fleet):
    workers = [fleet.add_worker() for _ in range(4)]
    first = fleet.add_scheduler()
    wait_for(lambda: len(first.held()) == 4, "the first scheduler to take all")
    second = fleet.add_scheduler()
    wait_for(lambda: len(first.held()) == len(second.held()) == 2, "an even split")
    assert sum(worker.num_leases for worker in workers) == 6
    theirs = second.held()

    def named():
        return {w.address for w in first.client.status().workers if w.holder == second.address}

    wait_for(lambda: named() == theirs, "the status to name the holder")

    fleet.redis.freeze()
    assert_serves(first)
    fleet.redis.stop()
    first.program.wait_for_line("cannot advertise")
    assert_serves(second)
    fleet.redis.start()
    first.program.wait_for_line("advertising in")
    assert sum(worker.num_leases for worker in workers) == 6

    fleet.redis.stop()
    second.program.process.kill()
    wait_for(lambda: len(first.held()) == 4, "the survivor to take all, without Redis")
    assert_serves(first)


def test_a_scheduler_whose_main_process_freezes_loses_its_workers(fleet, monkeypatch):
    monkeypatch.setattr("scheduler_service.bench.fleet.worker._TTL_SECONDS", 2.0)
    fleet.add_worker()
    schedulers = [fleet.add_scheduler() for _ in range(2)]
    (frozen,) = wait_for(lambda: [it for it in schedulers if it.held()], "a lease")
    (other,) = (it for it in schedulers if it is not frozen)
    frozen.program.process.send_signal(signal.SIGSTOP)
    try:
        wait_for(other.held, "the other scheduler to take the worker")
        assert_serves(other)
    finally:
        frozen.program.process.send_signal(signal.SIGCONT)
    frozen.program.wait_for_line("lost worker")
    frozen.wait_for_peer_workers(1)
    assert_serves(frozen)


def test_strangers_are_named_and_never_used_and_a_worker_that_left_is_forgotten(fleet, capsys):
    stayer, leaver = fleet.add_worker(), fleet.add_worker()
    strangers = {
        "weights": fleet.add_worker(model_digest=b"other"),
        "tokenizer": fleet.add_worker(tokenizer_digest=b"other"),
        "protocol version 99": fleet.add_worker(protocol_version=99),
        "block size 32, not 16": fleet.add_worker(tokens_per_block=32),
    }
    foreign = fleet.add_scheduler(worker_address=[strangers["weights"].address])
    scheduler = fleet.add_scheduler(worker_address=[stayer.address])
    wait_for(lambda: len(scheduler.held()) == 2, "the workers that match")
    fleet.stop_worker(leaver)

    for difference, worker in strangers.items():
        assert difference in scheduler.program.wait_for_line(f"worker {worker.address}: its ")
    assert "weights" in scheduler.program.wait_for_line(f"{foreign.address} is no peer")
    scheduler.program.wait_for_line(f"worker {leaver.address} has left")
    assert scheduler.held() == {stayer.address}
    assert foreign.held() == {strangers["weights"].address}
    assert [worker.num_leases for worker in strangers.values()] == [1, 0, 0, 0]
    assert_serves(scheduler)
    status(server=scheduler.address)
    shown = capsys.readouterr().out
    assert all(difference in shown for difference in strangers)
    assert f"Scheduler {foreign.address}: its model" in shown
    assert leaver.address not in shown
