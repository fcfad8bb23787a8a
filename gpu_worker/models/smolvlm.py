"""SmolVLM and Idefics3: a Llama after a SigLIP vision encoder, which reads square tiles."""

from dataclasses import dataclass, replace
from typing import ClassVar

from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.models import llama
from gpu_worker.models.base import Family
from gpu_worker.vision import siglip
from gpu_worker.vision.encoder import Dense, VisionEncoder
from gpu_worker.vision.spec import VisionSpec, read_token_id
from octavo_api.v1.executor_pb2 import ImageConfig

_ENCODER, _CONNECTOR = "model.vision_model.", "model.connector."
_VISION_DEFAULTS = {"hidden_size": 1152, "num_attention_heads": 16}


@dataclass(frozen=True)
class _SmolVision(VisionSpec):
    tensor_prefixes: ClassVar = (_ENCODER, _CONNECTOR)
    preprocessor_defaults: ClassVar = {"resample": 1, "image_mean": 0.5, "image_std": 0.5}

    def _read_sizes(self, config: Config, images: ImageConfig) -> None:
        side = images.tile_size
        config.section("max_image_size").require("longest_edge", side)
        if config.get("do_resize", bool, True):
            config.section("size").forbid("height", "width")
            images.longest_edge = config.section("size").get("longest_edge", int, 4 * side)
        images.splits = config.get("do_image_splitting", bool, True)

    def _load(self, weights: Weights) -> VisionEncoder:
        name = f"{_CONNECTOR}modality_projection.proj"
        merged = self.shape.width * self.images.merge_size**2
        projection = Dense.load(weights, name, merged, self.hidden_size, has_bias=False)
        return siglip.Siglip(self, weights, _ENCODER, lambda x: projection(x.view(-1, merged)))


def read_spec(config: Config) -> llama.LlamaSpec:
    text = config.section("text_config")
    text.require("model_type", "llama")
    own = llama.read_spec(text, "llama")
    vision = config.section("vision_config").with_defaults(_VISION_DEFAULTS)
    images = ImageConfig(
        token_id=read_token_id(config, "image_token_id", 128257, own.vocab_size),
        patch_size=vision.get("patch_size", int, 32),
        merge_size=config.get("scale_factor", int, 2),
        tile_size=vision.get("image_size", int, 224),
    )
    if not (count := images.tile_size // images.patch_size) or count % images.merge_size:
        config.refuse("scale_factor", f"it must divide the {count} patches of a tile's side")
    return replace(
        own,
        prefix="model.text_model.",
        is_tied=config.get("tie_word_embeddings", bool, False),
        vision=_SmolVision(images, siglip.read_shape(vision), own.hidden_size),
    )


FAMILIES = {
    "idefics3": Family(("Idefics3ForConditionalGeneration",), read_spec),
    "smolvlm": Family(("SmolVLMForConditionalGeneration",), read_spec),
}
