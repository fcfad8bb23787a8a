"""No tenant can use up a quota for the others, and together they stay within its bound."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo_api.errors import OctavoError
from octavo_api.runtime.quota import TenantQuota
from scheduler_service.output.logits import Backlog, LogitsQueue

LIMIT = 1200


def fill(quota, tenant):
    while quota.has_room(tenant, 1):
        quota.add(tenant, 1)
    return quota.held_by(tenant)


def test_a_lone_tenant_gets_the_whole_limit_and_each_later_one_still_gets_some():
    quota = TenantQuota(LIMIT)
    assert [fill(quota, tenant) for tenant in "abcd"] == [1200, 300, 75, 18]


def test_busy_tenants_settle_at_equal_shares_as_their_requests_end():
    quota = TenantQuota(LIMIT)
    for _ in range(100):
        for tenant in "abc":
            quota.add(tenant, -(quota.held_by(tenant) // 10))
            fill(quota, tenant)
    assert all(abs(quota.held_by(tenant) - 480) < 10 for tenant in "abc")


@settings(database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, LIMIT)), max_size=200))
def test_the_total_is_bounded_however_many_tenants_ask(asks):
    quota = TenantQuota(LIMIT)
    for tenant, amount in asks:
        if quota.has_room(str(tenant), amount):
            quota.add(str(tenant), amount)
        assert quota.total < LIMIT * 4 / 3


def test_one_tenants_unread_logits_leave_room_for_anothers():
    backlog = Backlog(100)
    greedy, other = (LogitsQueue(backlog.of_tenant(name), width=5) for name in ("greedy", "other"))
    greedy.reserve(100)
    with pytest.raises(OctavoError, match="max_unread_logits_bytes"):
        greedy.reserve(20)
    other.reserve(20)
    greedy.close()
    assert backlog.quota.total == 20
