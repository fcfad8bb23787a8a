"""Which scheduler should hold which worker. Each works it out alike, from the same adverts."""

from collections.abc import Sequence

from octavo_api.v1.fleet_pb2 import Advert


def share_out(schedulers: Sequence[Advert]) -> dict[str, str]:
    """From each worker's address to a scheduler's name. A move empties a cache, so few are made."""
    schedulers = sorted(schedulers, key=lambda advert: advert.name)
    usable = {advert.name: set(advert.usable_workers) for advert in schedulers}
    owners = {worker.address: advert.name for advert in schedulers for worker in advert.workers}
    counts = dict.fromkeys(usable, 0)
    for name in owners.values():
        counts[name] += 1

    def poorest(address: str) -> str | None:
        able = (name for name in usable if address in usable[name])
        return min(able, key=counts.__getitem__, default=None)

    for address in sorted(set().union(*usable.values()) - owners.keys()):
        if taker := poorest(address):
            owners[address] = taker
            counts[taker] += 1
    # Each move narrows a gap, so this ends. Those that nobody holds come last, and move first.
    has_moved = True
    while has_moved:
        has_moved = False
        for address in reversed(owners):
            giver, taker = owners[address], poorest(address)
            if taker and counts[giver] > counts[taker] + 1:
                owners[address], has_moved = taker, True
                counts[giver] -= 1
                counts[taker] += 1
    return owners
