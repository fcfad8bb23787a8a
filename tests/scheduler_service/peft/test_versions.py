"""A name's history, rollbacks, traffic splits and audit log."""

import asyncio
import errno
import json
import math
import os
import shutil
from datetime import UTC, datetime

import pytest
from grpc import StatusCode

from octavo_api.v1.adapter_pb2 import LoadAdapterRequest
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.wire.conversation import conversation_key
from scheduler_service.peft.store import audit, name_record
from scheduler_service.peft.store.library import Manager
from tests.scheduler_service.peft.shelf import edit_config, failure


def add_all(shelf, samples, tenants=None):
    return [shelf.add(sample, "a", tenants).digest for sample in samples]


def test_each_rollback_goes_one_version_further_back_on_any_scheduler(open_shelf, samples):
    one, other = open_shelf(), open_shelf()
    first, second, third = add_all(one, samples)
    assert other.history() == [third, second, first]
    assert one.update(rollback={}).digest == other.served() == second
    assert other.update(rollback={}).digest == one.served() == first
    assert "no earlier version" in failure(lambda: one.update(rollback={})).message
    assert one.update(rollback={"digest": third[:7].upper()}).digest == third
    assert one.update(rollback={}).digest == second
    assert one.history() == [third, second, first]
    assert len(one.collected()) == 3


def test_a_rollback_returns_to_what_served_last_and_never_goes_in_a_circle(shelf, samples):
    first, second = add_all(shelf, samples[:2])
    shelf.update(rollback={})
    shelf.add(samples[2])
    assert shelf.update(rollback={}).digest == first
    shelf.add(samples[1])
    shelf.add(samples[0])
    assert shelf.update(rollback={}).digest == second
    assert failure(lambda: shelf.update(rollback={})).code == StatusCode.FAILED_PRECONDITION


def test_a_retried_change_is_made_once(open_shelf, samples):
    one, other = open_shelf(), open_shelf()
    _, second, _ = add_all(one, samples)
    assert [it.update(rollback={}, change_id="x").digest for it in (one, other)] == [second] * 2


def test_a_version_is_named_by_any_unambiguous_prefix_and_an_exact_name_wins(shelf, sample):
    digests = []
    # Some two of seventeen digests start with the same digit.
    while len({digest[0] for digest in digests}) == len(digests):
        edit_config(sample, lora_alpha=len(digests) + 1)
        digests.append(shelf.add(sample).digest)
    first, clash = digests[0], digests[-1][0]
    assert shelf.served(f"a@{first}") == shelf.served(f"a@{first[:9].upper()}") == first
    assert shelf.describe(name=f"a@{first[:9]}")[0].digest == first
    for error in (
        failure(shelf.served, f"a@{clash}"),
        failure(lambda: shelf.update(rollback={"digest": clash})),
    ):
        assert error.code == StatusCode.INVALID_ARGUMENT and digests[-1][:12] in error.message
    for name in ("a@", "a@" + "0" * 20, f"b@{first}", "a@latest"):
        assert failure(shelf.served, name).code == StatusCode.NOT_FOUND
    shelf.add(sample, f"a@{first[:9]}")
    assert shelf.served(f"a@{first[:9]}") == digests[-1]


def test_a_new_owner_never_reaches_an_earlier_owners_weights(shelf, samples):
    reds = shelf.add(samples[0], "a", ["red"]).digest
    blues = shelf.add(samples[1], "a", ["blue"]).digest
    assert shelf.history(tenant="blue") == [blues]
    for tenant in ("blue", "red"):
        assert failure(shelf.served, f"a@{reds}", tenant).code == StatusCode.NOT_FOUND
    for change in ({"rollback": {}}, {"split": {"digest": reds, "percent": 5}}):
        assert "was not added" in failure(lambda it: shelf.update(**it), change).message
    shelf.add(samples[1], "a", ())
    assert failure(lambda: shelf.update(rollback={})).code == StatusCode.FAILED_PRECONDITION
    assert (shelf.served(f"a@{reds}", "red"), shelf.history(tenant="")) == (reds, [blues])


def test_a_rollback_to_a_public_version_leaves_the_name_private(shelf, samples):
    public = shelf.add(samples[0]).digest
    shelf.add(samples[1], "a", ["red"])
    assert shelf.update(rollback={}).tenants == ["red"]
    assert shelf.served("a", "red") == public
    for name in ("a", f"a@{public}"):
        assert failure(shelf.served, name, "blue").code == StatusCode.NOT_FOUND


def test_removing_a_name_removes_its_history(shelf, samples, monkeypatch):
    monkeypatch.setattr(name_record, "GRACE_SECONDS", 0)
    first, _ = add_all(shelf, samples[:2])
    shelf.remove("a")
    new = shelf.add(samples[2])
    assert (shelf.history(), shelf.collected()) == ([new.digest], [new.path])
    assert failure(shelf.served, f"a@{first}").code == StatusCode.NOT_FOUND
    assert failure(lambda: shelf.update(rollback={})).code == StatusCode.FAILED_PRECONDITION


def test_the_quota_takes_the_version_idle_longest_and_rollbacks_pass_over_it(open_shelf, samples):
    size = open_shelf(state=None).add(samples[0]).num_bytes
    shelf = open_shelf(quota=size * 7 // 2)
    first, second, third = add_all(shelf, samples)
    shelf.update(rollback={"digest": first})
    shelf.update(rollback={"digest": third})
    other = shutil.copytree(samples[0], shelf.root.parent / "other")
    edit_config(other, lora_alpha=1)
    shelf.add(other, "b")
    assert shelf.history() == [third, first]
    assert failure(shelf.served, f"a@{second}").code == StatusCode.NOT_FOUND
    assert shelf.update(rollback={}).digest == first


def test_a_full_disk_takes_no_more_history_than_the_upload_needs(shelf, sample, monkeypatch):
    def no_room(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for alpha in range(1, 7):
        edit_config(sample, lora_alpha=alpha)
        shelf.add(sample)
    before = shelf.history()
    monkeypatch.setattr(os, "replace", no_room)
    assert "disk is full" in failure(shelf.add, sample, "b").message
    assert shelf.history() == before[:3]


def test_a_rollback_to_a_damaged_version_is_refused(open_shelf, samples):
    old, new = (open_shelf().add(sample) for sample in samples[:2])
    old.path.write_bytes(b"")
    shelf = open_shelf()
    assert failure(lambda: shelf.update(rollback={})).code == StatusCode.DATA_LOSS
    assert shelf.served() == new.digest


def chat(*turns, system="Be brief."):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    messages.insert(0, {"role": "system", "content": system})
    return GenerateRequest(prompt={"chat": {"messages": messages}})


def test_a_conversation_has_one_key_for_all_its_turns():
    as_parts = chat("")
    for text in "Hi":
        as_parts.prompt.chat.messages[1].parts.add(text=text)
    ids, text = list(range(20)), "long enough " * 6
    conversations = [
        [chat("Hi"), chat("Hi", "Hello", "Bye", system="It is noon."), as_parts],
        [chat("Ho")],
        [GenerateRequest(prompt={"token_ids": {"ids": it}}) for it in (ids, ids + ids)],
        [GenerateRequest(prompt={"text": it}) for it in (text, text + "more")],
        [GenerateRequest(prompt={"text": it}, lora={"conversation_id": "c"}) for it in "xy"],
    ]
    keys = [set(map(conversation_key, turns)) for turns in conversations]
    assert [len(it) for it in keys] == [1] * 5 and len(set().union(*keys)) == 5


def test_a_split_is_steady_and_raising_it_moves_conversations_one_way(open_shelf, samples):
    one, other = open_shelf(), open_shelf()
    stable = one.add(samples[0]).digest
    canary = one.add(samples[1], canary_percent=20).digest

    def on_canary(shelf):
        async def choose(key):
            adapter = await shelf.library.acquire("a", "", "", lambda: key)
            shelf.library.release(adapter)
            return adapter.digest

        async def choose_all():
            return {i for i in range(400) if await choose(b"%d" % i) == canary}

        return asyncio.run(choose_all())

    few = on_canary(one)
    assert 50 < len(few) < 110 and on_canary(other) == few
    info = other.update(split={"percent": 60})
    assert [(it.digest, it.percent) for it in info.versions] == [(canary, 60), (stable, 40)]
    many = on_canary(one)
    assert 205 < len(many) < 275 and few < many
    one.update(split={"percent": 0})
    assert (on_canary(other), other.served(f"a@{canary}")) == (set(), canary)


def test_a_split_ends_by_promotion_rollback_or_a_new_version(no_grace, shelf, samples):
    stable = shelf.add(samples[0]).digest
    canary = shelf.add(samples[1], canary_percent=100).digest
    shelf.add(samples[0])
    assert (shelf.served(), len(shelf.collected())) == (canary, 2)
    assert shelf.acquire("a", "", stable).digest == stable
    assert shelf.update(rollback={}).digest == shelf.served() == stable
    shelf.add(samples[1], canary_percent=1)
    info = shelf.update(promote={})
    assert (info.digest, info.canary_digest) == (canary, "")
    shelf.add(samples[0], canary_percent=100)
    assert shelf.add(samples[2]).digest == shelf.served()


def test_a_rollback_after_a_promotion_returns_to_the_stable_version(shelf, samples):
    stable = shelf.add(samples[0]).digest
    shelf.add(samples[1], canary_percent=5)
    shelf.add(samples[2], canary_percent=5)
    shelf.update(promote={})
    assert shelf.update(rollback={}).digest == stable


def test_splits_that_make_no_sense_change_nothing(shelf, samples):
    assert "is new" in failure(lambda: shelf.add(samples[0], canary_percent=5)).message
    digest = shelf.add(samples[0], "a", ["red"]).digest
    for phrase, call in {
        "needs others": lambda: shelf.add(samples[0], canary_percent=5),
        "owners": lambda: shelf.add(samples[1], "a", (), canary_percent=5),
        "not 101": lambda: shelf.add(samples[1], canary_percent=101),
        "not nan": lambda: shelf.update(split={"percent": math.nan}),
        "no canary": lambda: shelf.update(promote={}),
        "no digest": lambda: shelf.update(split={"digest": "xyz", "percent": 5}),
        "must be set": lambda: shelf.update(),
        "no adapter": lambda: shelf.update("b", rollback={}),
    }.items():
        assert phrase in failure(call).message
    assert (shelf.history(), len(shelf.audit())) == ([digest], 1)


def test_a_restart_undoes_no_rollback_or_split_of_a_folders_adapter(open_shelf, samples, tmp_path):
    def restart(sample):
        shutil.copytree(sample, tmp_path / "dir" / "a", dirs_exist_ok=True)
        (shelf := open_shelf()).add_folder(tmp_path / "dir")
        return shelf

    first = restart(samples[0]).served()
    canary = restart(samples[1]).add(samples[2], canary_percent=100).digest
    shelf = restart(samples[1])
    assert shelf.served() == canary
    shelf.update(rollback={"digest": first})
    assert restart(samples[1]).served() == first


def test_every_change_has_an_audit_line_and_nothing_else_does(shelf, samples, caplog):
    caplog.set_level("INFO", audit.logger.name)
    start, ann = datetime.now(UTC).replace(microsecond=0), Manager("ann\n")
    first = shelf.add(samples[0], manager=ann).digest
    shelf.add(samples[0], manager=ann)
    second = shelf.add(samples[1], manager=ann, canary_percent=5).digest
    for change in ({"split": {"percent": 50}}, {"promote": {}}, {"rollback": {}}):
        shelf.update(manager=ann, **change)
    shelf.add(samples[0], "a", ["red"], manager=ann)
    shelf.remove("a", ann)
    lines = shelf.audit()
    actions = ["add", "add", "split", "promote", "rollback", "add", "remove"]
    assert (
        [it["action"] for it in lines] == [it.fields["action"] for it in caplog.records] == actions
    )
    assert {(it["who"], it["adapter"]) for it in lines} == {("ann\n", "a")}
    assert all(start <= datetime.fromisoformat(it["time"]) <= datetime.now(UTC) for it in lines)
    assert [it["before"] for it in lines] == [None] + [it["after"] for it in lines[:-1]]
    state = {"digest": first, "tenants": [], "canary_digest": second, "canary_percent": 50}
    assert (lines[2]["after"], lines[-1]["after"]) == (state, None)


def test_a_change_that_fails_leaves_no_audit_line_and_a_full_log_is_rotated(
    shelf, samples, monkeypatch
):
    def fail(*arguments):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    add_all(shelf, samples[:2])
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail)
        failure(lambda: shelf.update(rollback={}))
    before = shelf.audit()
    monkeypatch.setattr(audit, "MAX_AUDIT_BYTES", 1)
    shelf.update(rollback={})
    rotated = (shelf.root / "audit.jsonl.1").read_text().splitlines()
    assert list(map(json.loads, rotated)) == before and (len(before), len(shelf.audit())) == (2, 1)


@pytest.mark.parametrize("path", ["../out", "{tmp}/out", "link", "{tmp}/absent", "{tmp}/dir2/in"])
def test_only_folders_inside_the_adapter_dir_are_loaded(path, shelf, samples, tmp_path):
    def load(path):
        request = LoadAdapterRequest(name="a", path=path.format(tmp=tmp_path))
        return asyncio.run(shelf.library.load(request, tmp_path / "dir", Manager()))

    for folder in ("dir/in", "dir2/in", "out"):
        shutil.copytree(samples[0], tmp_path / folder)
    (tmp_path / "dir" / "link").symlink_to(tmp_path / "out")
    assert failure(load, path).code == StatusCode.PERMISSION_DENIED
    assert shelf.names() == []
    assert load("in/").adapter == load("{tmp}/dir/in").adapter
