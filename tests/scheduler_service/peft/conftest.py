import asyncio
import shutil

import pytest

from octavo_api.auth.key_files import TenantRules
from scheduler_service.peft.store.library import AdapterLibrary
from tests.scheduler_service.peft.shelf import Shelf, base_model, capacity_of
from tests.support.adapters import save_peft
from tests.support.checkpoints import tiny_model


@pytest.fixture(scope="session")
def models():
    return {
        "llama": tiny_model(tie_word_embeddings=False),
        "tied": tiny_model(tie_word_embeddings=True),
        "gpt2": tiny_model("gpt2"),
    }


@pytest.fixture(scope="session")
def samples(models, tmp_path_factory):
    """Three adapters of one size. Not to be changed."""
    folders = [tmp_path_factory.mktemp("sample") for _ in range(3)]
    for seed, folder in enumerate(folders):
        save_peft(folder, models["llama"], seed, target_modules=["q_proj", "v_proj"])
    return folders


@pytest.fixture
def sample(samples, tmp_path):
    return shutil.copytree(samples[0], tmp_path / "sample")


@pytest.fixture
def open_shelf(models, tmp_path):
    opened = []

    def open_one(
        model="llama",
        quota=1 << 30,
        state=tmp_path / "state",
        base=None,
        weights=None,
        home=None,
        adapter_base=None,
        rules=None,
        **options,
    ):
        """`base` and `weights` identify the served model, and `home` takes the place of `state`."""
        capacity, state = capacity_of(models[model], **options), None if home else state
        opened.append(
            AdapterLibrary(
                quota,
                lambda: capacity,
                lambda tenant: tenant != "nobody",
                lambda tenant: rules or TenantRules(),
            )
        )
        identity = base_model(capacity, base or model, weights, adapter_base)
        asyncio.run(opened[-1].open(identity, ["served", model], state, home))
        return Shelf(opened[-1], capacity, state and state / "adapters")

    yield open_one
    for library in opened:
        library.close()


@pytest.fixture
def shelf(open_shelf):
    return open_shelf()


@pytest.fixture
def no_grace(monkeypatch):
    """To be named before `shelf`. Then only serving and holds keep a version."""
    monkeypatch.setattr("scheduler_service.peft.store.name_record.GRACE_SECONDS", 0)
    monkeypatch.setattr("scheduler_service.peft.store.name_record.MAX_VERSIONS", 1)
