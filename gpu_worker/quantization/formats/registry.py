"""Finds a checkpoint's format, and reads matrices in it."""

from collections.abc import Callable

from torch import Tensor

from gpu_worker.loading.config import Config
from gpu_worker.loading.matrix import Matrix
from gpu_worker.loading.weights import Checkpoint, MatrixPart, MatrixSource, Weights
from gpu_worker.quantization.codes import Codes
from gpu_worker.quantization.formats.awq import Awq
from gpu_worker.quantization.formats.compressed import CompressedTensors
from gpu_worker.quantization.formats.fp8 import read_fbgemm, read_fp8, read_modelopt
from gpu_worker.quantization.formats.gptq import Gptq
from gpu_worker.quantization.formats.stored import Format, StoredModule
from gpu_worker.quantization.fusing import fuse
from octavo_api.runtime.process import StartupError

_FORMATS: dict[str, Callable[[Config], Format]] = {
    "fp8": read_fp8,
    "fbgemm_fp8": read_fbgemm,
    "modelopt": read_modelopt,
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
}
# The second is what early versions of compressed-tensors wrote.
_CONFIG_KEYS = ("quantization_config", "compression_config")


def read_format(config: Config) -> Format | None:
    for section in map(config.section, _CONFIG_KEYS):
        if section.values:
            section.get("quant_method", str)
            return _FORMATS[section.require("quant_method", *_FORMATS)](section)
    return None


def require_plain_head(checkpoint: Checkpoint) -> None:
    """Refuses a quantised head, which the tied embedding would otherwise silently replace."""
    if extra := [name for name in checkpoint.unused("lm_head") if name != "lm_head.weight"]:
        raise StartupError(f"tensor {extra[0]} is not supported: the head must be unquantised")


def read_stored(form: Format, checkpoint: Weights, source: MatrixSource) -> Matrix:
    assert isinstance(checkpoint, Checkpoint)
    parts = [_read_part(checkpoint, form, source, part) for part in source.parts]
    return fuse(source, parts, checkpoint.dtype)


def _read_part(
    checkpoint: Checkpoint, form: Format, source: MatrixSource, part: MatrixPart
) -> Codes | Tensor:
    module = StoredModule(checkpoint, source, part)
    # The formats quantise only nn.Linear. Stacked experts are never one, and a router may not be.
    is_plain = part.expert is not None or (source.is_sensitive and module.has_plain_weight())
    codes = None if is_plain else form.read(module)
    stored = codes or checkpoint.read_dense(source._replace(parts=(part,)))
    for name in checkpoint.unused(part.module):
        # Whatever else a module holds, such as a scale for its inputs, would change its output.
        if not name.endswith(".bias"):
            raise StartupError(f"tensor {name} is not supported with this quantization_config")
        checkpoint.excuse_if_zero(name)
    return stored
