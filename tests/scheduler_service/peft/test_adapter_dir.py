"""What a restart with --adapter-dir does to the names that the API has also touched."""

import errno
import os
import shutil
import time

import pytest

from octavo.client.adapter_files import open_upload
from scheduler_service.peft.formats.stored_file import StoredFile
from tests.scheduler_service.peft.shelf import edit_config, wait_until


@pytest.fixture
def folder(samples, tmp_path):
    for name in ("gone", "ok"):
        shutil.copytree(samples[0], tmp_path / "ad" / name)
    return tmp_path / "ad"


@pytest.fixture
def restart(open_shelf, folder):
    def start():
        shelf = open_shelf()
        shelf.add_folder(folder)
        return shelf

    return start


def deploy_again(folder):
    """Gives every file a new inode and new times, as a fresh checkout or image does."""
    folder.rename(old := folder.with_name("old"))
    shutil.copytree(old, folder, copy_function=shutil.copy)
    shutil.rmtree(old)


def test_what_the_api_did_stands_until_the_contents_change(no_grace, restart, folder, samples):
    shelf = restart()
    shelf.add(samples[0], "gone", ["acme"])
    shelf.remove("gone")
    swapped = shelf.add(samples[1], "ok")
    for _ in range(2):
        shelf = restart()
        assert (shelf.names(), shelf.acquire("ok")) == (["ok"], swapped)
        deploy_again(folder)
    for name in ("gone", "ok"):
        edit_config(folder / name, lora_alpha=16)
    shelf = restart()
    assert shelf.owners() == {"gone": ["acme"], "ok": []}
    assert shelf.acquire("ok") == shelf.acquire("gone", "acme") != swapped


def test_a_removal_on_a_full_disk_stands_too(restart, monkeypatch):
    def no_room(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    shelf = restart()
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", no_room)
        shelf.remove("gone")
    assert restart().names() == ["ok"]


def test_a_folder_seen_for_the_first_time_yields_only_to_a_later_upload(
    restart, shelf, folder, samples
):
    added = [shelf.add(samples[1], name, ["acme"]) for name in ("gone", "ok")]
    config, uploaded_at = folder / "gone" / "adapter_config.json", time.time()
    wait_until(lambda: config.touch() or config.stat().st_ctime > uploaded_at)
    for _ in range(2):
        shelf = restart()
        assert shelf.owners() == {"gone": ["acme"], "ok": ["acme"]}
        assert shelf.acquire("ok", "acme") == added[1] != shelf.acquire("gone", "acme")
        deploy_again(folder)


def test_a_removal_while_another_scheduler_converts_stands(restart, folder, monkeypatch):
    other, write = restart(), StoredFile.write
    shutil.rmtree(folder / "ok")
    deploy_again(folder)

    def remove_meanwhile(stored, path):
        other.remove("gone")
        return write(stored, path)

    monkeypatch.setattr(StoredFile, "write", remove_meanwhile)
    assert restart().names() == ["ok"]


def test_a_folder_states_its_owners(restart, folder, samples):
    owners = folder / "ok" / "owners.toml"
    owners.write_text('tenants = ["initech", "acme"]  # ours', "utf-16")
    assert restart().owners() == {"gone": [], "ok": ["acme", "initech"]}
    restart().add(samples[0], "ok", ["red"])
    assert restart().owners()["ok"] == ["red"]
    owners.write_text('tenants = "acme"')
    assert restart().owners()["ok"] == ["acme"]
    owners.unlink()
    assert restart().owners()["ok"] == ["acme"]
    owners.write_text("public = true")
    assert restart().owners()["ok"] == []


@pytest.mark.parametrize(
    "text",
    [
        "",
        "acme",
        "tenants = []",
        "tenants = [7]",
        'tenants = ["nobody"]',
        'tenant = ["acme"]',
        "public = false",
        'public = "false"',
        'public = true\ntenants = ["acme"]',
    ],
)
def test_a_folder_whose_owners_are_unclear_is_not_served(text, restart, folder, caplog):
    (folder / "ok" / "owners.toml").write_text(text)
    assert restart().names() == ["gone"]
    assert f"Skipping the adapter in {folder / 'ok'}" in caplog.text


def test_an_upload_sends_its_folders_owners_unless_others_are_given(sample):
    def audience(*arguments):
        with open_upload("a", sample, *arguments) as messages:
            first = next(messages)
        return first.tenants, first.is_public

    assert audience() == ([], False)
    (sample / "owners.toml").write_text('tenants = ["acme"]')
    assert audience() == (["acme"], False)
    assert audience(["red"]) == (["red"], False)
    assert audience((), True) == ([], True)
