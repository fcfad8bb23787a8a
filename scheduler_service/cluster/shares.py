"""Divides workers among schedulers. Each scheduler gets the same result from the same adverts."""

from collections.abc import Mapping, Sequence

from octavo_api.v1.fleet_pb2 import Advert


def share_out(schedulers: Sequence[Advert], roles: Mapping[str, str]) -> dict[str, str]:
    """Maps each worker's address to the name of the scheduler that should lease it.

    KV moves only among one scheduler's workers, so each role is divided separately. A worker that
    is not in `roles` counts as "both".
    """
    schedulers = sorted(schedulers, key=lambda advert: advert.name)
    owners: dict[str, str] = {}
    for role in {"both", *roles.values()}:
        usable = {
            advert.name: {a for a in advert.usable_workers if roles.get(a, "both") == role}
            for advert in schedulers
        }
        held = {
            worker.address: advert.name
            for advert in schedulers
            for worker in advert.workers
            if roles.get(worker.address, "both") == role
        }
        owners |= _even_out(usable, held)
    return owners


def _even_out(usable: dict[str, set[str]], held: dict[str, str]) -> dict[str, str]:
    """Balances the counts of workers with few moves, because a move empties a prefix cache."""
    owners = dict(held)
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
    # Each move narrows a gap, so the loop ends. Workers that nobody holds come last, and move
    # first.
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
