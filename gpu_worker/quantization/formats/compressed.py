"""compressed-tensors, which LLM Compressor writes."""

import re
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_worker.loading.config import Config
from gpu_worker.quantization.codes import Codes, Kind
from gpu_worker.quantization.formats.fp4 import read_mxfp4, read_nvfp4
from gpu_worker.quantization.formats.module_names import matches, short_name
from gpu_worker.quantization.formats.stored import (
    Format,
    StoredModule,
    centred,
    read_block_size,
    read_group_size,
    read_pattern,
)
from gpu_worker.quantization.schemes import MXFP4, NVFP4, WHOLE, Inputs, Scheme, fp8_in_blocks

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_FP4_FORMATS = {"nvfp4-pack-quantized": NVFP4, "mxfp4-pack-quantized": MXFP4}
_GROUP_KEYS = {"targets", "weights", "input_activations", "format"}
_ARGUMENT_KEYS = {
    *("type", "num_bits", "symmetric", "strategy", "group_size", "block_structure", "dynamic"),
    "actorder",
    # These only affected the calibration, or show in the tensors themselves.
    *("observer", "observer_kwargs", "scale_dtype", "zp_dtype"),
}


class _Group(NamedTuple):
    scheme: Scheme
    is_packed: bool
    is_symmetric: bool
    has_act_order: bool


class CompressedTensors(Format):
    def __init__(self, config: Config) -> None:
        config.forbid("transform_config", "moe_sparsity_config")
        config.section("sparsity_config").require("format", "dense")
        # Early versions left the status of a compressed model at "frozen".
        config.require("quantization_status", "compressed", "frozen")
        self._patterns: dict[str, re.Pattern[str]] = {}
        self._ignored = set(self._read_targets(config, "ignore"))
        self._groups: dict[str, _Group] = {}  # by target
        sections = config.section("config_groups")
        for section in map(sections.section, sections.values):
            group = _read_group(section, config)
            self._groups |= dict.fromkeys(self._read_targets(section, "targets"), group)
        # With mixed groups, the model is named for the default group, which is likely the largest.
        main = self._groups.get("Linear") or next(iter(self._groups.values()), None)
        self.name = main.scheme.name if main else ""
        sizes = (group.scheme.inputs_per_scale for group in self._groups.values())
        self.group_inputs = max(sizes, default=WHOLE)

    def scheme_of(self, module: str) -> Scheme | None:
        group = self._group_of(module)
        return group.scheme if group else None

    def read(self, module: StoredModule) -> Codes | None:
        group = self._group_of(module.name)
        # "Linear" is a class, and modules of others, such as Conv1D and stacks, are left alone.
        is_left = module.has_plain_weight() and not module.header("weight_scale")
        if group is None or is_left:
            return None
        if group.scheme.is_fp4:
            return _read_fp4(module, group.scheme)
        scheme, grid = group.scheme, module.grid(group.scheme)
        numbers = (
            module.read_group_numbers("weight_g_idx", grid[1]) if group.has_act_order else None
        )
        is_static = scheme.inputs == "static"
        _require_zeros(module, "input_zero_point")
        return module.codes(
            scheme,
            _read_values(module, group),
            module.read_scales("weight_scale", grid),
            _read_zeros(module, group),
            numbers,
            module.read_positive("input_scale") if is_static else None,
        )

    def _read_targets(self, config: Config, key: str) -> list[str]:
        targets = config.names(key) or []
        for target in targets:
            if target.startswith("re:"):
                self._patterns[target] = read_pattern(config, key, target.removeprefix("re:"))
        return [short_name(target) for target in targets]

    def _group_of(self, module: str) -> _Group | None:
        """Tries the targets in the library's order: the name, the patterns, and the class."""
        patterns = (it for it in sorted(self._patterns) if matches(self._patterns[it], module))
        targets = [short_name(module), *patterns, "Linear"]
        if not self._ignored.isdisjoint(targets):
            return None
        return next((self._groups[it] for it in targets if it in self._groups), None)


def _read_group(group: Config, top: Config) -> _Group:
    _require_known(group, _GROUP_KEYS)
    for key in ("targets", "weights"):
        if not group.values.get(key):
            group.refuse(key, "every group must have it")
    holder = group if group.values.get("format") else top
    holder.get("format", str)
    packing = holder.require("format", *_FORMATS, *_FP4_FORMATS)
    is_packed, weights = packing == "pack-quantized", group.section("weights")
    _require_known(weights, _ARGUMENT_KEYS)
    weights.forbid("dynamic")
    if scheme := _FP4_FORMATS.get(packing):
        declared = [weights.values.get(key) for key in ("type", "num_bits", "group_size")]
        if declared != ["float", 4, scheme.inputs_per_scale]:
            holder.refuse("format", f"it needs 4-bit floats in groups of {scheme.inputs_per_scale}")
        weights.require("symmetric", True)
        weights.require("actorder", False, "weight", "static")
        # Whatever input_activations says, the inputs are not rounded.
        return _Group(scheme, True, True, False)
    kind, is_symmetric = _read_kind(weights), weights.get("symmetric", bool, True)
    if kind == "fp8" and is_packed:
        holder.refuse("format", "FP8 weights cannot be packed")
    if kind == "fp8" and not is_symmetric:
        weights.refuse("symmetric", "FP8 weights must be symmetric")
    sizes = _read_sizes(weights)
    inputs = _read_inputs(group, kind, sizes[1] != WHOLE)
    if inputs != "plain" and not is_symmetric:
        weights.refuse("symmetric", "with input_activations the weights must be symmetric")
    # "weight" and "static" change only the order in which the weights were rounded.
    order = weights.require("actorder", False, "weight", "static", "group", "dynamic", True)
    has_act_order = order in ("group", "dynamic", True)
    scheme = fp8_in_blocks(*sizes) if inputs == "per-group" else Scheme(kind, *sizes, inputs)
    return _Group(scheme, is_packed, is_symmetric, has_act_order)


def _require_known(config: Config, keys: set[str]) -> None:
    config.forbid(*sorted(config.values.keys() - keys))


def _read_kind(arguments: Config) -> Kind:
    if arguments.require("type", "int", "float") == "float":
        arguments.require("num_bits", 8)
        return "fp8"
    return "int8" if arguments.require("num_bits", 8, 4) == 8 else "int4"


def _read_sizes(weights: Config) -> tuple[int, int]:
    """Returns how many outputs and how many inputs share a scale."""
    implied = "tensor" if weights.values.get("group_size") is None else "group"
    others = sorted({"tensor", "channel", "group", "block"} - {implied})
    strategy = weights.require("strategy", implied, *others)
    if strategy == "block":
        return read_block_size(weights, "block_structure")
    if strategy == "group":
        return 1, read_group_size(weights)
    return (WHOLE if strategy == "tensor" else 1), WHOLE


def _read_inputs(group: Config, kind: Kind, has_groups: bool) -> Inputs:
    inputs = group.section("input_activations")
    if not inputs.values:
        return "plain"
    _require_known(inputs, _ARGUMENT_KEYS)
    if kind == "int4" or _read_kind(inputs) != kind:
        group.refuse("input_activations", "they must have 8 bits, and the type of the weights")
    inputs.require("symmetric", True)
    is_dynamic = inputs.require("dynamic", False, True)
    if has_groups:
        if kind != "fp8" or not is_dynamic:
            group.refuse("input_activations", "with groups or blocks they must be dynamic FP8")
        return "per-group"
    inputs.require("strategy", "tensor", *["token"] * is_dynamic)
    return "per-token" if is_dynamic else "static"


def _read_fp4(module: StoredModule, scheme: Scheme) -> Codes:
    module.read_any("input_global_scale")
    if scheme == MXFP4:
        return read_mxfp4(module, "weight_packed")
    # Unlike Model Optimizer's, this global scale divides.
    return read_nvfp4(module, "weight_packed", 1 / module.read_positive("weight_global_scale"))


def _read_values(module: StoredModule, group: _Group) -> Tensor:
    kind = group.scheme.kind
    if not group.is_packed:
        dtype = "F8_E4M3" if kind == "fp8" else "I8"
        values = module.read("weight", (dtype,), module.shape, module.index)
        if kind == "int4" and (values.min() < -8 or values.max() > 7):
            module.refuse("weight", "has values beyond 4 bits")
        return (values + 8).to(torch.uint8) if kind == "int4" else values
    if tuple(module.read("weight_shape", ("I32", "I64"), (2,)).tolist()) != module.shape:
        module.refuse("weight_shape", f"is not the {list(module.shape)} that config.json calls for")
    values = module.read_packed("weight_packed", _num_bits(kind), module.shape, 1, module.index)
    return centred(values, kind)


def _read_zeros(module: StoredModule, group: _Group) -> Tensor | None:
    leaf, kind, grid = "weight_zero_point", group.scheme.kind, module.grid(group.scheme)
    if group.is_symmetric:
        _require_zeros(module, leaf)
        return None
    # They are packed only for some strategies, and early versions never packed them.
    if (header := module.header(leaf)) and header.dtype == "I32":
        return centred(module.read_packed(leaf, _num_bits(kind), grid, 0), kind)
    return module.read_grid(leaf, ("I8",), grid) + 8 * (kind == "int4")


def _require_zeros(module: StoredModule, leaf: str) -> None:
    """Refuses a symmetric scheme's zero points unless they are 0. Early versions stored them."""
    if (zeros := module.read_any(leaf)) is not None and zeros.float().any():
        module.refuse(leaf, "is not 0, and config.json calls it symmetric")


def _num_bits(kind: Kind) -> int:
    return 4 if kind == "int4" else 8
