"""Makes one matrix of modules that share an input, however each of them is stored."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpu_worker.loading.matrix import DenseMatrix, Matrix
from gpu_worker.loading.weights import MatrixPart, MatrixSource
from gpu_worker.quantization.codes import Codes
from gpu_worker.quantization.matrices import make_matrix
from octavo_api.runtime.process import StartupError
from octavo_kernels.gemm.quantized_weight import FP8_BLOCK
from octavo_kernels.runtime.hardware import is_hopper

# Experts are packed in chunks of about this many weights, so that loading needs little memory.
_CHUNK_VALUES = 1 << 26

# A reader returns a module's codes, or its weight if it is unquantised.
PartReader = Callable[[MatrixPart], Codes | Tensor]


def fuse(source: MatrixSource, read_part: PartReader, dtype: torch.dtype) -> Matrix:
    if source.num_experts:
        return _fuse_experts(source, read_part, dtype)
    parts = [read_part(part) for part in source.parts]
    runs = [[parts[0]]]
    for part in parts[1:]:
        if _share_a_matmul(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    matrices = tuple(_matrix(run, dtype) for run in runs)
    if len(matrices) == 1:
        return matrices[0]
    return StackedMatrix(sum(it.num_outputs for it in matrices), matrices[0].num_inputs, matrices)


@dataclass(frozen=True, eq=False, init=False)
class StackedMatrix(Matrix):
    """Modules that each need a matmul of their own. Their outputs are concatenated."""

    parts: tuple[Matrix, ...]

    def __init__(
        self, num_outputs: int, num_inputs: int, parts: tuple[Matrix, ...], **moved: Tensor
    ) -> None:
        """`moved` lets `dataclasses.replace` take the names of `tensors`, as for any matrix."""
        super().__init__(num_outputs, num_inputs)
        rebuilt = []
        for index, part in enumerate(parts):
            own = {name: moved.get(f"{name}_{index}", it) for name, it in part.tensors().items()}
            rebuilt.append(replace(part, **own))  # type: ignore[arg-type]
        object.__setattr__(self, "parts", tuple(rebuilt))

    def matmul(self, x: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
        widths, absent = [part.num_outputs for part in self.parts], [None] * len(self.parts)
        biases = absent if bias is None else bias.split(widths)
        if len(x) != 1:
            ys = [part.matmul(x, own, None) for part, own in zip(self.parts, biases, strict=True)]
            return torch.cat(ys, dim=1, out=out)
        # Each part of a single row is contiguous, so a lone decode needs no copy.
        out = x.new_empty(1, self.num_outputs) if out is None else out
        for part, own, y in zip(self.parts, biases, out.split(widths, dim=1), strict=True):
            part.matmul(x, own, y)
        return out

    def dense(self) -> Tensor:
        return torch.cat([part.dense() for part in self.parts])

    def select(self, rows: range) -> Matrix:
        parts, first = [], 0
        for part in self.parts:
            if own := range(max(rows.start - first, 0), min(rows.stop - first, part.num_outputs)):
                parts.append(part.select(own))
            first += part.num_outputs
        return StackedMatrix(len(rows), self.num_inputs, tuple(parts))

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{name}_{index}": tensor
            for index, part in enumerate(self.parts)
            for name, tensor in part.tensors().items()
        }


def _fuse_experts(source: MatrixSource, read_part: PartReader, dtype: torch.dtype) -> Matrix:
    """Makes a matrix of a few experts at a time, and copies it into its place in the whole."""
    count, expert_parts = source.num_experts, len(source.parts) // source.num_experts
    expert_values = sum(it.num_outputs for it in source.parts[:expert_parts]) * source.num_inputs
    # The chunks are of equal size, so each of the whole's tensors divides evenly among them.
    most = max(_CHUNK_VALUES // expert_values, 1)
    num_chunks = next(n for n in range(1, count + 1) if count % n == 0 and count // n <= most)
    chunk_parts, first = len(source.parts) // num_chunks, None
    tensors: dict[str, Tensor] = {}
    for index in range(num_chunks):
        run = []
        for wanted in source.parts[index * chunk_parts :][:chunk_parts]:
            run.append(_as_expert(wanted, read_part(wanted)))
            first = run[0] if first is None else first
            if not _share_a_matmul(first, run[-1]):
                raise StartupError(
                    f"{wanted.module} is not quantised like {source.parts[0].module}, "
                    "and a layer's experts must all be alike"
                )
        chunk = _matrix(run, dtype, is_grouped=True)
        for name, own in chunk.tensors().items():
            dim = int(name == "groups")  # the dimension of the outputs
            if not index:
                shape = [n * num_chunks if axis == dim else n for axis, n in enumerate(own.shape)]
                tensors[name] = own.new_empty(shape)
            tensors[name].chunk(num_chunks, dim)[index].copy_(own)
    return replace(chunk, num_outputs=num_chunks * chunk.num_outputs, **tensors)  # type: ignore[arg-type]


def _as_expert(wanted: MatrixPart, part: Codes | Tensor) -> Codes | Tensor:
    """The grouped matmuls round their inputs only for FP8 in blocks."""
    if isinstance(part, Tensor):
        return part
    if part.input_order is not None:
        raise StartupError(
            f"{wanted.module} has its quantisation groups in activation order (desc_act or "
            "actorder), which is not supported for experts"
        )
    is_in_blocks = part.is_in_blocks and len(part.values) % FP8_BLOCK == 0
    return replace(part, quantizes_inputs=is_in_blocks, input_scale=None)


def _share_a_matmul(a: Codes | Tensor, b: Codes | Tensor) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor)
    forms = [(it.kind, it.scales.shape[1], it.zeros is None, it.quantizes_inputs) for it in (a, b)]
    return (
        forms[0] == forms[1]
        and _are_equal(a.input_order, b.input_order)
        and _are_equal(a.input_scale, b.input_scale)
    )


def _are_equal(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)


def _matrix(run: list[Codes | Tensor], dtype: torch.dtype, is_grouped: bool = False) -> Matrix:
    codes = [part for part in run if isinstance(part, Codes)]
    if not codes:
        return DenseMatrix.of(_rows([part for part in run if isinstance(part, Tensor)]), is_grouped)
    zeros = [part.zeros for part in codes if part.zeros is not None]
    global_scales = [part.global_scales for part in codes if part.global_scales is not None]
    joined = replace(
        codes[0],
        values=_rows([part.values for part in codes]),
        scales=_rows([part.scales for part in codes]),
        zeros=_rows(zeros) if zeros else None,
        global_scales=_rows(global_scales) if global_scales else None,
    )
    # Chunks of experts keep even zeros that are all 0, because every chunk must have one form.
    if joined.kind == "int8" and not (is_grouped or joined.zeros is None or joined.zeros.any()):
        joined = replace(joined, zeros=None)
    if joined.is_in_blocks:
        is_aligned = all(len(part.values) % FP8_BLOCK == 0 for part in codes[:-1])
        has_kernels = is_hopper(joined.values.device) and dtype != torch.float32
        joined = replace(joined, quantizes_inputs=is_aligned and has_kernels)
    return make_matrix(joined, dtype)


def _rows(parts: list[Tensor]) -> Tensor:
    """Copies even a lone part, since a view would keep its whole module or file in memory."""
    as_bytes = parts[0].dtype == torch.float8_e4m3fn
    joined = torch.cat([part.view(torch.uint8) if as_bytes else part for part in parts])
    return joined.view(parts[0].dtype).contiguous()
