"""A store of version 1, as an earlier release wrote it, becomes one of version 2."""

import hashlib
import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from grpc import StatusCode
from transformers import AutoModelForCausalLM

from tests.scheduler_service.peft.shelf import failure
from tests.support.adapters import save_peft

STORED = Path(__file__).parents[2] / "integration" / "adapters" / "stored_v1"


@pytest.fixture(scope="module")
def models():
    return {"llama": AutoModelForCausalLM.from_pretrained(STORED / "model")}


@pytest.fixture
def state(tmp_path):
    return shutil.copytree(STORED / "state", tmp_path / "state")


def stored_names():
    """Each name's owners and digests, read without any of Octavo's code."""
    records = [json.loads(path.read_text()) for path in STORED.glob("state/adapters/names/*")]
    return {
        it["name"]: (
            it["current"]["tenants"],
            [p["digest"] for p in (it["current"], *it["retired"])],
        )
        for it in records
        if it["current"]
    }


def listed_names(shelf):
    infos = shelf.describe(with_versions=True)
    return {it.name: (it.tenants, [version.digest for version in it.versions]) for it in infos}


def test_it_opens_whole_and_is_left_as_it_was_until_a_name_changes(state, open_shelf):
    shelf = open_shelf()
    assert listed_names(shelf) == stored_names()
    assert (shelf.root / "VERSION").read_text() == "1\n"
    # The earlier version was acme's alone, and the name has since been given to initech too.
    earlier = f"org/legal@{stored_names()['org/legal'][1][1]}"
    assert earlier.endswith(shelf.served(earlier, "acme"))
    assert failure(shelf.served, earlier, "initech").code == StatusCode.NOT_FOUND
    assert "was not added" in failure(lambda: shelf.update("org/legal", rollback={})).message
    shelf.remove("7")
    assert (shelf.root / "VERSION").read_text() == "2\n"


def test_a_kill_at_any_step_of_the_migration_loses_nothing(models, state, open_shelf, tmp_path):
    save_peft(tmp_path / "new", models["llama"], target_modules=["q_proj"])
    other = open_shelf(state=None)
    new, before = other.add(tmp_path / "new").digest, stored_names()
    after = before | {"org/legal": (before["org/legal"][0], [new, *before["org/legal"][1]])}
    (tmp_path / "capacity").write_bytes(other.capacity.SerializeToString())
    program = Path(__file__).with_name("dying_scheduler.py")
    arguments = [state, tmp_path / "new", tmp_path / "capacity", tmp_path / "copies", "org/legal"]
    subprocess.run([sys.executable, "-P", program, *arguments], check=True)
    outcomes = []
    for copy in sorted((tmp_path / "copies").iterdir()):
        shelf = open_shelf(state=copy)
        names = listed_names(shelf)
        assert names in (before, after)
        files = {hashlib.sha256(path.read_bytes()).hexdigest() for path in shelf.files("versions")}
        assert files == {digest for _, digests in names.values() for digest in digests}
        outcomes.append(((shelf.root / "VERSION").read_text().strip(), names == after))
        if names == after:
            assert shelf.audit()[0]["after"]["digest"] == new
            assert shelf.update("org/legal", rollback={}).digest == before["org/legal"][1][0]
        shelf.library.close()
    assert [it for it, _ in itertools.groupby(outcomes)] == [
        ("1", False),
        ("2", False),
        ("2", True),
    ]
