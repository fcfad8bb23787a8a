"""The parts of a benchmark case: the model's sizes, a device, and the work to time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

TOKENS_PER_BLOCK = 16

Call = Callable[[], object]


@dataclass(frozen=True)
class Sizes:
    name: str
    num_layers: int
    hidden: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    mlp: int
    vocab: int
    num_rows: int  # of a full batch
    step_tokens: int  # of a full step
    # These three are lengths of contexts.
    short_tokens: int
    chat_tokens: int
    long_tokens: int

    @property
    def token_counts(self) -> tuple[int, ...]:
        return 1, self.num_rows, self.step_tokens

    @property
    def qkv(self) -> int:
        return (self.num_heads + 2 * self.num_kv_heads) * self.head_dim

    @property
    def linears(self) -> dict[str, tuple[int, tuple[int, ...]]]:
        """Returns each fused matmul of a layer: its inputs, and the widths of its modules."""
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        return {
            "qkv": (self.hidden, (queries, keys, keys)),
            "output": (queries, (self.hidden,)),
            "gate and up": (self.hidden, (self.mlp, self.mlp)),
            "down": (self.mlp, (self.hidden,)),
        }


STANDARD = Sizes(
    "Llama 3.1 8B's shape",
    num_layers=32,
    hidden=4096,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    mlp=14336,
    vocab=128256,
    num_rows=256,
    step_tokens=8192,
    short_tokens=128,
    chat_tokens=720,
    long_tokens=4096,
)
SMALL = Sizes(
    "a small shape",
    num_layers=2,
    hidden=64,
    num_heads=4,
    num_kv_heads=2,
    head_dim=16,
    mlp=128,
    vocab=512,
    num_rows=16,
    step_tokens=128,
    short_tokens=8,
    chat_tokens=24,
    long_tokens=64,
)


@dataclass(frozen=True)
class Setup:
    sizes: Sizes
    dtype: torch.dtype
    device: torch.device

    def random(self, *shape: int, std: float = 1.0) -> Tensor:
        """Returns random values, because on zeros a GPU draws less power and runs faster."""
        return torch.empty(shape, dtype=self.dtype, device=self.device).normal_(std=std)

    def ints(self, values: ArrayLike) -> Tensor:
        return torch.from_numpy(np.array(values, np.int32, order="C")).to(self.device)

    def kv_layers(self, num_blocks: int) -> Iterator[Tensor]:
        """Yields the layers of a pool like a worker's, whose wide stride costs TLB misses."""
        sizes = self.sizes
        block = (2, sizes.num_kv_heads, TOKENS_PER_BLOCK, sizes.head_dim)
        num_layers = sizes.num_layers
        if self.device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(self.device)
            layer_bytes = num_blocks * int(np.prod(block)) * self.dtype.itemsize
            num_layers = max(min(num_layers, free_bytes // 2 // layer_bytes), 1)
        pool = torch.empty(num_blocks, num_layers, *block, dtype=self.dtype, device=self.device)
        for layer in pool.unbind(1):
            yield layer.copy_(self.random(*layer.shape))


class Work(NamedTuple):
    """Equal calls on separate tensors, and the fewest bytes and operations that one call needs."""

    calls: Iterator[Call]
    num_bytes: int
    num_flops: int = 0


class Case(NamedTuple):
    name: str
    build: Callable[[], Work]
    calls_per_step: int
    is_prefill: bool = False
