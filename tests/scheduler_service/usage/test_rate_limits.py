"""Requests and tokens a minute, on a clock that the test moves."""

from types import SimpleNamespace

from octavo_api.auth.key_files import TenantRules
from octavo_api.errors import OctavoError
from octavo_api.v1.request_pb2 import GenerateRequest
from scheduler_service.usage.rate_limits import RateLimiter


def limited(**limits):
    world = SimpleNamespace(now=0.0, rules=TenantRules(**limits))
    world.limiter = RateLimiter(lambda _: world.rules, lambda: world.now)
    return world


def wait_of(world, **fields):
    """Returns 0 if a request is admitted, and otherwise the seconds that it is told to wait."""
    try:
        world.limiter.admit(GenerateRequest(**fields))
    except OctavoError as error:
        return error.rate_limits.retry_seconds
    return 0


def test_a_minutes_requests_may_come_at_once_and_refusals_cost_nothing():
    world = limited(max_requests_per_minute=3)
    world.now = 1000
    assert [wait_of(world) for _ in range(5)] == [0, 0, 0, 20, 20]
    assert not wait_of(world, tenant="another")
    world.now += 20
    assert [wait_of(world) for _ in range(2)] == [0, 20]


def test_tokens_beyond_the_allowance_are_a_debt():
    world = limited(max_tokens_per_minute=60)
    world.limiter.spend("", 179)
    assert wait_of(world) == 120
    world.now = 120
    assert not wait_of(world)


def test_a_resume_may_borrow_one_minutes_allowance():
    world, resume = limited(max_requests_per_minute=2), {"origin": {}}
    assert [bool(wait_of(world)) for _ in range(3)] == [False, False, True]
    assert [bool(wait_of(world, resume=resume)) for _ in range(3)] == [False, False, True]


def test_a_batch_is_admitted_or_refused_as_one():
    world = limited(max_requests_per_minute=1)
    assert not any(wait_of(world, batch_id="first") for _ in range(5))
    assert wait_of(world, batch_id="second")
    world.now = 60
    assert wait_of(world, batch_id="second") and not wait_of(world, batch_id="third")


def test_an_edited_limit_applies_at_once():
    world = limited(max_requests_per_minute=1)
    assert not wait_of(world) and wait_of(world)
    world.rules = TenantRules(max_requests_per_minute=2)
    assert not wait_of(world) and wait_of(world)
    world.rules = TenantRules()
    assert not wait_of(world)
