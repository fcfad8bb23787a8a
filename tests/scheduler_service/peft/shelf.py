"""A library for a transformers model, and what the stored format says its adapters do."""

import asyncio
import copy
import hashlib
import json
import time
from dataclasses import dataclass

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from octavo.client.adapter_files import open_upload
from octavo_api.errors import OctavoError
from octavo_api.v1.adapter_pb2 import UpdateAdapterRequest
from octavo_api.v1.worker_pb2 import AdapterCapacity, GetInfoResponse
from scheduler_service.peft.store.base_model import BaseModel
from scheduler_service.peft.store.library import AdapterLibrary, Manager
from scheduler_service.peft.store.owners import Ownership
from tests.support.adapters import pieces

TOKENS = torch.arange(3, 300, 23)[None]


def matrix(layer):
    """A view of the weight as [outputs, inputs]."""
    return layer.weight.T if isinstance(layer, Conv1D | torch.nn.Embedding) else layer.weight


def capacity_of(model, dtype=torch.float32):
    capacity = AdapterCapacity(
        page_elements=4096, num_host_pages=64, num_device_pages=64, max_rank=16
    )
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    for name, layer in model.named_modules():
        if isinstance(layer, Conv1D | torch.nn.Linear) or layer is embedding:
            outputs, inputs = matrix(layer).shape
            module = capacity.modules.add(name=name, num_inputs=inputs, num_outputs=outputs)
            module.is_embedding, module.is_head = layer is embedding, layer is head
            if layer in (embedding, head):
                data = layer.weight.detach().to(dtype).view(torch.uint8).numpy()
                module.weight_digest = hashlib.sha256(data).digest()
    return capacity


def base_model(capacity, name, weights=None, adapter_base=None):
    """Models have different weights unless they are given the same `weights`."""
    digest = hashlib.sha256((weights or name).encode()).digest()
    info = GetInfoResponse(model=name, model_digest=digest, adapters=capacity)
    if name.startswith("/"):
        # A folder's `weights` may end in "+" and a setting, which leaves its files as they are.
        info.model_folder, info.weights_digest = name, (weights or name).split("+")[0].encode()
    return BaseModel.of(info, adapter_base)


@torch.no_grad()
def logits_with(model, adapter):
    model = copy.deepcopy(model)
    with safe_open(adapter.path, "pt") as file:
        manifest = json.loads(file.metadata()["octavo_adapter"])
    tensors = {key: value.float() for key, value in load_file(adapter.path).items()}
    for name, entry in manifest["modules"].items():
        layer = model.get_submodule(name)
        # A new parameter, so that a tied partner keeps the old one.
        layer.weight = torch.nn.Parameter(tensors.pop(f"{name}.weight", layer.weight).clone())
        weight = matrix(layer)
        if f"{name}.a" in tensors:
            weight += entry["scale"] * tensors.pop(f"{name}.b") @ tensors.pop(f"{name}.a")
        if f"{name}.magnitude" in tensors:
            weight *= (tensors.pop(f"{name}.magnitude") / weight.norm(dim=1))[:, None]
        if f"{name}.gain" in tensors:
            weight *= tensors.pop(f"{name}.gain")[:, None]
    assert not tensors
    return model(TOKENS).logits


@torch.no_grad()
def assert_same_logits(model, adapter, adapted):
    expected = adapted(TOKENS).logits
    assert (expected - model(TOKENS).logits).abs().max() > 0.01
    torch.testing.assert_close(logits_with(model, adapter), expected, atol=2e-4, rtol=0)


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    path = folder / "adapter_model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    save_file(edit(tensors), path)


async def stream(messages):
    for message in messages:
        yield message


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def failure(call, *arguments):
    with pytest.raises(OctavoError) as caught:
        call(*arguments)
    return caught.value


@dataclass
class Shelf:
    """A library with blocking calls."""

    library: AdapterLibrary
    capacity: AdapterCapacity
    root: object

    def add(self, folder, name="a", tenants=None, sender=None, **options):
        return self._register(name, pieces(folder), Ownership(tenants, sender), **options)

    def upload(self, folder, name="a"):
        """Adds the files that the client would send of the folder."""
        with open_upload(name, folder) as messages:
            return self._register(name, [f for it in messages for f in it.files], Ownership())

    def _register(self, name, files, ownership, **options):
        adapter, _ = asyncio.run(self.library.add(name, stream(files), ownership, **options))
        self.library.release(adapter)
        return adapter

    def owners(self):
        return {info.name: info.tenants for info in self.describe()}

    def record(self, name):
        return self.root / "names" / hashlib.sha256(name.encode()).hexdigest()

    def add_folder(self, folder):
        return asyncio.run(self.library.add_folder(folder))

    def acquire(self, name, tenant="", digest=""):
        return asyncio.run(self.library.acquire(name, tenant, digest))

    def served(self, name="a", tenant=""):
        """The digest that a request gets."""
        adapter = asyncio.run(self.library.acquire(name, tenant, "", bytes))
        self.library.release(adapter)
        return adapter.digest

    def remove(self, name, manager=None):
        asyncio.run(self.library.remove(name, manager or Manager()))

    def update(self, name="a", manager=None, **change):
        request = UpdateAdapterRequest(name=name, **change)
        return asyncio.run(self.library.update(request, manager or Manager()))

    def describe(self, after="", limit=500, name="", tenant=None, with_versions=False):
        return asyncio.run(self.library.describe(after, limit, name, tenant, with_versions))

    def history(self, name="a", tenant=None):
        (info,) = self.describe(name=name, tenant=tenant, with_versions=True)
        return [version.digest for version in info.versions]

    def audit(self):
        return list(map(json.loads, (self.root / "audit.jsonl").read_text().splitlines()))

    def names(self, tenant=None):
        return [info.name for info in self.describe(tenant=tenant)]

    def files(self, folder):
        return sorted((self.root / folder).glob("*"))

    def collected(self):
        """The versions that a collection leaves."""
        self.library.collect()
        return self.files("versions")
