"""Start-up: from a model's files and the settings to the source of its tensors."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Checkpoint, RandomWeights, Weights
from gpu_worker.quantization.on_load import MODES, read_rounded
from gpu_worker.quantization.schemes import Scheme
from octavo_api.settings import WorkerSettings


@dataclass(frozen=True)
class WeightPlan:
    """Made before any weight is fetched, so that what cannot work is refused at once."""

    on_load: Scheme | None

    @classmethod
    def of(cls, config: Config, settings: WorkerSettings) -> "WeightPlan":
        config.require("quantization_config", None)
        return cls(MODES[settings.quantization] if settings.quantization else None)

    @property
    def quantization(self) -> str:
        """As in ModelConfig."""
        return self.on_load.name if self.on_load else ""

    def open(self, paths: list[Path] | None, device: torch.device, dtype: torch.dtype) -> Weights:
        """With no paths, the weights are random."""
        weights = (
            RandomWeights(device, dtype) if paths is None else Checkpoint(paths, device, dtype)
        )
        if self.on_load:
            weights.read_matrix = partial(read_rounded, weights, self.on_load)
        return weights
