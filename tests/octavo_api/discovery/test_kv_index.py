import pytest

from octavo import KvEventError, KvIndex
from octavo_api.v1 import kv_pb2 as pb
from tests.support.kv_batches import batch, letters, removed, snapshot, stored


def index_of(*batches):
    index = KvIndex()
    for each in batches:
        index.apply(each)
    return index


def test_changes_follow_a_snapshot_and_the_next_replaces_it():
    index = index_of(snapshot(stored("ab"), ends_snapshot=False))
    assert index.workers == {}
    index.apply(batch(stored("c"), snapshot_part=1, ends_snapshot=True, next_event_id=7))
    update = pb.KvUpdate(hash=b"a", cache_level=1, priority=80)
    index.apply(batch(removed("b", 7), pb.KvEvent(event_id=8, updated={"updates": [update]})))
    assert letters(index) == "ac"
    block = index.workers["w"].blocks[0, b"a"]
    assert (block.cache_level, block.priority, block.num_tokens) == (1, 80, 4)
    index.apply(snapshot(stored("z"), epoch=6))
    assert letters(index) == "z"
    index.apply(batch(is_closed=True, epoch=6))
    assert index.workers == {}


@pytest.mark.parametrize(
    ("batches", "problem"),
    [
        ([batch(stored("b", 2))], "event 1 is missing"),
        ([batch(next_event_id=3)], "event 1 is missing"),
        ([batch(stored("b", 1), epoch=6)], "snapshot of epoch 6"),
        ([batch(removed("b", 1))], "not cached"),
        ([batch(format_version=2)], "version 2"),
        ([batch(snapshot_part=1)], "first part"),
        ([snapshot(ends_snapshot=False), batch(snapshot_part=2)], "part 1"),
        ([snapshot(ends_snapshot=False), batch(stored("b", 1))], "last part"),
    ],
)
def test_a_break_loses_the_worker_until_its_next_snapshot(batches, problem):
    index = index_of(snapshot(stored("a")), snapshot(stored("x"), worker="other"), *batches[:-1])
    with pytest.raises(KvEventError, match=problem):
        index.apply(batches[-1])
    assert list(index.workers) == ["other"]
    index.apply(snapshot(stored("ab"), epoch=6))
    assert letters(index) == "ab"


@pytest.mark.parametrize("old", [snapshot(epoch=4), batch(is_closed=True, epoch=4)])
def test_an_old_epoch_changes_nothing(old):
    index = index_of(snapshot(stored("a")))
    with pytest.raises(KvEventError, match="older"):
        index.apply(old)
    assert letters(index) == "a"


@pytest.mark.parametrize(
    ("full", "windowed", "window_tokens", "sink_tokens", "num_blocks"),
    [
        ("abcdef", "abcdef", 5, 0, 6),
        ("abdef", "abcdef", 5, 0, 2),
        ("abcdef", "f", 5, 0, 6),
        ("abcdef", "f", 6, 0, 0),
        ("abcdef", "bcf", 6, 0, 3),
        ("abcde", "bcef", 6, 0, 3),
        ("abcdef", "af", 5, 4, 6),
        ("abcdef", "af", 5, 5, 1),
        ("abcdef", "bcdef", 100, 0, 0),
    ],
)
def test_a_hit_needs_what_each_group_attends_to(
    full, windowed, window_tokens, sink_tokens, num_blocks
):
    groups = [{}, {"window_tokens": window_tokens, "sink_tokens": sink_tokens}]
    index = index_of(snapshot(stored(full), stored(windowed, group=1), groups=groups))
    hashes = [letter.encode() for letter in "abcdef"]
    assert index.cached_tokens("w", hashes) == 4 * num_blocks
    assert index.cached_tokens("unknown", hashes) == 0
