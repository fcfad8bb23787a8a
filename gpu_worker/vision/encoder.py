"""The vision transformer that every family's encoder is built from.

It is plain PyTorch, since transformers' versions wait for the device.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_worker.device.transfer import upload
from gpu_worker.layers.activations import Activation
from gpu_worker.loading.weights import MatrixPart, MatrixSource, Weights
from gpu_worker.vision.pieces import Piece, token_order
from octavo_api.v1.executor_pb2 import ImageConfig

# cuDNN's backend is left out, because it compiles for each new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Layer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class VisionShape:
    width: int
    mlp_size: int
    num_layers: int
    num_heads: int
    activation: Activation
    norm_eps: float = 1e-6
    rope_theta: float = 0.0  # 0 if the encoder has no RoPE

    @property
    def head_dim(self) -> int:
        return self.width // self.num_heads


@dataclass(frozen=True)
class Dense:
    """A linear layer that is never split among ranks, quantised, streamed or adapted."""

    weight: Tensor
    bias: Tensor | None = None

    @classmethod
    def load(
        cls, weights: Weights, name: str, num_inputs: int, num_outputs: int, has_bias: bool = True
    ) -> "Dense":
        """A weight that the checkpoint holds quantised is widened to the model's dtype."""
        bias = weights.read(f"{name}.bias", num_outputs) if has_bias else None
        source = MatrixSource((MatrixPart(name, num_outputs),), num_inputs, is_sensitive=True)
        return cls(weights.read_matrix(source).dense(), bias)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


def chain(*layers: Layer) -> Layer:
    """Return a layer that applies the given ones in order."""
    return lambda x: reduce(lambda y, layer: layer(y), layers, x)


def rms_norm(size: int, eps: float, weight: Tensor | None = None) -> Layer:
    return partial(F.rms_norm, normalized_shape=(size,), weight=weight, eps=eps)


def gated(gate: Layer, activation: Activation, up: Layer) -> Layer:
    return lambda x: activation(gate(x)).mul_(up(x))


def paired(rows: Tensor, size: int) -> Tensor:
    """Interleave the halves of each run of `size` rows, so that RoPE's pairs are neighbours."""
    return torch.unflatten(rows, 0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)


class Block(NamedTuple):
    """One transformer block. Each of its layers includes its own norms."""

    qkv: Layer  # gives all the queries, then the keys, then the values
    output: Layer
    mlp: Layer
    is_windowed: bool = False


class Groups(NamedTuple):
    """Divides the patches of a pass into groups, each of which attends only to itself."""

    # Each run gives a number of adjacent groups and the patches in each. They form one batch.
    runs: list[tuple[int, int]]
    order: Tensor | None = None  # lists the patches group by group, if they are not so already

    @classmethod
    def of(cls, lengths: Iterable[int], order: Tensor | None = None) -> "Groups":
        return cls([(len(list(run)), length) for length, run in groupby(lengths)], order)


@dataclass
class PartialPass:
    """Holds a pass of the encoder between two of its blocks."""

    x: Tensor
    turns: Tensor | None
    wholes: Groups
    windows: Groups
    num_done: int = 0  # blocks
    features: list[Tensor] = field(default_factory=list)  # those of DeepStack so far


class VisionEncoder(ABC):
    """A subclass loads the layers below."""

    blocks: list[Block]
    merger: Layer  # turns the rows of neighbouring patches into one row for each token
    # DeepStack: these merge the outputs of earlier blocks too, by the block's index.
    early_mergers: Mapping[int, Layer] = {}
    attention_scale: float | None = None  # the default is 1 over the root of the head size

    def __init__(self, config: ImageConfig, shape: VisionShape, weights: Weights) -> None:
        self.config, self.device, self.dtype = config, weights.device, weights.dtype
        self._shape = shape
        self._gains, self._offsets = (
            torch.tensor(values[:] * config.patch_size**2, device=weights.device)
            for values in (config.gains, config.offsets)
        )

    def __call__(self, pieces: Sequence[Piece]) -> Tensor:
        """Return a row for each token: its embedding, followed by any DeepStack features."""
        return self.finish(self.begin(pieces))

    def begin(self, pieces: Sequence[Piece]) -> PartialPass:
        patches = torch.cat([upload(piece.patches, self.device) for piece in pieces])
        places = np.concatenate([token_order(it.grid, self.config.merge_size) for it in pieces])
        cells = upload(places, self.device)
        x = torch.addcmul(self._offsets, patches, self._gains).to(self.dtype)
        x = self._embed(x, cells, pieces)
        turns = self._turns(cells) if self._shape.rope_theta else None
        wholes = Groups.of(len(piece.patches) for piece in pieces)
        return PartialPass(x, turns, wholes, self._windows(pieces) or wholes)

    def advance(self, state: PartialPass, num_blocks: int) -> None:
        """Run the next blocks, or all that are left if those are fewer."""
        for block in self.blocks[state.num_done :][:num_blocks]:
            groups = state.windows if block.is_windowed else state.wholes
            state.x += block.output(self._attend(block.qkv(state.x), state.turns, groups))
            state.x += block.mlp(state.x)
            if merger := self.early_mergers.get(state.num_done):
                state.features.append(merger(state.x))
            state.num_done += 1

    def finish(self, state: PartialPass) -> Tensor:
        self.advance(state, len(self.blocks))
        return torch.cat([self.merger(state.x), *state.features], dim=1)

    @abstractmethod
    def _embed(self, patches: Tensor, cells: Tensor, pieces: Sequence[Piece]) -> Tensor:
        """Return the first block's input. `cells` has each patch's row and column in its piece."""

    def _windows(self, pieces: Sequence[Piece]) -> Groups | None:
        """Return the groups of the windowed blocks, if there are any."""
        return None

    def _turns(self, cells: Tensor) -> Tensor:
        """Return RoPE's rotations, complex [patches, head dim / 2].

        Half of a head's pairs turn with the first of a cell's numbers, and half with the second.
        """
        count = self._shape.head_dim // 4
        frequencies = self._shape.rope_theta ** -(torch.arange(count, device=self.device) / count)
        angles = (cells[:, :, None] * frequencies).flatten(1)
        return torch.complex(angles.cos(), angles.sin())

    def _attend(self, qkv: Tensor, turns: Tensor | None, groups: Groups) -> Tensor:
        heads = qkv.view(len(qkv), 3, self._shape.num_heads, -1)
        if turns is not None:
            pairs = heads[:, :2].unflatten(3, (-1, 2))
            turned = torch.view_as_complex(pairs.float()) * turns[:, None, None]
            pairs.copy_(torch.view_as_real(turned))
        runs, order = groups
        if order is not None:
            heads = heads.index_select(0, order)
        parts = []
        for run, own in zip(runs, heads.split([n * length for n, length in runs]), strict=True):
            queries, keys, values = own.unflatten(0, run).permute(2, 0, 3, 1, 4).unbind()
            with sdpa_kernel(_BACKENDS):
                part = F.scaled_dot_product_attention(
                    queries, keys, values, scale=self.attention_scale
                )
            parts.append(part.transpose(1, 2).reshape(len(own), -1))
        out = torch.cat(parts) if len(parts) > 1 else parts[0]
        return out if order is None else torch.empty_like(out).index_copy_(0, order, out)
