"""Reads TensorRT-LLM's two arrays.

Each config row is a module id, a layer, a rank and perhaps is_dora. The weights' row of the
same number is A, then B with its scale already in it, then DoRA's gains, then zeros.
For routed experts it is every expert's A, and then every expert's B.
"""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from octavo_api.adapter_folder import TRTLLM_CONFIG, TRTLLM_WEIGHTS
from octavo_api.v1.worker_pb2 import AdapterCapacity, AdapterModule
from scheduler_service.peft.formats.stored_file import ImportedAdapter, ImportedModule
from scheduler_service.peft.formats.tensors import ITEM_BYTES, ComputedTensor, Tensor
from scheduler_service.peft.refusals import never_fits, refuse

MAX_ROWS = 1 << 14

_ID_NAMES = (
    *("attn_qkv", "attn_q", "attn_k", "attn_v", "attn_dense"),
    *("mlp_h_to_4h", "mlp_4h_to_h", "mlp_gate"),
    *("cross_attn_qkv", "cross_attn_q", "cross_attn_k", "cross_attn_v", "cross_attn_dense"),
    *("moe_h_to_4h", "moe_4h_to_h", "moe_gate", "moe_router", "mlp_router", "mlp_gate_up"),
)
_QKV = 0
_Q_K_V = (1, 2, 3)
_FUSED = {_QKV: _Q_K_V, 8: (9, 10, 11)}
_GATE_UP = "mlp.gate_up_proj"
# Despite their names, mlp_h_to_4h (5) is the gate, and mlp_gate (7) the up projection.
_IDS = {
    "attn.c_attn": _QKV,
    "self_attn.q_proj": 1,
    "self_attn.k_proj": 2,
    "self_attn.v_proj": 3,
    "self_attn.o_proj": 4,
    "attn.c_proj": 4,
    "mlp.gate_proj": 5,
    "mlp.c_fc": 5,
    "mlp.down_proj": 6,
    "mlp.c_proj": 6,
    "mlp.up_proj": 7,
    _GATE_UP: 5,
    "mlp.experts.gate_proj": 13,
    "mlp.experts.down_proj": 14,
    "mlp.experts.up_proj": 15,
    "mlp.gate": 16,
    # BART and Whisper
    "self_attn.out_proj": 4,
    **{f"encoder_attn.{name}_proj": 9 + n for n, name in enumerate(("q", "k", "v", "out"))},
    "fc1": 5,
    "fc2": 6,
    # T5
    **{f"layer.0.SelfAttention.{name}": 1 + n for n, name in enumerate("qkvo")},
    **{f"layer.1.EncDecAttention.{name}": 9 + n for n, name in enumerate("qkvo")},
    "layer.2.DenseReluDense.wi": 5,
    "layer.2.DenseReluDense.wi_0": 5,
    "layer.2.DenseReluDense.wo": 6,
    "layer.2.DenseReluDense.wi_1": 7,
}
# A row has only a layer's number, which always means the decoder's.
_IN_LAYER = re.compile(r"(?:(?!encoder|vision|visual)\D)*\.(\d+)\.(.*)")
_DTYPES = {"<f8": "F64", "<f4": "F32", "<f2": "F16", "|V2": "BF16"}

_Served = Mapping[tuple[int, int], AdapterModule]  # The key is the layer and the module id.


@dataclass(frozen=True)
class _Row:
    kind: int
    layer: int
    rank: int
    is_dora: bool
    weights: Tensor

    def view(self, start: int, *shape: int) -> Tensor:
        offset = self.weights.start + start * ITEM_BYTES[self.weights.dtype]
        return replace(self.weights, shape=shape, start=offset)

    def split(self, inputs: int, widths: list[int], *experts: int) -> list[dict[str, Tensor]]:
        """Returns the tensors of the modules that share this row's A and divide its outputs.

        For a module of routed experts, `experts` is their count.
        """
        b_start = math.prod(experts) * self.rank * inputs
        gain_start = b_start + math.prod(experts) * self.rank * sum(widths)
        end = gain_start + self.is_dora * sum(widths)
        (length,) = self.weights.shape
        label = self.weights.label
        if end > length:
            raise refuse(label, f"has {length} values, but the served model needs {end}")
        padding = self.view(end, length - end).chunks()
        if any(np.frombuffer(data, np.uint8).any() for data in padding):
            raise refuse(label, f"has values beyond the {end} that the served model would use")
        parts, first = [], 0
        for width in widths:
            tensors = {
                "a": self.view(0, *experts, self.rank, inputs),
                "b": self.view(b_start + first * self.rank, *experts, width, self.rank),
            }
            if self.is_dora:
                tensors["gain"] = self.view(gain_start + first, width)
            parts.append(tensors)
            first += width
        return parts


def import_trtllm(
    config_file: BinaryIO, weights_file: BinaryIO, capacity: AdapterCapacity
) -> ImportedAdapter:
    served = {}
    for module in capacity.modules:
        if (found := _IN_LAYER.fullmatch(module.name)) and found[2] in _IDS:
            served[int(found[1]), _IDS[found[2]]] = module
    imported: dict[str, ImportedModule] = {}
    qkv_rows: dict[int, dict[int, _Row]] = {}
    taken: set[tuple[int, int]] = set()
    for row in _read_rows(config_file, weights_file):
        claims = {(row.layer, kind) for kind in _FUSED.get(row.kind, [row.kind])}
        if claims & taken:
            raise refuse(row.weights.label, "an earlier row has the same module")
        taken |= claims
        if row.kind in _Q_K_V and (row.layer, _QKV) in served:
            qkv_rows.setdefault(row.layer, {})[row.kind] = row
            continue
        modules = _modules_of(row, served)
        for module, tensors in zip(modules, _tensors_of(row, modules), strict=True):
            imported[module.name] = ImportedModule(tensors)
    for layer, rows in qkv_rows.items():
        module = served[layer, _QKV]
        imported[module.name] = ImportedModule(_fuse(rows, module, capacity.max_rank))
    return ImportedAdapter(imported)


def _modules_of(row: _Row, served: _Served) -> list[AdapterModule]:
    is_split = row.kind in _FUSED and (row.layer, row.kind) not in served
    keys = [(row.layer, kind) for kind in (_FUSED[row.kind] if is_split else [row.kind])]
    if row.kind not in (*_IDS.values(), *_FUSED):
        raise refuse(row.weights.label, "this module id is not supported")
    if not all(key in served for key in keys):
        raise refuse(row.weights.label, "the served model has no such module")
    return [served[key] for key in keys]


def _tensors_of(row: _Row, modules: list[AdapterModule]) -> list[dict[str, Tensor]]:
    first = modules[0]
    is_gate_up = first.name.endswith(_GATE_UP)
    if row.is_dora and (first.num_experts or is_gate_up):
        raise refuse(row.weights.label, f"is_dora is not supported for {first.name}")
    experts = [first.num_experts] if first.num_experts else []
    parts = row.split(first.num_inputs, [module.num_outputs for module in modules], *experts)
    if is_gate_up:
        # TensorRT-LLM's converter puts the up projection's half of B first.
        b = parts[0]["b"]
        parts[0]["b"] = ComputedTensor(
            b.label, b.stored_dtype, b.shape, make=lambda: reversed(np.split(b.values(), 2))
        )
    return parts


def _fuse(rows: Mapping[int, _Row], module: AdapterModule, max_rank: int) -> dict[str, Tensor]:
    """Fuses separate q, k and v into one module, with the As stacked and B block-diagonal."""
    rank = sum(row.rank for row in rows.values())
    if rank > max_rank:
        raise never_fits(
            f"q, k and v make up {module.name} with rank {rank}, over the limit {max_rank}"
        )
    width = module.num_outputs // len(_Q_K_V)
    arrays: dict[str, np.ndarray[tuple[int, ...], np.dtype[np.float32]]] = {
        "a": np.zeros((rank, module.num_inputs), np.float32),
        "b": np.zeros((module.num_outputs, rank), np.float32),
    }
    if any(row.is_dora for row in rows.values()):
        arrays["gain"] = np.ones(module.num_outputs, np.float32)
    first = 0
    for kind, row in sorted(rows.items()):
        (own,) = row.split(module.num_inputs, [width])
        third = _Q_K_V.index(kind)
        outputs, ranks = slice(third * width, (third + 1) * width), slice(first, first + row.rank)
        arrays["a"][ranks] = own["a"].values()
        arrays["b"][outputs, ranks] = own["b"].values()
        if row.is_dora:
            arrays["gain"][outputs] = own["gain"].values()
        first += row.rank
    return {
        part: Tensor(module.name, "F32", array.shape, array.tobytes())
        for part, array in arrays.items()
    }


def _read_rows(config_file: BinaryIO, weights_file: BinaryIO) -> list[_Row]:
    table = _read_config(config_file)
    num_rows, length, dtype = _read_header(weights_file, TRTLLM_WEIGHTS)
    if dtype.str not in _DTYPES:
        raise refuse(TRTLLM_WEIGHTS, f"has type {dtype.str}, not a little-endian float type")
    if num_rows != len(table):
        raise refuse(TRTLLM_WEIGHTS, f"has {num_rows} rows, but {TRTLLM_CONFIG} has {len(table)}")
    rows, start = [], weights_file.tell()
    for index, (kind, layer, rank, *rest) in enumerate(table):
        if not 0 <= kind < len(_ID_NAMES):
            raise refuse(TRTLLM_CONFIG, f"row {index} has the unknown module id {kind}")
        if rank <= 0:
            raise refuse(TRTLLM_CONFIG, f"row {index} has rank {rank}")
        if rest not in ([], [0], [1]):
            raise refuse(TRTLLM_CONFIG, f"row {index} has is_dora {rest[0]}, not 0 or 1")
        label = f"{TRTLLM_WEIGHTS} row {index} ({_ID_NAMES[kind]}, id {kind}, layer {layer})"
        offset = start + index * length * dtype.itemsize
        weights = Tensor(label, _DTYPES[dtype.str], (length,), weights_file, offset)
        rows.append(_Row(kind, layer, rank, rest == [1], weights))
    return rows


def _read_config(file: BinaryIO) -> list[list[int]]:
    num_rows, columns, dtype = _read_header(file, TRTLLM_CONFIG)
    if dtype.kind not in "iu" or columns not in (3, 4) or num_rows > MAX_ROWS:
        raise refuse(TRTLLM_CONFIG, f"must hold at most {MAX_ROWS} rows of 3 or 4 integers")
    file.seek(0)
    table: list[list[int]] = np.load(file, allow_pickle=False).reshape(num_rows, columns).tolist()
    return table


def _read_header(file: BinaryIO, label: str) -> tuple[int, int, np.dtype[Any]]:
    """Returns the array's rows, columns and type, and leaves the file at its first value."""
    try:
        readers = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
        shape, is_fortran, dtype = readers[npy.read_magic(file)](file)
    except OSError:
        raise
    except Exception:
        # numpy parses the header as Python, and lets the parser's many errors out.
        raise refuse(label, "is not a .npy file, or its header is damaged") from None
    if dtype.hasobject:
        raise refuse(label, "holds pickled objects")
    if len(shape) < 2 or shape[:-2] not in ((), (1,)) or min(shape) <= 0:
        raise refuse(label, f"has shape {list(shape)}, not [1, rows, columns] or [rows, columns]")
    if is_fortran and label == TRTLLM_WEIGHTS:
        raise refuse(label, "is in Fortran order; save it through numpy.ascontiguousarray")
    size, needed = os.fstat(file.fileno()).st_size, file.tell() + math.prod(shape) * dtype.itemsize
    if size != needed:
        raise refuse(label, f"has {size} bytes, but its header describes {needed}")
    return shape[-2], shape[-1], dtype
