"""Describes the vision encoder of a model that has one, whatever its language model is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from gpu_worker.distributed.shard import Shard
from gpu_worker.loading.config import Config
from gpu_worker.loading.files import ModelFiles
from gpu_worker.loading.weights import Weights
from gpu_worker.vision.encoder import VisionEncoder, VisionShape
from octavo_api.runtime.process import StartupError
from octavo_api.v1.executor_pb2 import ImageConfig, ModelConfig

_PREPROCESSOR, _PROCESSOR = "preprocessor_config.json", "processor_config.json"


@dataclass(frozen=True)
class VisionSpec(ABC):
    """A checked config for images. A model's spec holds one as its `vision`."""

    tensor_prefixes: ClassVar[tuple[str, ...]]  # of all the tensors that only images need
    preprocessor_defaults: ClassVar[Mapping[str, Any]]  # those of its class in transformers
    # If this is set, `images.is_bidirectional` holds only in the layers with a sliding window.
    is_causal_without_window: ClassVar[bool] = False

    images: ImageConfig  # complete only after `with_files`
    shape: VisionShape
    hidden_size: int  # the language model's
    # Under multimodal RoPE, each pair of a head rotates with time (0), the row (1) or the column.
    mrope_axes: tuple[int, ...] = field(default=(), kw_only=True)
    # DeepStack adds features from these blocks to the outputs of the language model's first layers.
    deepstack_blocks: tuple[int, ...] = field(default=(), kw_only=True)
    is_loaded: bool = field(default=True, kw_only=True)  # false under --language-model-only

    def with_files(self, files: ModelFiles) -> Self:
        """Return the spec with the settings of the image preprocessor."""
        if not self.is_loaded:
            return self
        processor = Config(files.read_json(_PROCESSOR, is_required=False), file=_PROCESSOR)
        config = processor.section("image_processor")
        if not config.values:
            config = Config(files.read_json(_PREPROCESSOR, is_required=False), file=_PREPROCESSOR)
        config = config.with_defaults(self.preprocessor_defaults)
        images = _with_colours(self.images, config)
        self._read_sizes(config, images)
        return replace(self, images=images)

    def describe(self) -> ModelConfig:
        return ModelConfig(
            images=self.images if self.is_loaded else None,
            has_mrope=bool(self.mrope_axes),
            is_language_model_only=not self.is_loaded,
        )

    def load(self, weights: Weights, shard: Shard) -> VisionEncoder | None:
        """Return the encoder if this rank runs it, which only those of the first stage do."""
        if not self.is_loaded:
            weights.ignore(*self.tensor_prefixes)
        if not (self.is_loaded and shard.is_first):
            return None
        try:
            return self._load(weights)
        except StartupError as error:
            raise StartupError(f"{error}; --language-model-only serves text alone") from None

    @abstractmethod
    def _read_sizes(self, config: Config, images: ImageConfig) -> None:
        """Check the preprocessor's settings for resizing, and write them into `images`."""

    @abstractmethod
    def _load(self, weights: Weights) -> VisionEncoder: ...


def _with_colours(images: ImageConfig, config: Config) -> ImageConfig:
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


def read_token_id(config: Config, key: str, default: int, vocab_size: int) -> int:
    token_id = config.get(key, int, default)
    if token_id >= vocab_size:
        config.refuse(key, f"expected an id below {vocab_size}")
    return token_id
