"""Makes one matrix of modules that share an input, however each of them is stored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpu_worker.loading.matrix import DenseMatrix, Matrix
from gpu_worker.loading.weights import MatrixSource
from gpu_worker.quantization.codes import Codes
from gpu_worker.quantization.matrices import make_matrix
from octavo_api.runtime.process import StartupError


def fuse(source: MatrixSource, parts: Sequence[Codes | Tensor], dtype: torch.dtype) -> Matrix:
    """`parts` are those of the source as they were read. A tensor is an unquantised module's."""
    if source.num_experts:
        return _fuse_experts(source, parts, dtype)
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
        y = torch.cat([part.matmul(x, None, None) for part in self.parts], dim=1, out=out)
        return y if bias is None else y.add_(bias)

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


def _fuse_experts(
    source: MatrixSource, parts: Sequence[Codes | Tensor], dtype: torch.dtype
) -> Matrix:
    """The grouped matmul reads all the experts in one format, and never quantises its inputs."""
    run = [
        replace(part, quantizes_inputs=False, input_scale=None) if isinstance(part, Codes) else part
        for part in parts
    ]
    for wanted, part in zip(source.parts, run, strict=True):
        if isinstance(part, Codes) and part.input_order is not None:
            raise StartupError(
                f"{wanted.module} has its quantisation groups in activation order (desc_act or "
                "actorder), which is not supported for experts"
            )
        if not _share_a_matmul(run[0], part):
            raise StartupError(
                f"{wanted.module} is not quantised like {source.parts[0].module}, "
                "and a layer's experts must all be alike"
            )
    return _matrix(run, dtype, is_grouped=True)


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
    joined = replace(
        codes[0],
        values=_rows([part.values for part in codes]),
        scales=_rows([part.scales for part in codes]),
        zeros=_rows(zeros) if zeros else None,
    )
    return make_matrix(joined, dtype)


def _rows(parts: list[Tensor]) -> Tensor:
    """Copies even a lone part, since a view would keep its whole module or file in memory."""
    as_bytes = parts[0].dtype == torch.float8_e4m3fn
    joined = torch.cat([part.view(torch.uint8) if as_bytes else part for part in parts])
    return joined.view(parts[0].dtype).contiguous()
