"""Chooses the dtype in which a model computes."""

import logging

import torch

from gpu_worker.loading.config import Config
from gpu_worker.models.registry import overflows_float16
from octavo_kernels.runtime.hardware import has_bfloat16

logger = logging.getLogger(__name__)


def choose_dtype(setting: str, config: Config, device: torch.device) -> str:
    """Resolves `--dtype`. On a GPU, "auto" is a 16-bit type if the model can run in one."""
    overflows = overflows_float16(config)
    if setting == "float16" and overflows:
        logger.warning("this kind of model can overflow in float16; --dtype auto avoids that")
    if setting != "auto":
        return setting
    if device.type == "cpu":
        return "float32"
    if overflows:
        return "bfloat16" if has_bfloat16(device) else "float32"
    stored = config.values.get("dtype") or config.values.get("torch_dtype")
    return "bfloat16" if has_bfloat16(device) and stored != "float16" else "float16"
