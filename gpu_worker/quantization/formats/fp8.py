"""FP8 as transformers, AutoFP8, FBGEMM and NVIDIA's Model Optimizer write it.

A module's type shows whether it is quantised, so their lists of exceptions are not needed.
"""

from gpu_worker.loading.config import Config
from gpu_worker.quantization.codes import Codes
from gpu_worker.quantization.formats.stored import Format, StoredModule, read_block_size
from gpu_worker.quantization.schemes import WHOLE, Scheme

_ROWWISE = Scheme("fp8", inputs="per-token")
_STATIC = Scheme("fp8", outputs_per_scale=WHOLE, inputs="static")


class Fp8(Format):
    def __init__(self, scheme: Scheme) -> None:
        self._scheme, self.name = scheme, scheme.name

    def read(self, module: StoredModule) -> Codes | None:
        header, scheme = module.header("weight"), self._scheme
        if header is None or header.dtype != "F8_E4M3":
            return None
        if module.is_transposed:
            module.refuse("weight", "is a Conv1D's, for which FP8 formats define no layout")
        # In spite of its name, weight_scale_inv multiplies too.
        leaf = "weight_scale_inv" if module.header("weight_scale_inv") else "weight_scale"
        scales, input_scale = module.read_scales(leaf, module.grid(scheme)), None
        if scheme.inputs == "static":
            leaf = "activation_scale" if module.header("activation_scale") else "input_scale"
            input_scale = module.read_input_scale(leaf)
        # FBGEMM clips a token's outliers to this. Here its scale always covers them.
        module.read_any("input_scale_ub")
        values = module.read("weight", ("F8_E4M3",), module.shape, module.index)
        return module.codes(scheme, values, scales, input_scale=input_scale)


def read_fp8(config: Config) -> Fp8:
    config.require("fmt", "e4m3")
    config.require("scale_fmt", "float", "ue8m0")
    # GPTQModel's FP8 has the same names for scales that divide.
    config.forbid("weight_scale_semantics", "store_dtype", "modules_to_convert")
    is_static = config.require("activation_scheme", "dynamic", "static") == "static"
    if config.values.get("weight_block_size") is None:
        return Fp8(_STATIC if is_static else Scheme("fp8", WHOLE, inputs="per-token"))
    if is_static:
        config.refuse("activation_scheme", "with weight_block_size it must be dynamic")
    return Fp8(Scheme("fp8", *read_block_size(config, "weight_block_size")))


def read_fbgemm(config: Config) -> Fp8:
    return Fp8(_ROWWISE)


def read_modelopt(config: Config) -> Fp8:
    schemes = {"FP8": _STATIC, "FP8_PER_CHANNEL_PER_TOKEN": _ROWWISE}
    config.get("quant_algo", str)
    return Fp8(schemes[config.require("quant_algo", *schemes)])
