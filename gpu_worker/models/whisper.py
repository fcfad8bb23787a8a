"""Whisper: BART's layers with the norms first, after two convolutions of a mel spectrogram."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch.nn.functional as F
from torch import Tensor

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.linear import Linear
from gpu_worker.loading.config import Config
from gpu_worker.loading.files import ModelFiles
from gpu_worker.loading.weights import Weights
from gpu_worker.models.bart import BartSpec, TwoStacks, read_sizes
from gpu_worker.models.base import Family, Model
from gpu_worker.models.encoders import EncoderInputs
from gpu_worker.models.whisper_timestamps import Timestamps
from octavo_api.media.speech import TIMESTAMP_PROCESSOR
from octavo_api.v1.executor_pb2 import EncoderConfig

_TAPS = 3
_FRAMES_PER_TOKEN = 2
# These are transformers' defaults for keys that config.json omits.
_DEFAULTS = {
    "vocab_size": 51865,
    "num_mel_bins": 80,
    "max_source_positions": 1500,
    "max_target_positions": 448,
    "d_model": 384,
    "decoder_start_token_id": 50257,
    **{
        f"{stack}_{key}": size
        for stack in ("encoder", "decoder")
        for key, size in (("layers", 4), ("ffn_dim", 1536), ("attention_heads", 6))
    },
}


@dataclass(frozen=True)
class WhisperSpec(BartSpec):
    is_pre_norm: ClassVar[bool] = True
    has_key_bias: ClassVar[bool] = False

    def with_files(self, files: ModelFiles) -> Self:
        """Add the settings by which a client turns audio into features and makes a prompt."""
        features = files.read_json("preprocessor_config.json", is_required=False) or (
            files.read_json("processor_config.json", is_required=False).get("feature_extractor", {})
        )
        settings = {
            # The filters follow from the rest, and are most of the file.
            "features": {key: value for key, value in features.items() if key != "mel_filters"},
            "generation": files.read_json("generation_config.json", is_required=False),
        }
        encoder = EncoderConfig(audio_settings=json.dumps(settings))
        encoder.MergeFrom(self.encoder)
        return replace(self, encoder=encoder)

    def processors(self) -> dict[str, Callable[..., object]]:
        values = json.loads(self.encoder.audio_settings)["generation"]
        generation = Config(values, file="generation_config.json")
        last_special_id = generation.get("no_timestamps_token_id", int, self.vocab_size)
        if last_special_id + 1 >= self.vocab_size:
            return {}
        return {TIMESTAMP_PROCESSOR: Timestamps(generation, self.vocab_size)}

    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model:
        return Whisper(self, weights, shard)


def read_spec(config: Config) -> WhisperSpec:
    config = config.with_defaults(_DEFAULTS)
    # transformers works out the scale and never applies it.
    config.require("scale_embedding", False)
    num_tokens = config.get("max_source_positions", int)
    encoder = EncoderConfig(
        max_tokens=num_tokens,
        feature_size=config.get("num_mel_bins", int),
        num_frames=_FRAMES_PER_TOKEN * num_tokens,
    )
    limit = config.get("max_target_positions", int)
    return WhisperSpec(**read_sizes(config, encoder), max_positions=limit, embedding_scale=1.0)


class _Convolution:
    """Convolves by a matmul, since cuDNN would search for a kernel at each new batch size."""

    def __init__(self, weights: Weights, name: str, inputs: int, outputs: int, stride: int) -> None:
        self._weight = weights.read(f"{name}.weight", outputs, inputs, _TAPS).mT.flatten(1)
        self._bias = weights.read(f"{name}.bias", outputs)
        self._stride = stride

    def __call__(self, x: Tensor) -> Tensor:
        """Convolve [rows, frames, channels], and apply a GELU."""
        windows = F.pad(x, (0, 0, 1, 1)).unfold(1, _TAPS, self._stride).mT.flatten(2)
        return F.gelu(F.linear(windows.contiguous(), self._weight, self._bias))


class Whisper(TwoStacks):
    def __init__(self, spec: WhisperSpec, weights: Weights, shard: Shard) -> None:
        super().__init__(spec, weights, shard, first_position=0)
        hidden, num_bins = spec.hidden_size, spec.encoder.feature_size
        self._first = _Convolution(weights, "model.encoder.conv1", num_bins, hidden, 1)
        self._second = _Convolution(
            weights, "model.encoder.conv2", hidden, hidden, _FRAMES_PER_TOKEN
        )
        if spec.is_tied and not weights.has("proj_out.weight"):
            self._load_head(weights, "model.decoder.embed_tokens")
        else:
            weights.tie("lm_head.weight", "proj_out.weight")
            self.head = Linear.load_head(weights, (spec.vocab_size, hidden), shard, None)

    def encode(self, step: ForwardStep, inputs: EncoderInputs) -> Tensor:
        assert inputs.features is not None
        return self._encoder(self._second(self._first(inputs.features)).flatten(0, 1), step)


FAMILIES = {"whisper": Family(("WhisperForConditionalGeneration",), read_spec)}
