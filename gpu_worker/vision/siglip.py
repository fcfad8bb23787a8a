"""SigLIP, the vision encoder of SmolVLM and Gemma 3. It reads square tiles of one size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpu_worker.layers.activations import read_activation
from gpu_worker.layers.norm import LayerNorm
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.vision.encoder import Block, Dense, Layer, VisionEncoder, VisionShape, chain
from gpu_worker.vision.pieces import Piece, token_order
from gpu_worker.vision.spec import VisionSpec


def read_shape(vision: Config) -> VisionShape:
    """The caller fills in the default of `hidden_size`, which differs by family."""
    vision.require("num_channels", 3)
    shape = VisionShape(
        vision.get("hidden_size", int),
        vision.get("intermediate_size", int, 3072),
        vision.get("num_hidden_layers", int, 12),
        vision.get("num_attention_heads", int, 12),
        read_activation(vision, "hidden_act", "gelu_pytorch_tanh"),
        vision.get("layer_norm_eps", float, 1e-6),
    )
    if shape.width % shape.num_heads:
        vision.refuse("num_attention_heads", "it must divide hidden_size")
    return shape


class Siglip(VisionEncoder):
    def __init__(self, spec: VisionSpec, weights: Weights, prefix: str, projector: Layer) -> None:
        """`projector` is the family's own layer, from the normed patches to the tokens."""
        super().__init__(spec.images, spec.shape, weights)
        shape, side, merge = spec.shape, spec.images.patch_size, spec.images.merge_size
        name, count = f"{prefix}embeddings.", spec.images.tile_size // side
        filters = weights.read(f"{name}patch_embedding.weight", shape.width, 3, side, side)
        bias = weights.read(f"{name}patch_embedding.bias", shape.width)
        self._patch = Dense(filters.permute(0, 2, 3, 1).flatten(1), bias)
        positions = weights.read(f"{name}position_embedding.weight", count**2, shape.width)
        order = token_order((count // merge,) * 2, merge) @ (count, 1)
        self._positions = positions[torch.from_numpy(order)]
        names = (f"{prefix}encoder.layers.{index}." for index in range(shape.num_layers))
        self.blocks = [_block(shape, weights, name) for name in names]
        norm = LayerNorm(weights, f"{prefix}post_layernorm", shape.width, shape.norm_eps)
        self.merger = chain(norm, projector)

    def _embed(self, patches: Tensor, cells: Tensor, pieces: Sequence[Piece]) -> Tensor:
        x = self._patch(patches)
        x.view(-1, *self._positions.shape).add_(self._positions)
        return x


def _block(shape: VisionShape, weights: Weights, name: str) -> Block:
    width, eps = shape.width, shape.norm_eps
    parts = [Dense.load(weights, f"{name}self_attn.{it}_proj", width, width) for it in "qkv"]
    biases = [part.bias for part in parts if part.bias is not None]
    qkv = Dense(torch.cat([part.weight for part in parts]), torch.cat(biases))
    return Block(
        chain(LayerNorm(weights, f"{name}layer_norm1", width, eps), qkv),
        Dense.load(weights, f"{name}self_attn.out_proj", width, width),
        chain(
            LayerNorm(weights, f"{name}layer_norm2", width, eps),
            Dense.load(weights, f"{name}mlp.fc1", width, shape.mlp_size),
            shape.activation,
            Dense.load(weights, f"{name}mlp.fc2", shape.mlp_size, width),
        ),
    )
