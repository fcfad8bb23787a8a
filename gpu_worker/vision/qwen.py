"""The vision encoders of Qwen2-VL, Qwen2.5-VL and Qwen3-VL. Qwen3.5 has Qwen3-VL's.

All of them read an image whole, at about its own size.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.device.transfer import upload
from gpu_worker.layers.activations import ACTIVATIONS
from gpu_worker.layers.norm import LayerNorm
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.vision.encoder import (
    Block,
    Dense,
    Groups,
    Layer,
    VisionEncoder,
    VisionShape,
    chain,
    gated,
    paired,
    rms_norm,
)
from gpu_worker.vision.pieces import Piece
from gpu_worker.vision.spec import VisionSpec, read_token_id
from octavo_api.v1.executor_pb2 import ImageConfig

_PREFIX = "model.visual."
_ACTIVATIONS = {"quick_gelu": lambda x: x.mul_(x.mul(1.702).sigmoid_()), **ACTIVATIONS}
# These are transformers' defaults for keys that config.json omits.
_SHARED = {"num_heads": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
_QWEN2 = _SHARED | {"depth": 32, "patch_size": 14, "embed_dim": 1280, "hidden_act": "quick_gelu"}
_QWEN2_5 = _SHARED | {
    "depth": 32,
    "patch_size": 14,
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "hidden_act": "silu",
    "fullatt_block_indexes": [7, 15, 23, 31],
}
_QWEN3 = _SHARED | {
    "depth": 27,
    "patch_size": 16,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "hidden_act": "gelu_pytorch_tanh",
    "deepstack_visual_indexes": [8, 16, 24],
}


@dataclass(frozen=True)
class _QwenVision(VisionSpec):
    tensor_prefixes: ClassVar = (_PREFIX,)
    preprocessor_defaults: ClassVar = {
        "resample": 3,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    }

    num_frames: int  # of a patch; an image is that many equal frames

    def _read_sizes(self, config: Config, images: ImageConfig) -> None:
        size = config.section("size")
        config.require("do_resize", True)
        config.require("patch_size", images.patch_size)
        config.require("merge_size", images.merge_size)
        config.require("temporal_patch_size", self.num_frames)
        images.min_pixels = config.get("min_pixels", int, size.get("shortest_edge", int, 3136))
        images.max_pixels = config.get("max_pixels", int, size.get("longest_edge", int, 1003520))


@dataclass(frozen=True)
class Qwen2Vision(_QwenVision):
    @classmethod
    def read(
        cls, config: Config, vocab_size: int, hidden_size: int, mrope_axes: tuple[int, ...]
    ) -> "Qwen2Vision":
        vision = config.section("vision_config").with_defaults(_QWEN2)
        vision.require("hidden_size", hidden_size)
        width = vision.get("embed_dim", int)
        shape = _read_shape(vision, width, int(width * vision.get("mlp_ratio", float, 4.0)))
        shared = _read_shared(config, vision, vocab_size, hidden_size)
        return cls(shape=shape, mrope_axes=mrope_axes, **shared)

    def _load(self, weights: Weights) -> VisionEncoder:
        return _Qwen2Encoder(self, weights)


@dataclass(frozen=True)
class Qwen25Vision(_QwenVision):
    window_side: int  # in tokens
    full_attention_blocks: tuple[int, ...]

    @classmethod
    def read(
        cls, config: Config, vocab_size: int, hidden_size: int, mrope_axes: tuple[int, ...]
    ) -> "Qwen25Vision":
        vision = config.section("vision_config").with_defaults(_QWEN2_5)
        shared = _read_shared(config, vision, vocab_size, hidden_size)
        unit = shared["images"].patch_size * shared["images"].merge_size
        if not (side := vision.get("window_size", int, 112) // unit):
            vision.refuse("window_size", f"it is less than a token's {unit} pixels")
        return cls(
            shape=_read_shape(vision, *_widths(vision)),
            mrope_axes=mrope_axes,
            window_side=side,
            full_attention_blocks=_read_blocks(vision, "fullatt_block_indexes"),
            **shared,
        )

    def _load(self, weights: Weights) -> VisionEncoder:
        return _Qwen25Encoder(self, weights)


@dataclass(frozen=True)
class Qwen3Vision(_QwenVision):
    position_side: int  # of the square of learned position embeddings

    @classmethod
    def read(
        cls,
        config: Config,
        vocab_size: int,
        hidden_size: int,
        mrope_axes: tuple[int, ...],
        has_deepstack: bool = True,
    ) -> "Qwen3Vision":
        vision = config.section("vision_config").with_defaults(_QWEN3)
        count = vision.get("num_position_embeddings", int, 2304)
        if math.isqrt(count) ** 2 != count:
            vision.refuse("num_position_embeddings", "expected a square number")
        blocks = _read_blocks(vision, "deepstack_visual_indexes") if has_deepstack else ()
        return cls(
            shape=_read_shape(vision, *_widths(vision)),
            mrope_axes=mrope_axes,
            deepstack_blocks=blocks,
            position_side=math.isqrt(count),
            **_read_shared(config, vision, vocab_size, hidden_size),
        )

    def _load(self, weights: Weights) -> VisionEncoder:
        return _Qwen3Encoder(self, weights)


def _read_shared(
    config: Config, vision: Config, vocab_size: int, hidden_size: int
) -> dict[str, Any]:
    vision.require("in_channels", 3)
    vision.require("out_hidden_size", hidden_size)
    images = ImageConfig(
        token_id=read_token_id(config, "image_token_id", 151655, vocab_size),
        patch_size=vision.get("patch_size", int),
        merge_size=vision.get("spatial_merge_size", int),
    )
    num_frames = vision.get("temporal_patch_size", int)
    return {"images": images, "hidden_size": hidden_size, "num_frames": num_frames}


def _widths(vision: Config) -> tuple[int, int]:
    return vision.get("hidden_size", int), vision.get("intermediate_size", int)


def _read_shape(vision: Config, width: int, mlp_size: int) -> VisionShape:
    rope, num_heads = vision.section("rope_parameters"), vision.get("num_heads", int)
    rope.require("rope_type", "axial", "default")
    if width % (4 * num_heads):
        vision.refuse("num_heads", "a head's size must be a multiple of 4")
    activation = _ACTIVATIONS[vision.require("hidden_act", *_ACTIVATIONS)]
    depth, theta = vision.get("depth", int), rope.get("rope_theta", float, 10000.0)
    return VisionShape(width, mlp_size, depth, num_heads, activation, rope_theta=theta)


def _read_blocks(vision: Config, key: str) -> tuple[int, ...]:
    listed, blocks = vision.values[key], range(vision.get("depth", int))
    if not isinstance(listed, list) or any(type(n) is not int or n not in blocks for n in listed):
        vision.refuse(key, f"expected a list of numbers below {len(blocks)}")
    return tuple(listed)


class _Encoder(VisionEncoder):
    """Loads what the three generations share. They differ in their norms, MLPs and names."""

    def __init__(self, spec: _QwenVision, weights: Weights, has_patch_bias: bool = False) -> None:
        super().__init__(spec.images, spec.shape, weights)
        self._hidden_size = spec.hidden_size
        width, side, name = spec.shape.width, spec.images.patch_size, f"{_PREFIX}patch_embed.proj"
        filters = weights.read(f"{name}.weight", width, 3, spec.num_frames, side, side).sum(2)
        bias = weights.read(f"{name}.bias", width) if has_patch_bias else None
        self._patch = Dense(filters.permute(0, 2, 3, 1).flatten(1), bias)
        self.blocks = [self._block(weights, index) for index in range(spec.shape.num_layers)]

    def _embed(self, patches: Tensor, cells: Tensor, pieces: Sequence[Piece]) -> Tensor:
        return self._patch(patches)

    def _norm(self, weights: Weights, name: str, size: int) -> Layer:
        return LayerNorm(weights, name, size, self._shape.norm_eps)

    @abstractmethod
    def _mlp(self, weights: Weights, name: str) -> Layer: ...

    def _plain_mlp(self, weights: Weights, name: str) -> Layer:
        """The names of its two matrices are `name` followed by 1 and by 2."""
        width, inner = self._shape.width, self._shape.mlp_size
        up = Dense.load(weights, f"{name}1", width, inner)
        return chain(up, self._shape.activation, Dense.load(weights, f"{name}2", inner, width))

    def _block(self, weights: Weights, index: int) -> Block:
        name, width = f"{_PREFIX}blocks.{index}.", self._shape.width
        qkv = Dense.load(weights, f"{name}attn.qkv", width, 3 * width)
        for tensor in (qkv.weight, qkv.bias):
            assert tensor is not None
            tensor[: 2 * width] = paired(tensor[: 2 * width].clone(), self._shape.head_dim)
        return Block(
            chain(self._norm(weights, f"{name}norm1", width), qkv),
            Dense.load(weights, f"{name}attn.proj", width, width),
            chain(self._norm(weights, f"{name}norm2", width), self._mlp(weights, f"{name}mlp.")),
        )

    def _merger(
        self, weights: Weights, name: str, parts: Sequence[str], norms_tokens: bool = False
    ) -> Layer:
        """`parts` name its norm and its two matrices. The norm is of each patch, or each token."""
        norm, up, down = (f"{_PREFIX}{name}.{part}" for part in parts)
        merged = self._shape.width * self.config.merge_size**2
        size = merged if norms_tokens else self._shape.width
        return chain(
            lambda x: x.view(-1, size),
            self._norm(weights, norm, size),
            lambda x: x.view(-1, merged),
            Dense.load(weights, up, merged, merged),
            F.gelu,
            Dense.load(weights, down, merged, self._hidden_size),
        )


class _Qwen2Encoder(_Encoder):
    def __init__(self, spec: _QwenVision, weights: Weights) -> None:
        super().__init__(spec, weights)
        self.merger = self._merger(weights, "merger", ("ln_q", "mlp.0", "mlp.2"))

    def _mlp(self, weights: Weights, name: str) -> Layer:
        return self._plain_mlp(weights, f"{name}fc")


class _Qwen25Encoder(_Qwen2Encoder):
    """Has RMS norms and gated MLPs, and most of its blocks attend within square windows."""

    def __init__(self, spec: Qwen25Vision, weights: Weights) -> None:
        super().__init__(spec, weights)
        self._window_side = spec.window_side
        self.blocks = [
            block._replace(is_windowed=index not in spec.full_attention_blocks)
            for index, block in enumerate(self.blocks)
        ]

    def _norm(self, weights: Weights, name: str, size: int) -> Layer:
        return rms_norm(size, self._shape.norm_eps, weights.read(f"{name}.weight", size))

    def _mlp(self, weights: Weights, name: str) -> Layer:
        width, inner = self._shape.width, self._shape.mlp_size
        gate, up = (Dense.load(weights, f"{name}{it}_proj", width, inner) for it in ("gate", "up"))
        down = Dense.load(weights, f"{name}down_proj", inner, width)
        return chain(gated(gate, self._shape.activation, up), down)

    def _windows(self, pieces: Sequence[Piece]) -> Groups:
        """Windows at an image's edges are smaller. Sorting by size makes few, large batches."""
        numbers, first = [], 0
        for piece in pieces:
            rows, columns = np.indices(piece.grid[::-1]) // self._window_side
            numbers.append((first + rows * (columns.max() + 1) + columns).ravel())
            first = numbers[-1][-1] + 1
        windows = np.concatenate(numbers).repeat(self.config.merge_size**2)
        sizes = np.bincount(windows)
        order = np.lexsort((windows, sizes[windows]))
        return Groups.of(np.sort(sizes).tolist(), upload(order, self.device))


class _Qwen3Encoder(_Encoder):
    """Adds learned position embeddings, which are stretched over each image, and DeepStack."""

    def __init__(self, spec: Qwen3Vision, weights: Weights) -> None:
        super().__init__(spec, weights, has_patch_bias=True)
        side, parts = spec.position_side, ("norm", "linear_fc1", "linear_fc2")
        table = weights.read_float32(f"{_PREFIX}pos_embed.weight", side**2, spec.shape.width)
        self._positions = table.view(1, side, side, -1).permute(0, 3, 1, 2)
        self.merger = self._merger(weights, "merger", parts)
        self.early_mergers = {
            block: self._merger(weights, f"deepstack_merger_list.{n}", parts, norms_tokens=True)
            for n, block in enumerate(spec.deepstack_blocks)
        }

    def _mlp(self, weights: Weights, name: str) -> Layer:
        return self._plain_mlp(weights, f"{name}linear_fc")

    def _embed(self, patches: Tensor, cells: Tensor, pieces: Sequence[Piece]) -> Tensor:
        x, merge = self._patch(patches), self.config.merge_size
        for piece, own in zip(pieces, x.split([len(it.patches) for it in pieces]), strict=True):
            columns, rows = piece.grid
            size = (rows * merge, columns * merge)
            stretched = F.interpolate(self._positions, size, mode="bilinear", align_corners=True)
            by_token = stretched.view(-1, rows, merge, columns, merge).permute(1, 3, 2, 4, 0)
            own.view(by_token.shape).add_(by_token)
        return x
