"""Explains why torch cannot use a GPU that this host has."""

import os
import re
from pathlib import Path

import torch

# The oldest NVIDIA driver for each major version of CUDA.
_MIN_DRIVERS = {12: 525, 13: 580}
_NVIDIA_VENDOR_ID = "0x10de"
_DISPLAY_CLASS = "0x03"
_TORCH_INDEX = "https://download.pytorch.org/whl"


def unusable_gpu_problem(root: Path = Path("/")) -> str | None:
    """Returns the cause and its remedy, or None if this process was given no GPU.

    Call it when torch finds no GPU.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return None
    # WSL has no device files of NVIDIA's, and supplies this library instead.
    if not (any(root.glob("dev/nvidia[0-9]*")) or any(root.glob("usr/lib/wsl/lib/libcuda.so*"))):
        if any(map(_lacks_driver, root.glob("sys/bus/pci/devices/*"))):
            return "NVIDIA's driver is not loaded. Install it, and check it with `nvidia-smi`."
        return None
    if not (cuda := torch.version.cuda):
        return f"torch {torch.__version__} was built without CUDA. Install a build that has it."
    driver, needed = _driver_version(root), _MIN_DRIVERS.get(int(cuda.split(".")[0]), 0)
    if driver and driver < needed:
        remedy = f"Update the driver to {needed} or newer"
        if driver >= _MIN_DRIVERS[12]:
            remedy += f", or run `pip install --force-reinstall torch -i {_TORCH_INDEX}/cu126`"
        return f"driver {driver} is too old for torch's CUDA {cuda}. {remedy}."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return (
            f"{str(error).rstrip('. ')}. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, and that "
            "the driver's libcuda.so.1 is in a system folder or on LD_LIBRARY_PATH."
        )
    return None


def _lacks_driver(device: Path) -> bool:
    """Whether a PCI device is an NVIDIA GPU with no driver, or only with Linux's own."""
    vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
    is_gpu = vendor == _NVIDIA_VENDOR_ID and kind.startswith(_DISPLAY_CLASS)
    driver = device / "driver"
    return is_gpu and (not driver.exists() or driver.resolve().name == "nouveau")


def _driver_version(root: Path) -> int | None:
    path = root / "proc/driver/nvidia/version"
    match = path.exists() and re.search(r"NVRM.*?\s(\d+)\.\d+", path.read_text())
    return int(match[1]) if match else None
