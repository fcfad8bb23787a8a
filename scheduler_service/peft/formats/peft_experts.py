"""Reads what a peft file has for routed experts, and stacks it by projection.

Until transformers 5 each expert's projection was a module with an A and a B of its own. Now a
layer's experts are two parameters, `gate_up_proj` and `down_proj`, and each has one A and one B.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from octavo_api.v1.worker_pb2 import AdapterModule
from scheduler_service.peft.formats.fit import check_shape
from scheduler_service.peft.formats.peft_config import PeftConfig
from scheduler_service.peft.formats.spellings import WRAPPER, find_module
from scheduler_service.peft.formats.stored_file import ImportedModule
from scheduler_service.peft.formats.tensors import ComputedTensor, Floats, Tensor
from scheduler_service.peft.refusals import refuse

_KEY = re.compile(
    r"(.+\.experts)(|\.base_layer|\.(?:0|[1-9][0-9]{0,8})\.\w+)\.lora_([AB])\.weight", re.ASCII
)
_MIXTRAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}

_Served = Mapping[str, AdapterModule]


class _Factors(NamedTuple):
    a: Tensor
    b: Tensor
    rank: int
    scale: float


def take_experts(
    tensors: dict[str, Tensor], served: _Served, config: PeftConfig
) -> dict[str, ImportedModule]:
    """Removes from `tensors` those that it imports. `served` has only the modules of experts."""
    groups: defaultdict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
    for key in list(tensors):
        if found := _KEY.fullmatch(key.removeprefix(WRAPPER)):
            tensor = tensors.pop(key)
            if groups[found[1], found[2]].setdefault(found[3], tensor) is not tensor:
                raise refuse(key, "is given twice")
    imported: dict[str, ImportedModule] = {}
    per_expert: defaultdict[str, dict[int, _Factors]] = defaultdict(dict)
    for (experts, rest), group in groups.items():
        label = next(iter(group.values())).label
        if len(group) < 2:
            raise refuse(label, "the module needs both its A and its B")
        if config.uses_dora:
            raise refuse("use_dora", "is not supported on routed experts")
        if rest in ("", ".base_layer"):
            fused = _import_fused(experts, bool(rest), group, served, config)
            is_repeated = bool(fused.keys() & (imported.keys() | per_expert.keys()))
            imported |= fused
        else:
            name, number, factors = _read_one_expert(experts, rest, group, served, config)
            is_repeated = (
                name in imported or per_expert[name].setdefault(number, factors) is not factors
            )
        if is_repeated:
            raise refuse(label, "its module is given twice")
    return imported | {name: _stack(served[name], own) for name, own in per_expert.items()}


def _module(spelling: str, tensor: Tensor, served: _Served) -> AdapterModule:
    if module := find_module(spelling, served):
        return module
    raise refuse(tensor.label, "the served model has no such experts")


def _common_dtype(tensors: Iterable[Tensor]) -> str:
    dtypes = {tensor.stored_dtype for tensor in tensors}
    return dtypes.pop() if len(dtypes) == 1 else "F32"


def _read_one_expert(
    experts: str, rest: str, group: Mapping[str, Tensor], served: _Served, config: PeftConfig
) -> tuple[str, int, _Factors]:
    """`rest` is like ".3.up_proj". Returns the served module's name and the expert's number."""
    spelling, (_, number, projection), a = experts + rest, rest.split("."), group["A"]
    module = _module(f"{experts}.{_MIXTRAL_NAMES.get(projection, projection)}", a, served)
    if int(number) >= module.num_experts:
        raise refuse(a.label, f"the served model has only {module.num_experts} experts a layer")
    if field := config.field_that_omits(spelling):
        raise refuse(a.label, f"would go unused, as {field} leaves the module out")
    rank = config.rank(spelling)
    check_shape(a, (rank, module.num_inputs), rank)
    check_shape(group["B"], (module.num_outputs, rank), rank)
    return module.name, int(number), _Factors(a, group["B"], rank, config.scale(spelling, rank))


def _stack(module: AdapterModule, experts: Mapping[int, _Factors]) -> ImportedModule:
    """Stacks the experts' matrices, padding with zeros those that have a lower rank or none."""
    rank = max(own.rank for own in experts.values())
    scales = {own.scale for own in experts.values()}
    has_one_scale = len(scales) == 1

    def matrices(part: str, shape: tuple[int, int]) -> Iterator[Floats]:
        for number in range(module.num_experts):
            matrix = np.zeros(shape, np.float32)
            if (own := experts.get(number)) and part == "a":
                matrix[: own.rank] = own.a.values()
            elif own:
                with np.errstate(over="ignore"):
                    matrix[:, : own.rank] = own.b.values() * (1 if has_one_scale else own.scale)
            yield matrix

    sources = (it for own in experts.values() for it in (own.a, own.b))
    dtype = _common_dtype(sources) if has_one_scale else "F32"
    shapes = {"a": (rank, module.num_inputs), "b": (module.num_outputs, rank)}
    tensors: dict[str, Tensor] = {
        part: ComputedTensor(
            module.name, dtype, (module.num_experts, *shape), make=partial(matrices, part, shape)
        )
        for part, shape in shapes.items()
    }
    return ImportedModule(tensors, scales.pop() if has_one_scale else 1.0)


def _import_fused(
    experts: str, is_inner: bool, group: Mapping[str, Tensor], served: _Served, config: PeftConfig
) -> dict[str, ImportedModule]:
    """The file does not name the tensors' parameter, so it is inferred from their nesting."""
    # gpt-oss's gate and up outputs are interleaved, so they are served as one module.
    is_interleaved = find_module(f"{experts}.gate_up_proj", served) is not None
    is_gated = is_interleaved or find_module(f"{experts}.gate_proj", served) is not None
    # peft wraps the experts once for each parameter that it targets, in this order.
    parameters = ("gate_up_proj" if is_gated else "up_proj", "down_proj")
    targeted = [it for it in parameters if config.targets_parameter(f"{experts}.{it}")]
    if len(targeted) <= is_inner:
        raise refuse(group["A"].label, "would go unused, as target_parameters leaves it out")
    parameter = targeted[0 if is_inner else -1]
    is_halved = parameter == "gate_up_proj" and not is_interleaved
    names = ("gate_proj", "up_proj") if is_halved else (parameter,)
    modules = [_module(f"{experts}.{it}", group["A"], served) for it in names]
    count, inputs, width = modules[0].num_experts, modules[0].num_inputs, modules[0].num_outputs
    rank = config.rank(f"{experts}.{parameter}")
    # gpt-oss's weights really are [experts, inputs, outputs], as old peft took them all to be.
    is_transposed = config.transposes_experts and not is_interleaved
    sides = (inputs, width * len(modules))
    a_side, b_side = sides[::-1] if is_transposed else sides
    check_shape(group["A"], (count * rank, a_side), rank)
    check_shape(group["B"], (b_side, rank * count), rank)

    def matrices(part: str, outputs: slice) -> Iterator[Floats]:
        # A's rows go expert by expert, and B's columns rank by rank.
        if (part == "a") != is_transposed:
            stack = group["A"].values().reshape(count, rank, a_side)
        else:
            stack = group["B"].values().reshape(b_side, rank, count).T
        return iter(stack if part == "a" else stack[:, :, outputs].swapaxes(1, 2))

    imported, dtype = {}, _common_dtype(group.values())
    for index, module in enumerate(modules):
        own = slice(index * width, (index + 1) * width)
        tensors: dict[str, Tensor] = {
            part: ComputedTensor(module.name, dtype, shape, make=partial(matrices, part, own))
            for part, shape in (("a", (count, rank, inputs)), ("b", (count, width, rank)))
        }
        imported[module.name] = ImportedModule(
            tensors, config.scale(f"{experts}.{parameter}", rank)
        )
    return imported
