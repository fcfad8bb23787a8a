"""Start-up: from a model's files and the settings to the source of its tensors."""

from dataclasses import dataclass
from pathlib import Path

import torch

from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Checkpoint, RandomWeights, Weights
from octavo_api.settings import WorkerSettings


@dataclass(frozen=True)
class WeightPlan:
    """Made before any weight is fetched, so that what cannot work is refused at once."""

    @classmethod
    def of(cls, config: Config, settings: WorkerSettings) -> "WeightPlan":
        config.require("quantization_config", None)
        return cls()

    @property
    def quantization(self) -> str:
        """As in ModelConfig."""
        return ""

    def open(self, paths: list[Path] | None, device: torch.device, dtype: torch.dtype) -> Weights:
        """With no paths, the weights are random."""
        return RandomWeights(device, dtype) if paths is None else Checkpoint(paths, device, dtype)
