import asyncio
import json

import pytest
import torch
from grpc import StatusCode

from octavo_api.v1.adapter_pb2 import AdapterFile
from scheduler_service.peft.store.owners import Ownership
from tests.scheduler_service.peft.shelf import edit_config, edit_tensors, failure, stream
from tests.support.adapters import save_peft

Q = "base_model.model.model.layers.0.self_attn.q_proj"
HEAD = "base_model.model.lm_head"


def assert_refused(shelf, folder, naming):
    error = failure(shelf.add, folder)
    assert error.code == StatusCode.INVALID_ARGUMENT
    assert naming in error.message
    assert shelf.names() == shelf.files("uploads") == shelf.files("versions") == []


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("peft_type", "IA3"),
        ("peft_type", None),
        ("lora_bias", True),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("target_parameters", ["q_proj.weight"]),
        ("trainable_token_indices", [0]),
        ("alora_invocation_tokens", [-5]),
        ("alora_invocation_tokens", [1 << 30]),
        ("use_qalora", True),
        ("arrow_config", {"top_k": 2}),
        ("kasa_config", {"beta": 0.1}),
        ("use_bdlora", {"nblocks": 2}),
        *[
            ("init_lora_weights", method)
            for method in ("pissa", "pissa_niter_4", "olora", "corda", "loftq", "lora_ga")
        ],
        ("r", 0),
        ("r", "4"),
        ("lora_alpha", float("nan")),
        ("lora_alpha", 10**400),
        ("use_rslora", "false"),
        ("use_dora", True),
        ("rank_pattern", {"q_proj": 8}),
        ("rank_pattern", {"(": 4}),
        ("rank_pattern", {"(a{60000}){60000}": 4}),
        ("alpha_pattern", {r"(.|.|.?)*(.|.|.?)*\2\3\4\d\d": 4}),
        ("alpha_pattern", {"(" * 16 + "a" + ")+" * 16: 4}),
        ("alpha_pattern", ["q_proj"]),
        ("target_modules", ["q_proj"]),
        ("target_modules", "q_proj|v_proj"),
        ("exclude_modules", ["v_proj"]),
        ("layers_to_transform", 0),
        ("modules_to_save", ["lm_head"]),
    ],
    ids=lambda value: f"{value!s:.24}",
)
def test_a_config_field_is_refused_by_name(field, value, shelf, sample):
    edit_config(sample, **{field: value})
    assert_refused(shelf, sample, field)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (f"{Q}.lora_B.bias", torch.ones(96)),
        (f"{Q}.lora_magnitude_vector", torch.ones(96)),
        (f"{Q}.lora_embedding_A", torch.ones(4, 48)),
        (f"{Q}.base_layer.weight", torch.ones(96, 48)),
        (f"{Q}.lora_A.weight", torch.ones(4, 47)),
        (f"{Q}.lora_A.weight", torch.ones(4, 48, dtype=torch.int32)),
        (f"{Q}.lora_A.weight", torch.full((4, 48), 1e300, dtype=torch.float64)),
        *[
            (f"{Q}.lora_A.weight", torch.ones(4, 48, dtype=dtype).fill_diagonal_(bad))
            for dtype in (torch.float32, torch.float16, torch.bfloat16)
            for bad in (torch.nan, -torch.inf)
        ],
        (f"{Q.replace('0', '2')}.lora_A.weight", torch.ones(4, 48)),
        (f"{Q.replace('q_', 'k_')}.lora_A.weight", torch.ones(4, 48)),
        ("base_model.model.model.norm.weight", torch.ones(48)),
        (f"{HEAD}.weight", torch.ones(320, 48)),
        (f"{HEAD}.weight", torch.ones(328, 48)),
        (f"{HEAD}.modules_to_save.weight", torch.ones(320, 48)),
    ],
)
def test_a_tensor_is_refused_by_name(key, value, shelf, sample):
    edit_tensors(sample, lambda tensors: tensors | {key: value})
    assert_refused(shelf, sample, key)


def test_a_module_given_twice(shelf, sample):
    bare = "layers.0.self_attn.q_proj.lora_A.weight"
    edit_tensors(sample, lambda tensors: tensors | {bare: torch.ones(4, 48)})
    assert_refused(shelf, sample, "given twice")


def test_no_tensors(shelf, sample):
    edit_tensors(sample, lambda tensors: {})
    assert_refused(shelf, sample, "no adapter weights")


def test_tied_tensors_that_differ(models, open_shelf, tmp_path):
    save_peft(tmp_path, models["tied"], target_modules=["embed_tokens", "lm_head"])
    edit_config(tmp_path, ensure_weight_tying=True)
    assert_refused(open_shelf("tied"), tmp_path, "ensure_weight_tying")


def test_an_adapter_for_another_model(open_shelf, sample):
    assert_refused(open_shelf("gpt2"), sample, "no such module")


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:5],
        lambda data: data[:100],
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
        lambda data: with_header([]),
        lambda data: with_header({"x": 1}),
        lambda data: with_header({"x": {"dtype": "F32", "shape": [-1], "data_offsets": [0, -4]}}),
        lambda data: with_header(
            {key: {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} for key in "xy"}, bytes(8)
        ),
        lambda data: with_header({"__metadata__": {"x": " " * (4 << 20)}}),
    ],
)
def test_damaged_weights(damage, shelf, sample):
    path = sample / "adapter_model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(shelf, sample, path.name)


@pytest.mark.parametrize(
    "data", [b"", b"[]", b'{"r": 4', b"\xff{}", b"[" * 100_000, b" " * (1 << 20) + b"{}"], ids=len
)
def test_a_damaged_config(data, shelf, sample):
    (sample / "adapter_config.json").write_bytes(data)
    assert_refused(shelf, sample, "adapter_config.json")


def test_files_that_make_no_one_adapter(shelf, sample):
    (sample / "model.lora_config.npy").touch()
    assert_refused(shelf, sample, "an adapter is")
    (sample / "adapter_config.json").unlink()
    assert_refused(shelf, sample, "an adapter is")
    assert_refused(shelf, sample / "nothing", "got none")


@pytest.mark.parametrize(
    ("name", "advice"),
    [("adapter_model.bin", "Convert"), ("../../../x", "not a known"), ("", "not a known")],
)
def test_other_file_names_write_nothing(name, advice, shelf, tmp_path):
    upload = shelf.library.add("a", stream([AdapterFile(name=name, data=b"x")]), Ownership())
    assert advice in failure(asyncio.run, upload).message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["", "..", "../a", "/a", "a/", "a/../b", "a\n", "a\0", "a" * 129])
def test_bad_adapter_names(name, shelf, sample):
    error = failure(shelf.add, sample, name)
    assert (error.code, error.field) == (StatusCode.INVALID_ARGUMENT, "name")
    assert failure(shelf.acquire, name).code == StatusCode.NOT_FOUND


@pytest.mark.parametrize("limit", ["max_rank", "num_host_pages", "num_device_pages"])
def test_an_adapter_that_can_never_fit(limit, shelf, sample):
    shelf.capacity.page_elements = 512
    adapter = shelf.add(sample)
    needed = adapter.max_rank if limit == "max_rank" else adapter.num_pages
    setattr(shelf.capacity, limit, needed)
    assert shelf.add(sample) == adapter
    setattr(shelf.capacity, limit, needed - 1)
    for error in (failure(shelf.add, sample, "b"), failure(shelf.acquire, "a")):
        assert (error.code, error.field) == (StatusCode.RESOURCE_EXHAUSTED, "lora")
    (info,) = shelf.describe()
    assert "never fit" in info.problem
