"""MXFP4 and NVFP4 tensors, which every writer packs alike, and gpt-oss's own MXFP4 format."""

from dataclasses import replace

import torch
from torch import Tensor

from gpu_worker.quantization.codes import Codes
from gpu_worker.quantization.formats.stored import Format, StoredModule
from gpu_worker.quantization.schemes import MXFP4, NVFP4, Scheme

_NAN_EXPONENT = 255


class Mxfp4(Format):
    """Only stacked experts are quantised, each stack as a tensor of blocks and one of scales."""

    name, group_inputs = MXFP4.name, MXFP4.inputs_per_scale

    def scheme_of(self, module: str) -> Scheme | None:
        return MXFP4 if ".experts." in module else None

    def read(self, module: StoredModule) -> Codes | None:
        if not module.header("blocks"):
            return None
        grid = module.grid(MXFP4)
        blocks = module.read("blocks", ("U8",), (*grid, 16), module.index[:1])
        values = _unpack(blocks.flatten(1))[:, module.index[1]]
        exponents = module.read("scales", ("U8", "F8_E8M0"), grid)
        return module.codes(MXFP4, values, _powers_of_two(module, "scales", exponents))


def read_mxfp4(module: StoredModule, leaf: str) -> Codes:
    """Reads the packed values in `leaf`, and their exponents in weight_scale."""
    if module.is_transposed:
        module.refuse(leaf, "is stored as [inputs, outputs], for which MXFP4 has no layout")
    exponents = module.read("weight_scale", ("U8", "F8_E8M0"), module.grid(MXFP4))
    scales = _powers_of_two(module, "weight_scale", exponents)
    return module.codes(MXFP4, _read_values(module, leaf), scales)


def read_nvfp4(module: StoredModule, leaf: str, global_scale: Tensor) -> Codes:
    """Reads the packed values in `leaf`. `global_scale` multiplies those in weight_scale."""
    scales = module.read_grid("weight_scale", ("F8_E4M3",), module.grid(NVFP4))
    if scales.min() < 0:
        module.refuse("weight_scale", "is negative")
    codes = module.codes(NVFP4, _read_values(module, leaf), scales)
    return replace(codes, global_scales=global_scale.expand(len(codes.values)))


def _read_values(module: StoredModule, leaf: str) -> Tensor:
    (num_outputs, num_inputs), (rows, columns) = module.shape, module.index
    pairs = module.read_rows(leaf, ("U8",), (num_outputs, num_inputs // 2), rows)
    return _unpack(pairs)[:, columns]


def _unpack(pairs: Tensor) -> Tensor:
    """Each byte holds two neighbouring inputs, the first in its low bits."""
    return torch.stack((pairs & 15, pairs >> 4), 2).flatten(1)


def _powers_of_two(module: StoredModule, leaf: str, exponents: Tensor) -> Tensor:
    exponents = exponents.view(torch.uint8)
    if exponents.max() == _NAN_EXPONENT:
        module.refuse(leaf, "is not finite")
    return (exponents.int() << 23).view(torch.float32)
