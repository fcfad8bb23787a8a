"""A vision transformer in plain PyTorch, since transformers' version waits for the device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_worker.device.transfer import upload
from gpu_worker.layers.activations import Activation
from gpu_worker.layers.norm import LayerNorm
from gpu_worker.loading.weights import Weights
from gpu_worker.vision.pieces import Piece
from octavo_api.v1.executor_pb2 import ImageConfig

# cuDNN's backend is left out, because it compiles for each new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class VisionShape:
    width: int
    mlp_size: int
    num_layers: int
    num_heads: int
    activation: Activation


class Dense(NamedTuple):
    """A linear layer that is never split among ranks, quantised, streamed or adapted."""

    weight: Tensor
    bias: Tensor | None

    @classmethod
    def load(cls, weights: Weights, name: str, num_inputs: int, num_outputs: int) -> "Dense":
        weight = weights.read(f"{name}.weight", num_outputs, num_inputs)
        return cls(weight, weights.read(f"{name}.bias", num_outputs))

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Block(NamedTuple):
    attention_norm: LayerNorm
    qkv: Dense
    output: Dense
    mlp_norm: LayerNorm
    up: Dense
    down: Dense


class VisionEncoder(ABC):
    blocks: list[Block]

    def __init__(self, config: ImageConfig, shape: VisionShape, weights: Weights) -> None:
        self.config, self.device, self.dtype = config, weights.device, weights.dtype
        self._shape = shape
        self._gains, self._offsets = (
            torch.tensor(values[:] * config.patch_size**2, device=weights.device)
            for values in (config.gains, config.offsets)
        )

    def __call__(self, pieces: Sequence[Piece]) -> Tensor:
        """Return [tokens, the language model's width]. Adjacent pieces of one length batch."""
        patches = torch.cat([upload(piece.patches, self.device) for piece in pieces])
        x = self._embed(torch.addcmul(self._offsets, patches, self._gains).to(self.dtype))
        turns, lengths = self._turns(pieces), (len(piece.patches) for piece in pieces)
        runs = [(len(list(run)), length) for length, run in groupby(lengths)]
        with sdpa_kernel(_BACKENDS):
            for block in self.blocks:
                x += block.output(self._attend(block.qkv(block.attention_norm(x)), turns, runs))
                x += block.down(self._shape.activation(block.up(block.mlp_norm(x))))
        return self._merge(x)

    @abstractmethod
    def _embed(self, patches: Tensor) -> Tensor: ...

    @abstractmethod
    def _merge(self, x: Tensor) -> Tensor:
        """Merge the rows of neighbouring patches into one row for each token."""

    def _turns(self, pieces: Sequence[Piece]) -> Tensor | None:
        """Return the RoPE rotation of each pair in a head, complex [patches, head dim / 2]."""
        return None

    def _attend(self, qkv: Tensor, turns: Tensor | None, runs: list[tuple[int, int]]) -> Tensor:
        """Attend within each piece. A run gives a number of pieces and the patches in each."""
        heads = qkv.view(len(qkv), 3, self._shape.num_heads, -1)
        if turns is not None:
            pairs = heads[:, :2].unflatten(3, (-1, 2))
            turned = torch.view_as_complex(pairs.float()) * turns[:, None, None]
            pairs.copy_(torch.view_as_real(turned))
        attended = []
        for run, own in zip(runs, heads.split([n * length for n, length in runs]), strict=True):
            queries, keys, values = own.unflatten(0, run).permute(2, 0, 3, 1, 4).unbind()
            output = F.scaled_dot_product_attention(queries, keys, values)
            attended.append(output.transpose(1, 2).reshape(len(own), -1))
        return torch.cat(attended) if len(attended) > 1 else attended[0]
