"""What a worker makes of its host's GPU driver and cores. The driver's files are imitated."""

import os
from functools import partial

import pytest
import torch

from gpu_worker.device.driver import unusable_gpu_problem
from gpu_worker.distributed import place, world
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings

CARD = "sys/bus/pci/devices/0000:01:00.0"
ON_THE_BUS = {f"{CARD}/vendor": "0x10de\n", f"{CARD}/class": "0x030200\n"}


def with_driver(version):
    text = f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {version}  Release Build\n"
    return {"dev/nvidia3": "", "proc/driver/nvidia/version": text + "GCC version:  12.2.0\n"}


@pytest.fixture
def choose_device(tmp_path, monkeypatch):
    def fail():
        raise RuntimeError("Found no NVIDIA driver on your system.")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", fail)
    monkeypatch.setattr(world, "unusable_gpu_problem", partial(unusable_gpu_problem, tmp_path))

    def choose(files, cuda="13.0", bound_to=None, device="auto"):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        if bound_to:
            (tmp_path / bound_to).mkdir()
            (tmp_path / CARD / "driver").symlink_to(tmp_path / bound_to)
        alone = world.World(WorkerSettings(device=device))
        alone.use_device()
        return alone.device.type

    return choose


@pytest.mark.parametrize(
    ("files", "host", "remedy"),
    [
        (with_driver("550.54.15"), {}, "driver 550 is too old .* 580 or newer, or run .*/cu126`"),
        (with_driver("550.54.15"), {"device": "cuda"}, "driver 550 is too old"),
        (with_driver("470.256.02"), {}, r"Update the driver to 580 or newer\. To serve"),
        (with_driver("580.65.06"), {"cuda": None}, "built without CUDA"),
        (with_driver("580.65.06"), {}, "Found no NVIDIA driver .* LD_LIBRARY_PATH"),
        ({"usr/lib/wsl/lib/libcuda.so.1": ""}, {}, "nvidia-smi"),
        (ON_THE_BUS, {}, "driver is not loaded"),
        (ON_THE_BUS, {"bound_to": "nouveau"}, "driver is not loaded"),
    ],
)
def test_a_gpu_that_cannot_be_used_stops_start_up(choose_device, files, host, remedy):
    with pytest.raises(StartupError, match=remedy) as caught:
        choose_device(files, **host)
    assert "--device cpu" in str(caught.value)


@pytest.mark.parametrize(
    ("files", "host"),
    [
        ({}, {}),
        (with_driver("550.54.15"), {"device": "cpu"}),
        (ON_THE_BUS, {"bound_to": "nvidia"}),
        (ON_THE_BUS, {"bound_to": "vfio-pci"}),
        (ON_THE_BUS | {f"{CARD}/class": "0x060400\n"}, {}),
    ],
    ids=["no GPU", "asked for", "a container without the GPU", "a guest's GPU", "a bridge"],
)
def test_a_process_that_was_given_no_gpu_serves_on_the_cpu(choose_device, files, host):
    assert choose_device(files, **host) == "cpu"


@pytest.mark.parametrize("visible", ["", "-1"])
def test_a_gpu_that_was_hidden_on_purpose_is_passed_over(choose_device, monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert choose_device(with_driver("550.54.15")) == "cpu"


@pytest.mark.parametrize(
    ("sharing", "given", "expected"),
    [
        ({}, {}, "12"),
        ({"num_workers": 2, "num_local": 3}, {}, "2"),
        ({"num_workers": 16}, {}, "1"),
        ({}, {"OMP_NUM_THREADS": "5"}, "5"),
    ],
)
def test_workers_and_ranks_share_the_usable_cores(monkeypatch, sharing, given, expected):
    monkeypatch.setattr(place, "usable_cores", lambda: 12)
    monkeypatch.setattr(os, "environ", dict(given))
    place.share_cores(place.Place(**sharing))
    assert os.environ["OMP_NUM_THREADS"] == expected
