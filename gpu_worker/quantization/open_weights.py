"""Start-up: from a model's files and the settings to the source of its tensors."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from gpu_worker.loading.config import Config
from gpu_worker.loading.files import ModelFiles
from gpu_worker.loading.weights import HEAD, Checkpoint, RandomWeights, Weights
from gpu_worker.quantization.formats.registry import read_format, read_stored
from gpu_worker.quantization.formats.stored import Format
from gpu_worker.quantization.fp8_inputs import (
    W4A8,
    W4A8_NAME,
    read_with_fp8_inputs,
    require_w4a8_support,
)
from gpu_worker.quantization.on_load import MODES, read_rounded, round_head
from gpu_worker.quantization.random_codes import read_random
from gpu_worker.quantization.schemes import FP8_BLOCKS, Scheme
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings


def read_config(files: ModelFiles) -> Config:
    """Reads config.json, and gives Model Optimizer's settings the form that other formats have.

    Depending on its version, it writes them to hf_quant_config.json, to a `quantization_config`
    with no `quant_method` or no list of a mixed model's layers, or to both.
    """
    config = Config(files.read_json("config.json"))
    own = config.section("quantization_config")
    if own.values.get("quant_method") and (
        own.values.get("quant_algo") != "MIXED_PRECISION" or own.values.get("quantized_layers")
    ):
        return config
    beside = files.read_json("hf_quant_config.json", is_required=False)
    for holder in (Config(beside, file="hf_quant_config.json"), own):
        settings = holder.section("quantization").values or holder.values
        if settings.get("quant_algo"):
            section = {**settings, "quant_method": "modelopt"}
            return Config({**config.values, "quantization_config": section})
        if "quant_algo" in settings:
            # Only the KV cache was calibrated, so the weights are plain.
            return Config({**config.values, "quantization_config": None})
    return config


@dataclass(frozen=True)
class WeightPlan:
    """Says how the weights are quantised. It refuses what cannot work before any is fetched."""

    on_load: Scheme | None
    stored: Format | None
    head: Scheme | None
    is_w4a8: bool = False

    @classmethod
    def of(cls, config: Config, settings: WorkerSettings) -> "WeightPlan":
        stored = read_format(config)
        head = MODES[settings.head_quantization] if settings.head_quantization else None
        method = config.section("quantization_config").values.get("quant_method")
        if stored and settings.quantization == method:
            # vLLM's launch lines often name the format that the checkpoint already has.
            return cls(None, stored, head)
        if settings.quantization == W4A8:
            if stored and not stored.name.startswith("W4A16"):
                raise StartupError(
                    f"--quantization {W4A8} is for unquantised and INT4 models, and this one is "
                    f"{stored.name}; without the flag it loads as it is"
                )
            return cls(None if stored else MODES["int4"], stored, head, is_w4a8=True)
        if stored and settings.quantization:
            raise StartupError(
                f"--quantization {settings.quantization} is for unquantised models, and this one "
                "has a quantization_config; without the flag it loads as it is"
            )
        return cls(MODES[settings.quantization] if settings.quantization else None, stored, head)

    @property
    def quantization(self) -> str:
        """Returns the name that `ModelConfig.quantization` reports."""
        form = self.stored or self.on_load
        return W4A8_NAME if self.is_w4a8 else form.name if form else ""

    @property
    def digest_part(self) -> str:
        """Returns what the quantisation adds to the model's digest, and so to its block hashes."""
        # KV block stores of version 1.1 know block-scaled FP8 by this name.
        return "W8A16" if self.quantization == FP8_BLOCKS.name else self.quantization

    def open(self, paths: list[Path] | None, device: torch.device, dtype: torch.dtype) -> Weights:
        """Opens the checkpoint at these paths, or random weights if there are none."""
        if self.is_w4a8:
            require_w4a8_support(device, dtype)
        weights = (
            RandomWeights(device, dtype) if paths is None else Checkpoint(paths, device, dtype)
        )
        if self.head:
            weights.store_head = partial(round_head, self.head)
        if self.on_load:
            weights.matrix_reader = partial(read_rounded, self.on_load)
            weights.group_inputs = self.on_load.inputs_per_scale or 1
        elif self.stored:
            weights.group_inputs = self.stored.group_inputs or 1
            if isinstance(weights, Checkpoint):
                weights.matrix_reader = partial(read_stored, self.stored)
                plain = {f"{HEAD}.weight", f"{HEAD}.bias"}
                weights.has_quantized_head = not plain.issuperset(weights.unused(HEAD))
            else:
                weights.matrix_reader = partial(read_random, self.stored)
                weights.has_quantized_head = self.stored.scheme_of(HEAD) is not None
        if self.is_w4a8:
            weights.matrix_reader = partial(read_with_fp8_inputs, weights.matrix_reader)
        return weights
