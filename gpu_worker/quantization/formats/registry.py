"""Finds a checkpoint's format, and reads matrices in it."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from gpu_worker.loading.config import Config
from gpu_worker.loading.matrix import Matrix
from gpu_worker.loading.weights import Checkpoint, MatrixPart, MatrixSource, Weights
from gpu_worker.quantization.codes import Codes
from gpu_worker.quantization.formats.awq import Awq
from gpu_worker.quantization.formats.compressed import CompressedTensors
from gpu_worker.quantization.formats.fp4 import Mxfp4
from gpu_worker.quantization.formats.fp8 import read_fbgemm, read_fp8
from gpu_worker.quantization.formats.gptq import Gptq
from gpu_worker.quantization.formats.modelopt import ModelOpt
from gpu_worker.quantization.formats.stored import Format, StoredModule
from gpu_worker.quantization.fusing import fuse
from octavo_api.runtime.process import StartupError

_FORMATS: dict[str, Callable[[Config], Format]] = {
    "fp8": read_fp8,
    "fbgemm_fp8": read_fbgemm,
    "modelopt": ModelOpt,
    "mxfp4": lambda config: Mxfp4(),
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


def read_stored(form: Format, checkpoint: Weights, source: MatrixSource) -> Matrix:
    assert isinstance(checkpoint, Checkpoint)
    return fuse(source, partial(_read_part, checkpoint, form, source), checkpoint.dtype)


def _read_part(
    checkpoint: Checkpoint, form: Format, source: MatrixSource, part: MatrixPart
) -> Codes | Tensor:
    module = StoredModule(checkpoint, source, part)
    # The formats quantise only nn.Linear, which a router may not be.
    codes = None if source.is_sensitive and module.has_plain_weight() else form.read(module)
    stored = codes or checkpoint.read_dense(source._replace(parts=(part,)))
    for name in checkpoint.unused(part.module, is_stack=part.expert is not None):
        # Whatever else a module holds, such as a scale for its inputs, would change its output.
        if not name.endswith((".bias", "_bias")):
            raise StartupError(f"tensor {name} is not supported with this quantization_config")
        checkpoint.excuse_if_zero(name)
    return stored
