"""The ways of quantising a module, and TensorRT-LLM's names for them."""

from dataclasses import dataclass
from typing import Literal

from gpu_worker.quantization.codes import Kind

# This size means that a single scale serves one whole side of a weight.
WHOLE = 0
# The kernels step through the inputs by a multiple of this, with one scale a step.
MIN_GROUP_SIZE = 16

Inputs = Literal["plain", "per-token", "static"]


@dataclass(frozen=True)
class Scheme:
    """The defaults are a scale for each output, and inputs that keep the model's dtype."""

    kind: Kind
    outputs_per_scale: int = 1
    inputs_per_scale: int = WHOLE
    inputs: Inputs = "plain"

    @property
    def name(self) -> str:
        """Returns the name that `ModelConfig.quantization` reports."""
        is_per_tensor = self.outputs_per_scale == WHOLE
        if self.inputs == "plain":
            return "W4A16" if self.kind == "int4" else "W8A16"
        if self.kind == "fp8":
            return "FP8" if is_per_tensor or self.inputs == "static" else "FP8_ROWWISE"
        weights = "TENSOR" if is_per_tensor else "CHANNEL"
        if self.inputs == "per-token":
            return f"W8A8_SQ_PER_{weights}_PER_TOKEN_PLUGIN"
        return f"W8A8_SQ_PER_{weights}{'' if is_per_tensor else '_PER_TENSOR'}_PLUGIN"
