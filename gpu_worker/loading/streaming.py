"""Keeps a share of the layers' weights in host memory, and fetches each just before its use."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from gpu_worker.device.host_pages import HostPages
from gpu_worker.loading.matrix import Matrix
from gpu_worker.loading.weights import MatrixReader, MatrixSource, Weights
from octavo_api.runtime.process import StartupError
from octavo_kernels.elementwise.activation_kinds import Activation
from octavo_kernels.gemm.quantized_weight import QuantizedWeight, Tokens
from octavo_kernels.moe.epilogue import Epilogue
from octavo_kernels.moe.tiles import Routing

# One buffer is being read while the next is being filled.
_NUM_BUFFERS = 2
_ALIGNMENT_BYTES = 256

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _Streamed(Matrix):
    stream: "WeightStream"
    number: int

    def matmul(self, x: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
        return self.stream.take_turn(self.number).matmul(x, bias, out)

    def gated_matmul(
        self, x: Tensor, bias: Tensor | None, activation: Activation, after: QuantizedWeight | None
    ) -> Tokens:
        return self.stream.take_turn(self.number).gated_matmul(x, bias, activation, after)

    def grouped_matmul(self, x: Tensor, routing: Routing, epilogue: Epilogue) -> Tensor:
        return self.stream.take_turn(self.number).grouped_matmul(x, routing, epilogue)

    def dense(self) -> Tensor:
        return self.stream.borrow(self.number).dense()

    def select(self, rows: range) -> Matrix:
        return self.stream.borrow(self.number).select(rows)

    @property
    def num_bytes(self) -> int:
        return self.stream.num_bytes(self.number)


@dataclass(frozen=True)
class _Parked:
    shapes: Matrix  # its tensors hold no values
    data: Tensor  # those tensors' bytes, each aligned

    def within(self, data: Tensor) -> Matrix:
        views, start = {}, 0
        for name, like in self.shapes.tensors().items():
            views[name] = data[start : start + like.nbytes].view(like.dtype).view(like.shape)
            start += _aligned(like.nbytes)
        return replace(self.shapes, **views)  # type: ignore[arg-type]


class WeightStream:
    """Streams matrices, which a model must read in the order in which its forward pass uses them.

    The streamed ones are spread evenly among the rest, whose matmuls then hide some copying.
    Every copy starts and ends within one pass, so a CUDA graph can hold them all.
    """

    def __init__(
        self, weights: Weights, resident_share: float, check_host_bytes: Callable[[int], None]
    ) -> None:
        """`check_host_bytes` raises if the host cannot hold that many bytes."""
        self._device = weights.device
        self._check_host_bytes = check_host_bytes
        self._resident_share = resident_share
        self._parked: list[_Parked] = []
        self._num_bytes = self._num_parked_bytes = 0
        self._buffers: list[Tensor] = []
        self._views: list[Matrix] = []
        self._copier: torch.cuda.Stream | None = None
        self._fetched = -1  # the matrix whose copy has been started for its turn
        if resident_share < 1:
            weights.matrix_reader = partial(self._read, weights.matrix_reader)

    @property
    def num_host_bytes(self) -> int:
        return self._num_parked_bytes

    def start(self) -> None:
        """Allocates the device's buffers. Call it once the model has loaded."""
        if not self._parked:
            return
        size = max(len(parked.data) for parked in self._parked)
        self._buffers = [*torch.empty(_NUM_BUFFERS, size, dtype=torch.uint8, device=self._device)]
        self._views = [it.within(self._buffer(n)) for n, it in enumerate(self._parked)]
        self._copier = torch.cuda.Stream() if self._device.type == "cuda" else None
        gib = (self._num_parked_bytes / 2**30, self._num_bytes / 2**30)
        logger.info("streaming %.2f GiB of the layers' %.2f GiB from the host", *gib)

    def take_turn(self, number: int) -> Matrix:
        """Returns a matrix on the device, to be used at once, and starts to fetch the next."""
        if self._fetched != number:
            self._fetch(number)
        if self._copier:
            torch.cuda.current_stream().wait_stream(self._copier)
        self._fetched = -1
        if number + 1 < len(self._parked):
            self._fetch(number + 1)
        return self._views[number]

    def borrow(self, number: int) -> Matrix:
        """Returns a copy of a matrix on the device. Any thread may call this."""
        parked = self._parked[number]
        return parked.within(parked.data.to(self._device))

    def num_bytes(self, number: int) -> int:
        return len(self._parked[number].data)

    def _fetch(self, number: int) -> None:
        if self._copier:
            # The buffer's last reader has been launched, and nothing later need be waited for.
            self._copier.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._copier):
            self._buffer(number).copy_(self._parked[number].data, non_blocking=True)
        self._fetched = number

    def _buffer(self, number: int) -> Tensor:
        return self._buffers[number % _NUM_BUFFERS][: len(self._parked[number].data)]

    def _read(self, read: MatrixReader, weights: Weights, source: MatrixSource) -> Matrix:
        matrix = read(weights, source)
        if source.is_sensitive:
            return matrix
        self._num_bytes += matrix.num_bytes
        owed = (1 - self._resident_share) * self._num_bytes - self._num_parked_bytes
        if owed < matrix.num_bytes / 2:
            return matrix
        self._num_parked_bytes += matrix.num_bytes
        # The system would grant the pages, and kill the process as they are filled.
        self._check_host_bytes(self._num_parked_bytes)
        tensors = {k: v.to_dense() if v.is_mkldnn else v for k, v in matrix.tensors().items()}
        shapes = replace(matrix, **{k: v.to("meta") for k, v in tensors.items()})  # type: ignore[arg-type]
        size = sum(_aligned(tensor.nbytes) for tensor in tensors.values())
        try:
            pages = HostPages(1, size, 1, torch.uint8, is_pinned=self._device.type == "cuda")
            parked = _Parked(shapes, pages.view(0, 1)[0])
        except (OSError, RuntimeError) as error:
            raise StartupError(f"--gpu-weights-percent: cannot pin host memory: {error}") from None
        for name, target in parked.within(parked.data).tensors().items():
            target.copy_(tensors[name])
        self._parked.append(parked)
        return _Streamed(matrix.num_outputs, matrix.num_inputs, self, len(self._parked) - 1)


def _aligned(num_bytes: int) -> int:
    return -(-num_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
