"""SmolVLM and Idefics3: a Llama after a SigLIP vision encoder, which reads square tiles."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from gpu_worker.layers.activations import read_activation
from gpu_worker.layers.norm import LayerNorm
from gpu_worker.loading.config import Config
from gpu_worker.loading.files import ModelFiles
from gpu_worker.loading.weights import Weights
from gpu_worker.models import llama
from gpu_worker.models.base import Family
from gpu_worker.models.vision import VisionSpec, read_preprocessor, read_token_id, with_colours
from gpu_worker.vision.encoder import Block, Dense, VisionEncoder, VisionShape
from gpu_worker.vision.pieces import token_order
from octavo_api.v1.executor_pb2 import ImageConfig

_PREFIX = "model.vision_model."
_PREPROCESSOR_DEFAULTS = {"resample": 1, "image_mean": 0.5, "image_std": 0.5}


@dataclass(frozen=True)
class SmolVlmSpec(VisionSpec):
    vision_eps: float

    def with_files(self, files: ModelFiles) -> Self:
        config, side = read_preprocessor(files, _PREPROCESSOR_DEFAULTS), self.images.tile_size
        images = with_colours(self.images, config)
        config.section("max_image_size").require("longest_edge", side)
        if config.get("do_resize", bool, True):
            config.section("size").forbid("height", "width")
            images.longest_edge = config.section("size").get("longest_edge", int, 4 * side)
        images.splits = config.get("do_image_splitting", bool, True)
        return replace(self, images=images)

    def load_vision_encoder(self, weights: Weights) -> VisionEncoder:
        return _Encoder(self, weights)


def read_spec(config: Config) -> SmolVlmSpec:
    text, vision = config.section("text_config"), config.section("vision_config")
    text.require("model_type", "llama")
    vision.require("num_channels", 3)
    is_tied = config.get("tie_word_embeddings", bool, False)
    own = replace(llama.read_spec(text, "llama"), prefix="model.text_model.", is_tied=is_tied)
    images = ImageConfig(
        token_id=read_token_id(config, 128257, own.vocab_size),
        patch_size=vision.get("patch_size", int, 32),
        merge_size=config.get("scale_factor", int, 2),
        tile_size=vision.get("image_size", int, 224),
    )
    if not (count := images.tile_size // images.patch_size) or count % images.merge_size:
        config.refuse("scale_factor", f"it must divide the {count} patches of a tile's side")
    shape = VisionShape(
        vision.get("hidden_size", int, 1152),
        vision.get("intermediate_size", int, 3072),
        vision.get("num_hidden_layers", int, 12),
        vision.get("num_attention_heads", int, 16),
        read_activation(vision, "hidden_act", "gelu_pytorch_tanh"),
    )
    if shape.width % shape.num_heads:
        vision.refuse("num_attention_heads", "it must divide hidden_size")
    eps = vision.get("layer_norm_eps", float, 1e-6)
    return SmolVlmSpec(**vars(own), images=images, vision=shape, vision_eps=eps)


class _Encoder(VisionEncoder):
    def __init__(self, spec: SmolVlmSpec, weights: Weights) -> None:
        super().__init__(spec.images, spec.vision, weights)
        width, side, merge = spec.vision.width, spec.images.patch_size, spec.images.merge_size
        name, count = f"{_PREFIX}embeddings.", spec.images.tile_size // side
        filters = weights.read(f"{name}patch_embedding.weight", width, 3, side, side)
        bias = weights.read(f"{name}patch_embedding.bias", width)
        self._patch = Dense(filters.permute(0, 2, 3, 1).flatten(1), bias)
        positions = weights.read(f"{name}position_embedding.weight", count**2, width)
        order = token_order((count // merge,) * 2, merge) @ (count, 1)
        self._positions = positions[torch.from_numpy(order)]
        self.blocks = [_block(spec, weights, index) for index in range(spec.vision.num_layers)]
        self._norm = LayerNorm(weights, f"{_PREFIX}post_layernorm", width, spec.vision_eps)
        name = "model.connector.modality_projection.proj.weight"
        self._projection = Dense(weights.read(name, spec.hidden_size, width * merge**2), None)

    def _embed(self, patches: Tensor) -> Tensor:
        x = self._patch(patches)
        x.view(-1, *self._positions.shape).add_(self._positions)
        return x

    def _merge(self, x: Tensor) -> Tensor:
        return self._projection(self._norm(x).view(-1, self._projection.weight.shape[1]))


def _block(spec: SmolVlmSpec, weights: Weights, index: int) -> Block:
    name, width, eps = f"{_PREFIX}encoder.layers.{index}.", spec.vision.width, spec.vision_eps
    parts = [f"{name}self_attn.{part}_proj" for part in "qkv"]
    return Block(
        LayerNorm(weights, f"{name}layer_norm1", width, eps),
        Dense(
            torch.cat([weights.read(f"{part}.weight", width, width) for part in parts]),
            torch.cat([weights.read(f"{part}.bias", width) for part in parts]),
        ),
        Dense.load(weights, f"{name}self_attn.out_proj", width, width),
        LayerNorm(weights, f"{name}layer_norm2", width, eps),
        Dense.load(weights, f"{name}mlp.fc1", width, spec.vision.mlp_size),
        Dense.load(weights, f"{name}mlp.fc2", spec.vision.mlp_size, width),
    )


FAMILIES = {
    "idefics3": Family(("Idefics3ForConditionalGeneration",), read_spec),
    "smolvlm": Family(("SmolVLMForConditionalGeneration",), read_spec),
}
