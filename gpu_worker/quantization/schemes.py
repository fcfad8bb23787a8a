"""The ways of quantising a module, and TensorRT-LLM's names for them."""

from dataclasses import dataclass
from typing import Literal

from gpu_worker.quantization.codes import Kind
from octavo_kernels.gemm.quantized_weight import FP8_BLOCK

# This size means that a single scale serves one whole side of a weight.
WHOLE = 0
# The kernels step through the inputs by a multiple of this, with one scale a step.
MIN_GROUP_SIZE = 16

Inputs = Literal["plain", "per-token", "per-group", "static"]


@dataclass(frozen=True)
class Scheme:
    """The defaults are a scale for each output, and inputs that keep the model's dtype."""

    kind: Kind
    outputs_per_scale: int = 1
    inputs_per_scale: int = WHOLE
    inputs: Inputs = "plain"

    @property
    def is_fp4(self) -> bool:
        return self.kind in ("mxfp4", "nvfp4")

    @property
    def name(self) -> str:
        """Returns the name that `ModelConfig.quantization` reports."""
        is_per_tensor = self.outputs_per_scale == WHOLE
        if self.is_fp4:
            return self.kind.upper()
        if self.inputs == "per-group":
            return "FP8_BLOCK_SCALES"
        if self.inputs == "plain":
            return "W4A16" if self.kind == "int4" else "W8A16"
        if self.kind == "fp8":
            return "FP8" if is_per_tensor or self.inputs == "static" else "FP8_ROWWISE"
        weights = "TENSOR" if is_per_tensor else "CHANNEL"
        if self.inputs == "per-token":
            return f"W8A8_SQ_PER_{weights}_PER_TOKEN_PLUGIN"
        return f"W8A8_SQ_PER_{weights}{'' if is_per_tensor else '_PER_TENSOR'}_PLUGIN"


MXFP4 = Scheme("mxfp4", inputs_per_scale=32)
NVFP4 = Scheme("nvfp4", inputs_per_scale=16)
FP8_BLOCKS = Scheme("fp8", FP8_BLOCK, FP8_BLOCK, "per-group")


def fp8_in_blocks(outputs: int, inputs: int) -> Scheme:
    """Returns the scheme for such blocks. Only the usual size has kernels that round inputs."""
    return FP8_BLOCKS if outputs == inputs == FP8_BLOCK else Scheme("fp8", outputs, inputs)
