"""Holds the parts shared by models that put a vision encoder before a Llama."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.loading.config import Config
from gpu_worker.loading.files import ModelFiles
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import Model
from gpu_worker.models.llama import LlamaSpec
from gpu_worker.vision.encoder import VisionEncoder, VisionShape
from octavo_api.v1.executor_pb2 import ImageConfig, ModelConfig

_PREPROCESSOR, _PROCESSOR = "preprocessor_config.json", "processor_config.json"


@dataclass(frozen=True)
class VisionSpec(LlamaSpec):
    images: ImageConfig  # whole only after `with_files`
    vision: VisionShape
    # These count the pairs of a head that rotate with the time, the row and the column. Plain RoPE
    # has none.
    mrope_sections: tuple[int, ...] = field(default=(), kw_only=True)

    def describe(self) -> ModelConfig:
        config = super().describe()
        config.images.CopyFrom(self.images)
        config.has_mrope = bool(self.mrope_sections)
        return config

    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model:
        model = super().load(weights, shard)
        if shard.is_first:
            model.vision_encoder = self.load_vision_encoder(weights)
        return model

    @abstractmethod
    def load_vision_encoder(self, weights: Weights) -> VisionEncoder: ...


def read_preprocessor(files: ModelFiles, defaults: Mapping[str, Any]) -> Config:
    """`defaults` are those of the image processor's class in transformers."""
    processor = Config(files.read_json(_PROCESSOR, is_required=False), file=_PROCESSOR)
    config = processor.section("image_processor")
    if not config.values:
        config = Config(files.read_json(_PREPROCESSOR, is_required=False), file=_PREPROCESSOR)
    return config.with_defaults(defaults)


def with_colours(images: ImageConfig, config: Config) -> ImageConfig:
    """Return a copy with the preprocessor's settings for resampling and normalising."""
    config.require("do_convert_rgb", True)
    scale = config.get("rescale_factor", float, 1 / 255)
    scale = scale if config.get("do_rescale", bool, True) else 1.0
    means, deviations = [0.0] * 3, [1.0] * 3
    if config.get("do_normalize", bool, True):
        means, deviations = _colour(config, "image_mean"), _colour(config, "image_std")
    if min(deviations) <= 0:
        config.refuse("image_std", "expected positive numbers")
    copy = ImageConfig(
        resample=config.require("resample", *range(6)),
        gains=[scale / deviation for deviation in deviations],
        offsets=[-mean / deviation for mean, deviation in zip(means, deviations, strict=True)],
    )
    copy.MergeFrom(images)
    return copy


def _colour(config: Config, key: str) -> list[float]:
    value = config.values[key]
    values = value if isinstance(value, list) else [value] * 3
    if len(values) != 3 or not all(type(it) in (int, float) for it in values):
        config.refuse(key, "expected a number for each of red, green and blue")
    return values


def read_token_id(config: Config, default: int, vocab_size: int) -> int:
    token_id = config.get("image_token_id", int, default)
    if token_id >= vocab_size:
        config.refuse("image_token_id", f"expected an id below {vocab_size}")
    return token_id
