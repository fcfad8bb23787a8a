"""The experts' stored form. That it gives peft's answers is tested with a server."""

import json
import shutil

import pytest
import torch
from grpc import StatusCode
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from octavo_api.adapter_format import AdapterFormatError, read_modules
from scheduler_service.peft.formats.tensors import MAX_HEADER_BYTES
from tests.scheduler_service.peft.shelf import capacity_of, edit_config, edit_tensors, failure
from tests.support.adapters import save_trtllm
from tests.support.checkpoints import tiny_model
from tests.support.experts import TINY_MIXTRAL, save_every_kind

OLD = "base_model.model.model.layers.0.block_sparse_moe.experts"
NEW = "base_model.model.model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def model():
    return tiny_model("mixtral", **TINY_MIXTRAL)


@pytest.fixture(scope="module")
def kinds(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds")
    save_every_kind(root, model)
    return root


def add_experts(capacity, layer, count, hidden, width):
    mlp = f"model.layers.{layer}.mlp"
    capacity.modules.add(name=f"{mlp}.gate", num_inputs=hidden, num_outputs=count)
    for name in ("gate_proj", "up_proj", "down_proj"):
        inputs, outputs = (width, hidden) if name == "down_proj" else (hidden, width)
        capacity.modules.add(
            name=f"{mlp}.experts.{name}", num_inputs=inputs, num_outputs=outputs, num_experts=count
        )


@pytest.fixture
def shelf(shelf, model):
    shelf.capacity.CopyFrom(capacity_of(model))
    for layer in range(2):
        add_experts(shelf.capacity, layer, 5, 48, 80)
    return shelf


def test_only_a_file_with_experts_has_the_new_version(shelf, kinds):
    for kind, version in (("attention", 1), ("gate-up", 2)):
        path = shelf.add(kinds / kind).path
        with safe_open(path, "pt") as file:
            assert json.loads(file.metadata()["octavo_adapter"])["version"] == version
    stored = load_file(path)["model.layers.1.mlp.experts.up_proj.b"]
    assert (stored.shape, stored.dtype) == ((5, 80, 4), torch.bfloat16)
    with pytest.raises(AdapterFormatError, match="format version 6"):
        read_modules(path.read_bytes().replace(b'version\\":2', b'version\\":6'))


def test_the_transposed_factors_of_peft_0_18_are_the_same_adapter(shelf, kinds, tmp_path):
    def transpose(tensors):
        for key in [key for key in tensors if ".experts." in key and "lora_A" in key]:
            other = key.replace("lora_A", "lora_B")
            a, b = tensors[key].unflatten(0, (5, 4)), tensors[other].unflatten(1, (4, 5))
            tensors[key] = b.permute(2, 1, 0).flatten(0, 1).contiguous()
            tensors[other] = a.permute(2, 1, 0).flatten(1).contiguous()
        return tensors

    folder = shutil.copytree(kinds / "parameters", tmp_path / "old")
    edit_tensors(folder, transpose)
    assert "has shape" in failure(shelf.add, folder).message
    edit_config(folder, peft_version="0.18.1")
    assert shelf.add(folder).digest == shelf.add(kinds / "parameters").digest


def test_thousands_of_experts_take_one_module_a_projection(shelf, tmp_path):
    del shelf.capacity.modules[:]
    tensors, zeros = {}, torch.zeros(2 * 3 * 24 * 256, 16).unbind()
    values = iter(zeros)
    for layer in range(24):
        add_experts(shelf.capacity, layer, 256, 16, 16)
        for expert in range(256):
            for name in ("gate_proj", "up_proj", "down_proj"):
                key = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{name}"
                tensors[f"{key}.lora_A.weight"] = next(values)[None].clone()
                tensors[f"{key}.lora_B.weight"] = next(values)[:, None].clone()
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert (tmp_path / "adapter_model.safetensors").stat().st_size > MAX_HEADER_BYTES + 64 * len(
        zeros
    )
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 1}))
    shelf.capacity.num_host_pages = shelf.capacity.num_device_pages = 144
    adapter = shelf.add(tmp_path)
    assert (len(load_file(adapter.path)), adapter.num_pages) == (2 * 3 * 24, 144)


@pytest.mark.parametrize(
    ("kind", "changes", "naming"),
    [
        ("parameters", {"target_parameters": ["down_proj", "gate.weight"]}, "target_parameters"),
        ("parameters", {"target_parameters": "down_proj"}, "list of strings"),
        ("parameters", {"rank_pattern": {"down_proj": 2}}, "rank 2"),
        ("gate-up", {"target_parameters": ["down_proj"]}, "has shape"),
        ("gate-up", {"use_dora": True}, "use_dora"),
        ("attention", {"target_parameters": ["v_proj.weight"]}, "no router or expert"),
        ("apart", {"target_modules": ["w1", "w3", "gate"]}, "target_modules"),
        ("apart", {"r": 5}, "rank 5"),
        ("uneven", {"rank_pattern": {}}, "rank 4"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(shelf, kinds, tmp_path, kind, changes, naming):
    folder = shutil.copytree(kinds / kind, tmp_path / "edited")
    edit_config(folder, **changes)
    error = failure(shelf.add, folder)
    assert error.code == StatusCode.INVALID_ARGUMENT and naming in error.message


def pair(module, value=1.0):
    a, b = torch.ones(4, 48), torch.full((80, 4), value)
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}


@pytest.mark.parametrize(
    ("kind", "extra", "naming"),
    [
        ("apart", pair(f"{OLD}.5.w1"), "only 5 experts"),
        ("apart", pair(f"{OLD}.0.w4"), "no such experts"),
        ("apart", pair(f"{NEW}.0.w1"), "given twice"),
        ("apart", pair(f"{NEW}.up_proj"), "no such module"),
        ("apart", pair(f"{OLD}.0.w1", torch.nan), "NaN"),
        ("uneven", pair(f"{OLD}.0.w1", 3e38), "infinite"),
        ("apart", {f"{OLD}.7.w1.lora_A.weight": torch.ones(4, 48)}, "both its A and its B"),
        ("parameters", pair(f"{NEW}.0.q_proj"), "no such experts"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(shelf, kinds, tmp_path, kind, extra, naming):
    folder = shutil.copytree(kinds / kind, tmp_path / "edited")
    edit_tensors(folder, lambda tensors: tensors | extra)
    error = failure(shelf.add, folder)
    assert error.code == StatusCode.INVALID_ARGUMENT and naming in error.message


def test_arrays_must_have_every_expert_and_no_dora(shelf, tmp_path):
    one = (13, 0, torch.ones(2, 48), torch.ones(80, 2), None)
    assert "needs 1280" in failure(shelf.add, save_trtllm(tmp_path, [one])).message
    dora = (13, 0, torch.ones(2, 5 * 48), torch.ones(400, 2), torch.ones(400))
    assert "is_dora" in failure(shelf.add, save_trtllm(tmp_path, [dora])).message
