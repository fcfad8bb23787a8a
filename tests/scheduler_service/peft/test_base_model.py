"""Servers of different models never share adapters, and one model keeps its own."""

import shutil

import pytest
from grpc import StatusCode

from octavo_api.runtime.process import StartupError
from octavo_api.v1.worker_pb2 import GetInfoResponse
from scheduler_service.peft.store.base_model import BaseModel, ModelRecord, canonical_name
from tests.scheduler_service.peft.shelf import failure
from tests.support.adapters import save_peft


def test_each_model_has_its_own_store_by_default(open_shelf, samples, tmp_path):
    one, other = (open_shelf(base=name, home=tmp_path) for name in ("org/base", "org/instruct"))
    first = one.add(samples[0])
    assert other.names() == []
    second = other.add(samples[1])
    assert (one.acquire("a"), other.acquire("a")) == (first, second)
    assert open_shelf(base="org/base", home=tmp_path).acquire("a") == first


@pytest.mark.parametrize("place", ["home", "state"])
@pytest.mark.parametrize(
    ("name", "weights"),
    [("org/base", "a new revision"), ("org/Base-FP8", "quantised"), ("/moved", "org/base")],
)
def test_a_revision_a_quantisation_or_a_copy_keeps_the_adapters(
    place, name, weights, open_shelf, sample, tmp_path
):
    adapter = open_shelf(base="org/base", **{place: tmp_path}).add(sample)
    assert open_shelf(base=name, weights=weights, **{place: tmp_path}).acquire("a") == adapter
    assert open_shelf(base=name, weights=f"{weights}+kv fp8", **{place: tmp_path}).names() == ["a"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("Qwen/Qwen3-8B-AWQ", "qwen/qwen3-8b"),
        ("Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4", "qwen/qwen2.5-7b-instruct"),
        ("org/Llama-8B-Instruct-FP8-dynamic", "org/llama-8b-instruct"),
        ("org/Llama-8B-quantized.w8a8", "org/llama-8b"),
        ("org/int4-tutor-8b", "org/int4-tutor-8b"),
        ("/cache/hub/models--Qwen--Qwen3-8B/snapshots/c0ffee/", "qwen/qwen3-8b"),
        ("/models/../models/Base/", "/models/Base"),
    ],
)
def test_a_models_name_leaves_out_its_revision_and_quantisation(given, expected):
    assert canonical_name(given) == canonical_name(expected) == expected


@pytest.mark.parametrize("place", ["home", "state"])
def test_another_model_mounted_at_the_same_path_gets_no_adapters_by_accident(
    place, open_shelf, sample, tmp_path
):
    def serve(weights, base="/model", **options):
        return open_shelf(base=base, weights=weights, **options, **{place: tmp_path})

    early = serve("instruct")
    adapter = serve("base").add(sample)
    assert failure(early.acquire, "a").code == StatusCode.FAILED_PRECONDITION
    with pytest.raises(StartupError, match=r"held other weights.*--adapter-base /model"):
        serve("instruct")
    assert serve("base+a new config").acquire("a") == adapter
    assert serve("quantised", "/model-AWQ").acquire("a") == adapter
    assert serve("a revision", adapter_base="/model").acquire("a") == adapter
    assert serve("a revision").acquire("a") == serve("base").acquire("a") == adapter


def test_one_relative_path_in_two_folders_is_two_models():
    one, other = (GetInfoResponse(model="./model", model_folder=f"/{it}/model") for it in "ab")
    assert (BaseModel.of(one).name, BaseModel.of(other).name) == ("/a/model", "/b/model")
    assert BaseModel.of(other, adapter_base="/a/model").name == "/a/model"


def test_random_weights_do_not_make_two_models_one():
    one, other = (
        BaseModel.of(GetInfoResponse(model=name, model_digest=b"same", has_random_weights=True))
        for name in ("org/base", "org/instruct")
    )
    assert not ModelRecord().including(one).admits(other)


def test_another_models_state_dir_is_refused_with_the_remedy(open_shelf, samples):
    owner, early = open_shelf(base="org/base"), open_shelf(base="org/instruct")
    adapter = owner.add(samples[0])
    with pytest.raises(StartupError, match="--adapter-base org/base"):
        open_shelf(base="org/instruct")
    # This one started while the store was still empty.
    for error in (
        failure(early.acquire, "a"),
        failure(early.add, samples[1]),
        failure(early.remove, "a"),
        failure(early.names),
    ):
        assert error.code == StatusCode.FAILED_PRECONDITION
    assert owner.acquire("a") == adapter


def test_a_store_that_names_no_model_goes_in_place_to_the_first_that_it_fits(
    models, open_shelf, sample, tmp_path
):
    home = tmp_path / "state"
    adapter = (old := open_shelf()).add(sample, "a", ["acme"])
    (old.root / "MODEL").unlink()
    assert open_shelf("gpt2", home=home).names() == []
    assert open_shelf(base="org/base", home=home).acquire("a", "acme") == adapter
    assert open_shelf(base="org/instruct", home=home).names() == []
    assert open_shelf(base="org/base", home=home).acquire("a", "acme") == adapter


def test_models_of_different_shapes_each_find_their_adapters_in_such_a_store(
    models, open_shelf, sample, tmp_path
):
    save_peft(tmp_path / "gpt2", models["gpt2"], target_modules=["c_attn"])
    old, other = open_shelf(), open_shelf("gpt2", state=tmp_path / "other")
    digests = {"llama": old.add(sample, "for-llama").digest}
    digests["gpt2"] = other.add(tmp_path / "gpt2", "for-gpt2").digest
    shutil.copytree(other.root, old.root, dirs_exist_ok=True)
    (old.root / "MODEL").unlink()
    for model, digest in digests.items():
        assert open_shelf(model, home=old.root.parent).acquire(f"for-{model}").digest == digest


def test_a_damaged_model_file_stops_the_start(open_shelf, shelf, sample):
    shelf.add(sample)
    (shelf.root / "MODEL").write_text("{")
    with pytest.raises(StartupError, match="MODEL cannot be read"):
        open_shelf()


def test_the_served_models_name_is_refused(shelf, sample, tmp_path):
    error = failure(shelf.add, sample, "served")
    assert (error.code, error.field) == (StatusCode.INVALID_ARGUMENT, "name")
    shutil.copytree(sample, tmp_path / "ad" / "served")
    assert shelf.add_folder(tmp_path / "ad") == shelf.names() == []
