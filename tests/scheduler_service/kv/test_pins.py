"""No tenant's pins use up the room for the other tenants' pins."""

from scheduler_service.kv.pins import Pins
from tests.scheduler_service.kv.test_block_pool import cache, make_pool


def make_pins(share):
    pool = make_pool(160)
    return Pins([pool], share), cache(pool, [bytes([index]) for index in range(160)])


def test_a_tenant_that_has_pinned_its_whole_share_leaves_room_for_another():
    pins, blocks = make_pins(0.25)
    for _ in range(2):
        first = pins.add("greedy", [blocks[:40]], 1)
        assert first and not pins.add("greedy", [blocks[40:41]], 1)
        assert pins.add("other", [blocks[40:50]], 1) and not pins.add("other", [blocks[50:51]], 1)
        pins.refresh(1)
        assert not pins.num_blocks


def test_a_public_prefix_counts_once_however_many_tenants_pin_it():
    pins, blocks = make_pins(0.25)
    assert all(pins.add(f"tenant {index}", [blocks[:40]], 1) for index in range(20))
    assert pins.num_blocks == 40


def test_all_pins_together_leave_a_tenth_of_the_pool():
    pins, blocks = make_pins(0.9)
    assert pins.add("greedy", [blocks[:140]], 1) and pins.add("other", [blocks[140:144]], 1)
    assert not pins.add("other", [blocks[144:145]], 1)


def test_a_tenant_that_has_the_most_pins_allowed_leaves_room_for_another():
    pins, blocks = make_pins(0.25)
    assert sum(bool(pins.add("greedy", [blocks[:1]], 1)) for _ in range(16_385)) == 16_384
    assert pins.add("other", [blocks[1:2]], 1)
