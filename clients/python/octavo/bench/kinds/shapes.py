"""Defines the models and the requests. Weights are random, so only the sizes matter."""

import io
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo.bench.shapes import CONFIGS

NUM_REQUESTS = 64
# These ids are above every model's special ids, and below every vocabulary's size.
_TOKEN_IDS = (100, 30000)
_IMAGE_PIXELS = 512


class Shape(NamedTuple):
    # This names the Auto class that transformers loads it with.
    loader: str
    config: dict[str, Any]
    # A model that takes images gets its tokenizer, processor and config from the hub.
    hub_id: str = ""


def _stacks(layers: int, heads: int, mlp_size: int) -> dict[str, int]:
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": mlp_size}
    return {f"{stack}_{key}": n for stack in ("encoder", "decoder") for key, n in sizes.items()}


def _decoder(model_type: str, hidden: int, layers: int, vocab: int, **rest: Any) -> Shape:
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "vocab_size": vocab}
    return Shape("AutoModelForCausalLM", {"model_type": model_type, **sizes, **rest})


SHAPES = {
    "flan-t5-large": Shape(
        "AutoModelForSeq2SeqLM",
        {"model_type": "t5", "d_model": 1024, "d_ff": 2816, "num_heads": 16, "num_layers": 24}
        | {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0},
    ),
    "bart-large": Shape("AutoModelForSeq2SeqLM", {"model_type": "bart", **_stacks(12, 16, 4096)}),
    "whisper-medium": Shape(
        "AutoModelForSpeechSeq2Seq",
        {"model_type": "whisper", "d_model": 1024, **_stacks(24, 16, 4096)},
    ),
    "mamba-1.4b": _decoder("mamba", 2048, 48, 50280),
    "recurrentgemma-2b": _decoder(
        "recurrent_gemma",
        *(2560, 26, 256000),
        intermediate_size=15360,
        num_attention_heads=10,
        num_key_value_heads=1,
    ),
    "smolvlm-256m": Shape("AutoModelForImageTextToText", {}, "HuggingFaceTB/SmolVLM-256M-Instruct"),
    "qwen3-30b-a3b": Shape("AutoModelForCausalLM", CONFIGS["qwen3-30b-a3b"]),
    "deepseek-v2-lite": Shape("AutoModelForCausalLM", CONFIGS["deepseek-v2-lite"]),
}


class Ask(NamedTuple):
    token_ids: list[int]
    num_output_tokens: int
    # Audio features take the place of the tokens, and a PNG file goes before them.
    features: NDArray[np.float32] | None
    image: bytes


def make_asks(config: Any, has_images: bool, seed: int) -> list[Ask]:
    """Make requests of half the lengths of the `chat`, which every model here can hold."""
    generator, asks = np.random.default_rng(seed), []
    for i in range(NUM_REQUESTS):
        token_ids = generator.integers(*_TOKEN_IDS, 64 + 389 * i % 449).tolist()
        features = None
        if config.model_type == "whisper":
            shape = (2 * config.max_source_positions, config.num_mel_bins)
            features = generator.standard_normal(shape, np.float32)
        image = _image(generator) if has_images else b""
        asks.append(Ask(token_ids, 32 + 211 * i % 225, features, image))
    return asks


def _image(generator: np.random.Generator) -> bytes:
    from PIL import Image

    coarse = Image.fromarray(generator.integers(0, 256, (8, 8, 3), np.uint8))
    coarse.resize((_IMAGE_PIXELS, _IMAGE_PIXELS)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
