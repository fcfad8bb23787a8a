"""Metrics by tenant and adapter."""

from scheduler_service.telemetry.usage_metrics import IDLE_SECONDS, MAX_PAIRS, UsageMetrics
from scheduler_service.usage.accounting import Counts


def test_the_series_are_bounded_and_idle_ones_make_room():
    now = 0
    metrics = UsageMetrics(lambda: now)

    def requests():
        return {it.labels["tenant"]: it.value for it in next(metrics.collect()).samples}

    for number in range(3 * MAX_PAIRS):
        metrics.add(str(number), "", Counts(1))
    assert len(requests()) == MAX_PAIRS + 1 and requests()["(other)"] == 2 * MAX_PAIRS
    now = IDLE_SECONDS + 1
    for tenant in ("0", "new"):
        metrics.add(tenant, "", Counts(1))
    assert len(requests()) == MAX_PAIRS + 1 and (requests()["0"], requests()["new"]) == (2, 1)
