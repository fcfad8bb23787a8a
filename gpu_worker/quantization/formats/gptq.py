"""GPTQ as AutoGPTQ and GPTQModel write it. A module's tensors show whether it is quantised."""

from typing import NamedTuple

from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import HEAD
from gpu_worker.quantization.codes import Codes
from gpu_worker.quantization.formats.module_names import matches
from gpu_worker.quantization.formats.stored import (
    Format,
    StoredModule,
    centred,
    read_group_size,
    read_pattern,
    unpack,
)
from gpu_worker.quantization.schemes import Scheme

# For each number of bits, this word has 1 in every place.
_ONES = {4: 0x11111111, 8: 0x01010101}


class _Layout(NamedTuple):
    num_bits: int
    scheme: Scheme
    has_act_order: bool
    has_lowered_zeros: bool


class Gptq(Format):
    def __init__(self, config: Config) -> None:
        self._layout = _read_layout(config)
        self.name = "W4A16_GPTQ" if self._layout.num_bits == 4 else "W8A16"
        self.group_inputs = self._layout.scheme.inputs_per_scale
        # The first pattern that matches a module overrides settings. "-:" leaves it unquantised.
        rules = config.section("dynamic")
        self._overrides = [
            (
                read_pattern(config, "dynamic", text.removeprefix("+:")),
                _read_layout(rules.section(text).with_defaults(config.values)),
            )
            for text in rules.values
            if not text.startswith("-:")
        ]
        self._skipped = [
            read_pattern(config, "dynamic", text.removeprefix("-:"))
            for text in rules.values
            if text.startswith("-:")
        ]

    def scheme_of(self, module: str) -> Scheme | None:
        if module == HEAD or any(matches(pattern, module) for pattern in self._skipped):
            return None
        return self._layout_of(module).scheme

    def read(self, module: StoredModule) -> Codes | None:
        if not module.header("qweight"):
            return None
        num_bits, scheme, has_act_order, has_lowered_zeros = self._layout_of(module.name)
        # In every stored tensor, the outputs are the last dimension.
        num_outputs, num_groups = module.grid(scheme)
        values = module.read_packed("qweight", num_bits, module.shape[::-1], 0, module.index[::-1])
        words = module.read("qzeros", ("I32",), (num_groups, -(-num_outputs * num_bits // 32)))
        if has_lowered_zeros:
            # The 1 is added to whole words, because lowering a zero of 0 borrowed from its
            # neighbour.
            words = words + _ONES[num_bits]
        zeros = unpack(words, num_bits, 1)[:, :num_outputs]
        scales = module.read_scales("scales", (num_groups, num_outputs))
        has_numbers = has_act_order or module.header("g_idx")
        numbers = module.read_group_numbers("g_idx", num_groups) if has_numbers else None
        values, zeros = centred(values, scheme.kind), centred(zeros, scheme.kind)
        return module.codes(scheme, values.T, scales.T, zeros.T, numbers)

    def _layout_of(self, module: str) -> _Layout:
        layouts = (layout for pattern, layout in self._overrides if matches(pattern, module))
        return next(layouts, self._layout)


def _read_layout(config: Config) -> _Layout:
    config.get("bits", int)
    num_bits = config.require("bits", *_ONES)
    config.require("pack_dtype", "int32")
    config.forbid("lm_head", "is_marlin_format", "rotation", "activation", "adapter")
    keys = [key for key in ("checkpoint_format", "format") if config.values.get(key)]
    formats = {config.require(key, "gptq", "gptq_v2") for key in keys}
    if len(formats) > 1:
        config.refuse("format", "checkpoint_format says otherwise")
    scheme = Scheme("int4" if num_bits == 4 else "int8", 1, read_group_size(config, 128))
    return _Layout(num_bits, scheme, config.get("desc_act", bool, False), "gptq_v2" not in formats)
