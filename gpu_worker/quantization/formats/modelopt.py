"""NVIDIA's Model Optimizer: FP8, NVFP4 and MXFP4, for the whole model or mixed by layer."""

from gpu_worker.loading.config import Config
from gpu_worker.quantization.codes import Codes
from gpu_worker.quantization.formats.fp4 import read_mxfp4, read_nvfp4
from gpu_worker.quantization.formats.fp8 import ROWWISE, STATIC, read_fp8_module
from gpu_worker.quantization.formats.module_names import Exclusions, lineage, short_name
from gpu_worker.quantization.formats.stored import Format, StoredModule
from gpu_worker.quantization.schemes import FP8_BLOCKS, MXFP4, NVFP4, Scheme

_MIXED = "MIXED_PRECISION"
# The FP4 algorithms differ only in how they round activations, and here none are rounded.
_SCHEMES = {
    "FP8": STATIC,
    "FP8_PER_CHANNEL_PER_TOKEN": ROWWISE,
    "FP8_PB_WO": FP8_BLOCKS,
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), NVFP4),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), MXFP4),
}


class ModelOpt(Format):
    def __init__(self, config: Config) -> None:
        self._exclusions = Exclusions(config, "exclude_modules", "ignore")
        self._default, self._by_layer = None, {}
        if config.require("quant_algo", *_SCHEMES, _MIXED) == _MIXED:
            layers = config.section("quantized_layers")
            if not layers.values:
                config.refuse("quant_algo", "it needs quantized_layers")
            for name in layers.values:
                self._by_layer[short_name(name)] = _read_scheme(layers.section(name))
        else:
            self._default = _read_scheme(config)
        self.name = self._default.name if self._default else _MIXED
        schemes = [self._default] if self._default else self._by_layer.values()
        self.group_inputs = max(scheme.inputs_per_scale for scheme in schemes)

    def scheme_of(self, module: str) -> Scheme | None:
        return None if module in self._exclusions else self._declared(module)

    def read(self, module: StoredModule) -> Codes | None:
        scheme = self._declared(module.name)
        if scheme is None or module.has_plain_weight():
            return None
        if scheme.kind == "fp8":
            return read_fp8_module(module, scheme)
        module.read_any("input_scale")
        if scheme == MXFP4:
            return read_mxfp4(module, "weight")
        return read_nvfp4(module, "weight", module.read_positive("weight_scale_2"))

    def _declared(self, module: str) -> Scheme | None:
        """A layer's entry may name the module itself, or a parent such as all its experts."""
        own = (self._by_layer[name] for name in lineage(module) if name in self._by_layer)
        return next(own, self._default)


def _read_scheme(config: Config) -> Scheme:
    config.get("quant_algo", str)
    scheme = _SCHEMES[config.require("quant_algo", *_SCHEMES)]
    if scheme.inputs_per_scale:
        config.require("group_size", scheme.inputs_per_scale)
    return scheme
