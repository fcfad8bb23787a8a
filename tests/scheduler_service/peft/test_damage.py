"""A store that is damaged or deleted under its scheduler loses nothing more, and shows nothing."""

import shutil
import stat

import pytest
from grpc import StatusCode

from scheduler_service.peft.store.name_record import NameRecord
from tests.scheduler_service.peft.shelf import edit_config, failure

DAMAGE = {
    "three bytes cut": lambda data: data[:-3],
    "emptied": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "deleted": lambda data: None,
    "owners dropped": lambda data: data.replace(b'["acme"]', b"[]"),
}


@pytest.fixture
def folder(samples, tmp_path):
    return shutil.copytree(samples[0], tmp_path / "ad" / "a").parent


def cut(path):
    path.write_bytes(path.read_bytes()[:-3])


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_record_is_data_loss_and_nothing_is_collected_or_widened(
    damage, no_grace, open_shelf, folder, samples
):
    first = open_shelf()
    first.add_folder(folder)
    private, other = first.add(samples[1], "a", ["acme"]), first.add(samples[2], "b")
    first.library.close()
    sound = first.record("a").read_bytes()
    if (damaged := damage(sound)) is None:
        first.record("a").unlink()
    else:
        first.record("a").write_bytes(damaged)

    shelf = open_shelf()
    assert shelf.add_folder(folder) == []
    for error in (
        *(failure(shelf.acquire, "a", tenant) for tenant in ("acme", "initech", "")),
        failure(shelf.add, samples[0], "a"),
        failure(shelf.add, samples[0], "a", None, "initech"),
    ):
        assert error.code == StatusCode.DATA_LOSS
    assert "damaged" in shelf.describe(name="a")[0].problem
    assert (shelf.names("acme"), shelf.describe(name="a", tenant="acme")) == (["b"], [])
    assert shelf.acquire("b") == other
    assert private.path in shelf.collected()

    shelf.record("a").write_bytes(sound)
    assert shelf.acquire("a", "acme") == private


def test_no_flipped_bit_changes_what_a_record_says(shelf, samples):
    for sample in samples[:2]:
        shelf.add(sample, "a", ["acme"])
    data = shelf.record("a").read_bytes()
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        try:
            record = NameRecord.decode(bytes(flipped))
        except ValueError:
            continue
        # The last digit of a time can change without changing the float.
        assert record == NameRecord.decode(data)


def test_the_quota_takes_no_version_while_a_record_is_damaged(open_shelf, samples):
    adapter = open_shelf().add(samples[0])
    shelf = open_shelf(quota=adapter.num_bytes * 3 // 2)
    cut(shelf.record("a"))
    assert shelf.names() == ["a"]
    assert "record is damaged" in failure(shelf.add, samples[1], "b").message
    assert adapter.path.exists()


def test_no_version_is_collected_while_the_folder_of_names_is_missing(shelf, samples, tmp_path):
    adapter = shelf.add(samples[0])
    (shelf.root / "names").rename(tmp_path / "names")
    assert shelf.collected() == [adapter.path]
    shelf.add(samples[1], "b")
    assert adapter.path in shelf.collected()


def test_a_lost_record_is_noticed_in_a_store_that_had_no_index(no_grace, open_shelf, sample):
    adapter = (first := open_shelf()).add(sample)
    first.library.close()
    shutil.rmtree(first.root / "index")
    shelf = open_shelf()
    shelf.record("a").unlink()
    assert (shelf.names(), shelf.collected()) == (["a"], [adapter.path])
    shelf.remove("a")
    assert (shelf.names(), shelf.collected()) == ([], [])


def test_stating_the_owners_repairs_a_name_and_collection_resumes(open_shelf, folder, samples):
    first = open_shelf()
    first.add_folder(folder)
    first.library.close()
    cut(first.record("a"))
    shelf = open_shelf()
    repaired = shelf.add(samples[1], "a", ["acme"])
    shelf.add_folder(folder)
    assert (shelf.owners(), shelf.collected()) == ({"a": ["acme"]}, [repaired.path])


def test_a_removed_damaged_name_comes_back_only_with_stated_owners(no_grace, open_shelf, folder):
    def owners_after_restart():
        shelf = open_shelf()
        shelf.add_folder(folder)
        return shelf.owners()

    shelf = open_shelf()
    shelf.add(folder / "a", "a", ["acme"])
    cut(shelf.record("a"))
    shelf.remove("a")
    assert owners_after_restart() == {}
    edit_config(folder / "a", lora_alpha=16)
    assert owners_after_restart() == {}
    (folder / "a" / "owners.toml").write_text('tenants = ["acme"]')
    assert owners_after_restart() == {"a": ["acme"]}


def test_new_and_existing_stores_are_closed_to_other_users(open_shelf, shelf, sample):
    shelf.add(sample)
    assert stat.S_IMODE(shelf.root.stat().st_mode) == 0o700
    shelf.root.chmod(0o755)
    assert stat.S_IMODE(open_shelf().root.stat().st_mode) == 0o700


@pytest.mark.parametrize("deleted", ["..", "uploads", "versions", "names", "holds"])
def test_registration_goes_on_after_the_state_folder_is_deleted(
    deleted, no_grace, open_shelf, samples
):
    shelf, other = open_shelf(), open_shelf()
    shelf.add(samples[0])
    path = (shelf.root / deleted).resolve()
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    added = shelf.add(samples[1], "b", ["acme"])
    assert shelf.acquire("b", "acme") == added
    # The hold is on the new store's file, where other schedulers can see it.
    other.remove("b")
    assert added.path in other.collected()
    assert "llama" in (shelf.root / "MODEL").read_text()
