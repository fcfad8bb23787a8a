"""The vision encoders of Gemma 3, which is SigLIP, and of Gemma 4."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from gpu_worker.layers.activations import read_activation
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.vision import siglip
from gpu_worker.vision.encoder import (
    Block,
    Dense,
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

_TOWER, _PROJECTOR, _EMBEDDER = (
    f"model.{name}." for name in ("vision_tower", "multi_modal_projector", "embed_vision")
)


@dataclass(frozen=True)
class Gemma3Vision(VisionSpec):
    tensor_prefixes: ClassVar = (_TOWER, _PROJECTOR)
    preprocessor_defaults: ClassVar = {"resample": 2, "image_mean": 0.5, "image_std": 0.5}

    @classmethod
    def read(cls, config: Config, vocab_size: int, hidden_size: int) -> "Gemma3Vision":
        vision = config.section("vision_config").with_defaults({"hidden_size": 768})
        vision.require("model_type", "siglip_vision_model")
        side, patch_size = vision.get("image_size", int, 224), vision.get("patch_size", int, 16)
        num_tokens = config.get("mm_tokens_per_image", int, 256)
        merge_size = side // patch_size // math.isqrt(num_tokens)
        if not merge_size or num_tokens * merge_size**2 != (side // patch_size) ** 2:
            config.refuse("mm_tokens_per_image", "it must divide an image into squares of patches")
        images = ImageConfig(
            token_id=read_token_id(config, "image_token_index", 262144, vocab_size),
            start_token_id=read_token_id(config, "boi_token_index", 255999, vocab_size),
            end_token_id=read_token_id(config, "eoi_token_index", 256000, vocab_size),
            markup=ImageConfig.MARKUP_GEMMA3,
            patch_size=patch_size,
            merge_size=merge_size,
            tile_size=side,
            is_bidirectional=True,
        )
        return cls(images, siglip.read_shape(vision), hidden_size)

    def _read_sizes(self, config: Config, images: ImageConfig) -> None:
        config.require("do_resize", True)
        config.require("do_pan_and_scan", False)
        for key in ("height", "width"):
            config.section("size").require(key, images.tile_size)

    def _load(self, weights: Weights) -> VisionEncoder:
        width, per_token = self.shape.width, self.images.merge_size**2
        gains = 1 + weights.read_float32(f"{_PROJECTOR}mm_soft_emb_norm.weight", width)
        matrix = weights.read(f"{_PROJECTOR}mm_input_projection_weight", width, self.hidden_size)
        projector = chain(
            partial(_pool, per_token),
            rms_norm(width, self.shape.norm_eps, gains),
            lambda x: x.to(matrix.dtype) @ matrix,
        )
        # The published files have a level in these names that transformers has since dropped.
        prefix = f"{_TOWER}vision_model."
        prefix = prefix if weights.has_module(f"{prefix}post_layernorm") else _TOWER
        weights.ignore(f"{prefix}head.")
        return siglip.Siglip(self, weights, prefix, projector)


def _pool(per_token: int, x: Tensor) -> Tensor:
    """Return the float32 mean of each token's patches."""
    return x.view(-1, per_token, x.shape[1]).mean(1, dtype=torch.float32)


@dataclass(frozen=True)
class Gemma4Vision(VisionSpec):
    tensor_prefixes: ClassVar = (_TOWER, _EMBEDDER)
    preprocessor_defaults: ClassVar = {
        "resample": 3,
        "do_normalize": False,
        "image_mean": 0.0,
        "image_std": 1.0,
    }
    is_causal_without_window: ClassVar = True

    num_positions: int  # the most patches along an image's side
    is_clipped: bool  # whether each linear layer has bounds for its inputs and outputs
    is_standardized: bool

    @classmethod
    def read(
        cls, config: Config, vocab_size: int, hidden_size: int, is_bidirectional: bool
    ) -> "Gemma4Vision":
        vision = config.section("vision_config")
        rope = vision.section("rope_parameters")
        rope.require("rope_type", "axial", "default")
        shape = VisionShape(
            vision.get("hidden_size", int, 768),
            vision.get("intermediate_size", int, 3072),
            vision.get("num_hidden_layers", int, 16),
            vision.get("num_attention_heads", int, 12),
            read_activation(vision, "hidden_activation", "gelu_pytorch_tanh"),
            vision.get("rms_norm_eps", float, 1e-6),
            rope.get("rope_theta", float, 100.0),
        )
        if shape.width % (4 * shape.num_heads):
            vision.refuse("num_attention_heads", "a head's size must be a multiple of 4")
        vision.require("num_key_value_heads", shape.num_heads)
        vision.require("head_dim", shape.head_dim)
        images = ImageConfig(
            token_id=read_token_id(config, "image_token_id", 258880, vocab_size),
            start_token_id=read_token_id(config, "boi_token_id", 255999, vocab_size),
            end_token_id=read_token_id(config, "eoi_token_id", 258882, vocab_size),
            markup=ImageConfig.MARKUP_GEMMA4,
            patch_size=vision.get("patch_size", int, 16),
            merge_size=vision.get("pooling_kernel_size", int, 3),
            is_bidirectional=is_bidirectional,
        )
        return cls(
            images,
            shape,
            hidden_size,
            num_positions=vision.get("position_embedding_size", int, 10240),
            is_clipped=vision.get("use_clipped_linears", bool, False),
            is_standardized=vision.get("standardize", bool, False),
        )

    def _read_sizes(self, config: Config, images: ImageConfig) -> None:
        config.require("do_resize", True)
        config.require("patch_size", images.patch_size)
        config.require("pooling_kernel_size", images.merge_size)
        num_tokens = config.require("max_soft_tokens", 280, 70, 140, 560, 1120)
        if num_tokens * images.merge_size > self.num_positions:
            config.refuse("max_soft_tokens", "the encoder has too few position embeddings")
        images.max_pixels = num_tokens * (images.patch_size * images.merge_size) ** 2
        images.fills_max_pixels = True

    def _load(self, weights: Weights) -> VisionEncoder:
        return _Gemma4Encoder(self, weights)


class _Gemma4Encoder(VisionEncoder):
    attention_scale = 1.0

    def __init__(self, spec: Gemma4Vision, weights: Weights) -> None:
        super().__init__(spec.images, spec.shape, weights)
        # The model itself moves its pixels from between 0 and 1 to between -1 and 1.
        self._gains, self._offsets = 2 * self._gains, 2 * self._offsets - 1
        self._is_clipped = spec.is_clipped
        width, name = spec.shape.width, f"{_TOWER}patch_embedder."
        num_values = 3 * spec.images.patch_size**2
        self._patch = Dense.load(weights, f"{name}input_proj", num_values, width, has_bias=False)
        table = weights.read(f"{name}position_embedding_table", 2, spec.num_positions, width)
        self._by_column, self._by_row = table.unbind()
        names = (f"{_TOWER}encoder.layers.{index}." for index in range(spec.shape.num_layers))
        self.blocks = [self._block(weights, name) for name in names]
        self.merger = self._merger(spec, weights)

    def _embed(self, patches: Tensor, cells: Tensor, pieces: Sequence[Piece]) -> Tensor:
        return self._patch(patches).add_(self._by_column[cells[:, 1]] + self._by_row[cells[:, 0]])

    def _turns(self, cells: Tensor) -> Tensor:
        return super()._turns(cells.flip(1))

    def _merger(self, spec: Gemma4Vision, weights: Weights) -> Layer:
        width, dtype = spec.shape.width, weights.dtype
        layers: list[Layer] = [partial(_pool, spec.images.merge_size**2), lambda x: x * width**0.5]
        if spec.is_standardized:
            bias, scale = (weights.read(f"{_TOWER}std_{it}", width) for it in ("bias", "scale"))
            layers.append(lambda x: (x - bias) * scale)
        name = f"{_EMBEDDER}embedding_projection"
        projection = Dense.load(weights, name, width, spec.hidden_size, has_bias=False)
        norm = rms_norm(width, spec.shape.norm_eps)
        return chain(*layers, norm, lambda x: x.to(dtype), projection)

    def _block(self, weights: Weights, name: str) -> Block:
        shape, width = self._shape, self._shape.width

        def norm(part: str) -> Layer:
            weight = weights.read(f"{name}{part}_layernorm.weight", width)
            return rms_norm(width, shape.norm_eps, weight)

        heads = [self._heads(weights, f"{name}self_attn.{it}", it != "v") for it in "qkv"]
        gate, up = (
            self._linear(weights, f"{name}mlp.{it}_proj", width, shape.mlp_size)
            for it in ("gate", "up")
        )
        down = self._linear(weights, f"{name}mlp.down_proj", shape.mlp_size, width)
        output = self._linear(weights, f"{name}self_attn.o_proj", width, width)
        mlp = chain(gated(gate, shape.activation, up), down)
        return Block(
            chain(norm("input"), lambda x: torch.cat([it(x) for it in heads], dim=1)),
            chain(output, norm("post_attention")),
            chain(norm("pre_feedforward"), mlp, norm("post_feedforward")),
        )

    def _heads(self, weights: Weights, name: str, is_rotated: bool) -> Layer:
        """Load the projection of the queries, the keys or the values, with its heads' norm."""
        width, size = self._shape.width, self._shape.head_dim
        # Each half of a head is rotated by one axis, and has its own pairs.
        pair_up = partial(paired, size=size // 2) if is_rotated else None
        gains = pair_up(weights.read(f"{name}_norm.weight", size)) if pair_up else None
        return chain(
            self._linear(weights, f"{name}_proj", width, width, pair_up),
            lambda x: x.view(len(x), -1, size),
            rms_norm(size, self._shape.norm_eps, gains),
            lambda x: x.flatten(1),
        )

    def _linear(
        self,
        weights: Weights,
        name: str,
        num_inputs: int,
        num_outputs: int,
        reorder: Layer | None = None,
    ) -> Layer:
        dense = Dense.load(weights, f"{name}.linear", num_inputs, num_outputs, has_bias=False)
        if reorder:
            dense = Dense(reorder(dense.weight))
        if not self._is_clipped:
            return dense

        def clip(side: str) -> Layer:
            low, high = (float(weights.read(f"{name}.{side}_{it}")) for it in ("min", "max"))
            return partial(torch.clamp, min=low, max=high)

        return chain(clip("input"), dense, clip("output"))
