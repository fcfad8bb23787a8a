"""Where requests go, and which scheduler gets which worker."""

import asyncio
import random
from collections import Counter

import pytest
import uvloop

from octavo_api.discovery.adverts import advertised_address, is_reachable
from octavo_api.v1.fleet_pb2 import Advert, WorkerLoad
from scheduler_service.bench.fleet.cases import shared_prefixes
from scheduler_service.bench.fleet.routing_cost import PaperWorker, RouterBench, random_hashes
from scheduler_service.cluster.shares import share_out
from scheduler_service.routing.router import Router


def router_with(num_own, num_remote=0, policy="cache-aware"):
    router, workers = Router(policy), [PaperWorker() for _ in range(num_own + num_remote)]
    for index, worker in enumerate(workers):
        (router.own if index < num_own else router.remote).add(worker)
    return router, workers


def choose(router, hashes=(), adapter="", may_relay=True):
    worker = router.obvious_choice(may_relay) or router.choose(list(hashes), 16, adapter, may_relay)
    worker.num_requests += 1
    return worker


def test_routing_at_least_doubles_the_hit_rate_of_round_robin():
    async def both():
        return await asyncio.gather(
            *(shared_prefixes(p, 300) for p in ("cache-aware", "round-robin"))
        )

    routed, blind = uvloop.run(both())
    assert routed["hit_rate"] > 2 * blind["hit_rate"] > 0


def test_a_burst_stays_together_until_its_worker_is_overloaded():
    router, workers = router_with(4)
    prefix = random_hashes(2000)
    chosen = [choose(router, prefix) for _ in range(9)]
    assert len(set(chosen)) == 1
    for _ in range(191):
        choose(router, prefix).blocks.update(prefix)
    assert max(worker.num_requests for worker in workers) <= 52


def test_an_adapter_draws_requests_among_many_workers():
    router, _ = router_with(256)
    first = choose(router, adapter="a")
    first.adapters.add("a")
    assert {choose(router, adapter="a") for _ in range(5)} == {first}


@pytest.mark.parametrize("policy", ["cache-aware", "round-robin"])
def test_draining_workers_get_nothing(policy):
    router, workers = router_with(32, policy=policy)
    prefix = random_hashes(64)
    choose(router, prefix).blocks.update(prefix)
    spared = next(worker for worker in workers if not worker.blocks)
    for worker in workers:
        worker.is_draining = worker is not spared
    assert {choose(router, prefix) for _ in range(50)} == {spared}


@pytest.mark.parametrize(
    ("num_blocks", "may_relay", "goes"), [(8, True, False), (32, True, True), (32, False, False)]
)
def test_a_peers_worker_must_be_clearly_better(num_blocks, may_relay, goes):
    router, (own, remote) = router_with(1, 1)
    remote.blocks.update(prefix := random_hashes(num_blocks))
    assert choose(router, prefix, may_relay=may_relay) is (remote if goes else own)


def test_few_workers_are_asked_however_many_there_are():
    bench = RouterBench(256)
    before = sum(worker.num_lookups for worker in bench.workers)
    bench.run(100)
    assert sum(worker.num_lookups for worker in bench.workers) - before < 100 * 8


@pytest.mark.parametrize("seed", range(20))
def test_shares_are_even_and_stay_put(seed):
    rng = random.Random(seed)
    names, addresses = "abcd"[: rng.randint(1, 4)], [f"w{n}" for n in range(rng.randint(1, 20))]

    def adverts(owners):
        return [
            Advert(
                name=name,
                usable_workers=addresses,
                workers=[WorkerLoad(address=a) for a in addresses if owners[a] == name],
            )
            for name in rng.sample(names, len(names))
        ]

    held = {address: rng.choice([*names, names[0], None]) for address in addresses}
    owners = share_out(adverts(held), {})
    counts = [Counter(owners.values())[name] for name in names]
    assert sum(counts) == len(addresses) and max(counts) - min(counts) <= 1
    assert share_out(adverts(held), {}) == share_out(adverts(owners), {}) == owners


def test_no_worker_goes_to_a_scheduler_that_cannot_reach_it():
    rich = Advert(name="a", workers=[WorkerLoad(address=address) for address in "wxyz"])
    owners = share_out([rich, Advert(name="b", usable_workers=["x"])], {})
    assert owners == {"w": "a", "x": "b", "y": "a", "z": "a"}


@pytest.mark.parametrize("held", [("", ""), ("wy", "xz")])
def test_each_scheduler_gets_workers_of_both_roles(held):
    roles = {"w": "context", "x": "generation", "y": "context", "z": "generation"}
    adverts = [
        Advert(name=name, usable_workers=list(roles), workers=[WorkerLoad(address=a) for a in own])
        for name, own in zip("ab", held, strict=True)
    ]
    owners = share_out(adverts, roles)
    assert len({(owners[address], role) for address, role in roles.items()}) == 4


def test_advertised_addresses():
    assert advertised_address(None, "10.0.0.1:7") == "10.0.0.1:7"
    given = ["node", "node:8", "fd00::1", "[fd00::1]:8"]
    expected = ["node:7", "node:8", "[fd00::1]:7", "[fd00::1]:8"]
    assert [advertised_address(it, "0.0.0.0:7") for it in given] == expected
    assert is_reachable("10.0.0.1:7", "elsewhere")
    assert not any(is_reachable(it, "elsewhere") for it in ("127.0.0.1:7", "[::1]:7", "unix:/a"))
