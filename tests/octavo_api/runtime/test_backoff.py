"""The pauses between retries."""

from types import SimpleNamespace

import pytest

from octavo_api.runtime import backoff
from octavo_api.runtime.backoff import Backoff


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(backoff, "time", clock)
    return clock


def test_pauses_double_up_to_the_limit_and_start_again_after_a_long_attempt(clock):
    pauses = Backoff(1, 5)
    for attempt_seconds, longest in [(0, 1), (0, 2), (0, 4), (4, 5), (0, 5), (6, 1), (0, 2)]:
        clock.now += attempt_seconds
        pause = pauses.next_pause()
        assert longest / 2 <= pause <= longest
        clock.now += pause


def test_callers_that_failed_together_retry_apart():
    assert len({Backoff(1, 5).next_pause() for _ in range(20)}) == 20
