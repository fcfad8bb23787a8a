"""FP8 as transformers, AutoFP8 and FBGEMM write it. A weight's type shows if it is quantised."""

from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import HEAD
from gpu_worker.quantization.codes import Codes
from gpu_worker.quantization.formats.module_names import Exclusions
from gpu_worker.quantization.formats.stored import Format, StoredModule, read_block_size
from gpu_worker.quantization.schemes import WHOLE, Scheme, fp8_in_blocks

ROWWISE = Scheme("fp8", inputs="per-token")
STATIC = Scheme("fp8", outputs_per_scale=WHOLE, inputs="static")


class Fp8(Format):
    def __init__(self, config: Config, scheme: Scheme) -> None:
        self._scheme, self.name, self.group_inputs = scheme, scheme.name, scheme.inputs_per_scale
        self._exclusions = Exclusions(config, "modules_to_not_convert", "ignored_layers")

    def scheme_of(self, module: str) -> Scheme | None:
        return None if module == HEAD or module in self._exclusions else self._scheme

    def read(self, module: StoredModule) -> Codes | None:
        header = module.header("weight")
        if header is None or header.dtype != "F8_E4M3":
            return None
        return read_fp8_module(module, self._scheme)


def read_fp8_module(module: StoredModule, scheme: Scheme) -> Codes:
    if module.is_conv1d:
        module.refuse("weight", "is a Conv1D's, for which FP8 formats define no layout")
    values = module.read_rows("weight", ("F8_E4M3",), module.shape, module.index[0])
    # In spite of its name, weight_scale_inv multiplies too.
    leaf = "weight_scale_inv" if module.header("weight_scale_inv") else "weight_scale"
    scales, input_scale = module.read_scales(leaf, module.grid(scheme)), None
    if scheme.inputs == "static":
        leaf = "activation_scale" if module.header("activation_scale") else "input_scale"
        input_scale = module.read_positive(leaf)
    # FBGEMM clips a token's outliers to this. Here its scale always covers them.
    module.read_any("input_scale_ub")
    return module.codes(scheme, values[:, module.index[1]], scales, input_scale=input_scale)


def read_fp8(config: Config) -> Fp8:
    config.require("fmt", "e4m3")
    config.require("scale_fmt", "float", "ue8m0")
    # GPTQModel's FP8 has the same names for scales that divide.
    config.forbid("weight_scale_semantics", "store_dtype", "modules_to_convert")
    is_static = config.require("activation_scheme", "dynamic", "static") == "static"
    if config.values.get("weight_block_size") is None:
        return Fp8(config, STATIC if is_static else Scheme("fp8", WHOLE, inputs="per-token"))
    if is_static:
        config.refuse("activation_scheme", "with weight_block_size it must be dynamic")
    return Fp8(config, fp8_in_blocks(*read_block_size(config, "weight_block_size")))


def read_fbgemm(config: Config) -> Fp8:
    return Fp8(config, ROWWISE)
