"""Qwen2-VL: Qwen2 with multimodal RoPE, after a vision encoder that reads an image whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.device.transfer import upload
from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.activations import ACTIVATIONS
from gpu_worker.layers.norm import LayerNorm
from gpu_worker.layers.rope import rope_key
from gpu_worker.loading.config import Config
from gpu_worker.loading.files import ModelFiles
from gpu_worker.loading.weights import Weights
from gpu_worker.models import llama
from gpu_worker.models.base import Family, Model
from gpu_worker.models.vision import VisionSpec, read_preprocessor, read_token_id, with_colours
from gpu_worker.vision.encoder import Block, Dense, VisionEncoder, VisionShape
from gpu_worker.vision.pieces import Piece, token_order
from octavo_api.v1.executor_pb2 import ImageConfig

# The language model has the first prefix in transformers and in adapters, and the second in most
# checkpoints.
_PREFIX, _STORED_PREFIX = "model.language_model.", "model."
_VISION_PREFIX, _VISION_EPS = "model.visual.", 1e-6
_TEXT_DEFAULTS = {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_window_layers": 80,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
_PREPROCESSOR_DEFAULTS = {
    "resample": 3,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_ACTIVATIONS = {"quick_gelu": lambda x: x.mul_(x.mul(1.702).sigmoid_()), **ACTIVATIONS}


@dataclass(frozen=True)
class Qwen2VlSpec(VisionSpec):
    num_frames: int  # of a patch; an image is that many equal frames
    vision_theta: float

    def with_files(self, files: ModelFiles) -> Self:
        config = read_preprocessor(files, _PREPROCESSOR_DEFAULTS)
        images, size = with_colours(self.images, config), config.section("size")
        config.require("do_resize", True)
        config.require("patch_size", images.patch_size)
        config.require("merge_size", images.merge_size)
        config.require("temporal_patch_size", self.num_frames)
        images.min_pixels = config.get("min_pixels", int, size.get("shortest_edge", int, 3136))
        images.max_pixels = config.get("max_pixels", int, size.get("longest_edge", int, 1003520))
        return replace(self, images=images)

    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model:
        if self.prefix != _PREFIX or weights.has(f"{_PREFIX}norm.weight"):
            return super().load(weights, shard)
        model = replace(self, prefix=_STORED_PREFIX).load(weights, shard)
        for layer in (*([model.embedding] if shard.is_first else []), *model.linears()):
            names = [_PREFIX + name.removeprefix(_STORED_PREFIX) for name in layer.cuts]
            layer.cuts = dict(zip(names, layer.cuts.values(), strict=True))
            layer.widths = dict(zip(names, layer.widths.values(), strict=True))
        return model

    def load_vision_encoder(self, weights: Weights) -> VisionEncoder:
        return _Encoder(self, weights)


def read_spec(config: Config) -> Qwen2VlSpec:
    own, sections = _read_text(config)
    vision = config.section("vision_config")
    vision.require("in_channels", 3)
    vision.require("hidden_size", own.hidden_size)
    vision.section("rope_parameters").require("rope_type", "axial", "default")
    width, num_heads = vision.get("embed_dim", int, 1280), vision.get("num_heads", int, 16)
    if width % (4 * num_heads):
        vision.refuse("num_heads", "a head's size must be a multiple of 4")
    return Qwen2VlSpec(
        **vars(own),
        images=ImageConfig(
            token_id=read_token_id(config, 151655, own.vocab_size),
            patch_size=vision.get("patch_size", int, 14),
            merge_size=vision.get("spatial_merge_size", int, 2),
        ),
        vision=VisionShape(
            width,
            int(width * vision.get("mlp_ratio", float, 4.0)),
            vision.get("depth", int, 32),
            num_heads,
            _ACTIVATIONS[vision.require("hidden_act", *_ACTIVATIONS)],
        ),
        mrope_sections=sections,
        num_frames=vision.get("temporal_patch_size", int, 2),
        vision_theta=vision.section("rope_parameters").get("rope_theta", float, 10000.0),
    )


def _read_text(config: Config) -> tuple[llama.LlamaSpec, tuple[int, ...]]:
    """Read the language model's config, whose keys older files have at the top level."""
    is_nested = bool(config.values.get("text_config"))
    text = config.section("text_config") if is_nested else config
    key = rope_key(text)
    rope = text.section(key)
    plain = {name: "default" if value == "mrope" else value for name, value in rope.values.items()}
    sections: Any = plain.pop("mrope_section", [16, 24, 24])
    values = {**_TEXT_DEFAULTS, **text.values, key: plain}
    own = llama.read_spec(Config(values, "text_config." * is_nested), "qwen2")
    is_sound = isinstance(sections, list) and all(type(it) is int and it >= 0 for it in sections)
    if not (is_sound and len(sections) == 3 and 2 * sum(sections) == own.head_dim):
        rope.refuse("mrope_section", f"expected three counts that total {own.head_dim // 2}")
    is_tied = own.is_tied or config.get("tie_word_embeddings", bool, False)
    return replace(own, prefix=_PREFIX, is_tied=is_tied), tuple(sections)


class _Encoder(VisionEncoder):
    def __init__(self, spec: Qwen2VlSpec, weights: Weights) -> None:
        super().__init__(spec.images, spec.vision, weights)
        width, side, name = spec.vision.width, spec.images.patch_size, _VISION_PREFIX
        sizes = (width, 3, spec.num_frames, side, side)
        filters = weights.read(f"{name}patch_embed.proj.weight", *sizes).sum(2)
        self._patch = Dense(filters.permute(0, 2, 3, 1).flatten(1), None)
        count = width // spec.vision.num_heads // 4
        self._frequencies = spec.vision_theta ** -(torch.arange(count, device=self.device) / count)
        self.blocks = [
            _block(spec.vision, weights, index) for index in range(spec.vision.num_layers)
        ]
        merged = width * spec.images.merge_size**2
        self._norm = LayerNorm(weights, f"{name}merger.ln_q", width, _VISION_EPS)
        self._up = Dense.load(weights, f"{name}merger.mlp.0", merged, merged)
        self._down = Dense.load(weights, f"{name}merger.mlp.2", merged, spec.hidden_size)

    def _embed(self, patches: Tensor) -> Tensor:
        return self._patch(patches)

    def _turns(self, pieces: Sequence[Piece]) -> Tensor:
        """Half of a head's pairs turn with the patch's row, and half with its column."""
        cells = np.concatenate([token_order(it.grid, self.config.merge_size) for it in pieces])
        angles = (upload(cells, self.device)[:, :, None] * self._frequencies).flatten(1)
        return torch.complex(angles.cos(), angles.sin())

    def _merge(self, x: Tensor) -> Tensor:
        return self._down(F.gelu(self._up(self._norm(x).view(-1, len(self._up.weight)))))


def _block(shape: VisionShape, weights: Weights, index: int) -> Block:
    name, width = f"{_VISION_PREFIX}blocks.{index}.", shape.width

    def paired(tensor: Tensor) -> Tensor:
        """Reorder each query and key head, so that values that rotate together are neighbours."""
        turned, values = tensor.split(2 * width)
        halves = turned.unflatten(0, (2 * shape.num_heads, 2, -1))
        return torch.cat((halves.transpose(1, 2).flatten(0, 2), values))

    return Block(
        LayerNorm(weights, f"{name}norm1", width, _VISION_EPS),
        Dense(
            paired(weights.read(f"{name}attn.qkv.weight", 3 * width, width)),
            paired(weights.read(f"{name}attn.qkv.bias", 3 * width)),
        ),
        Dense.load(weights, f"{name}attn.proj", width, width),
        LayerNorm(weights, f"{name}norm2", width, _VISION_EPS),
        Dense.load(weights, f"{name}mlp.fc1", width, shape.mlp_size),
        Dense.load(weights, f"{name}mlp.fc2", shape.mlp_size, width),
    )


FAMILIES = {"qwen2_vl": Family(("Qwen2VLForConditionalGeneration",), read_spec)}
