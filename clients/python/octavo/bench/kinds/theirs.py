"""Times transformers on one padded batch, which runs until its longest output is done."""

import io
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from octavo.bench.kinds.shapes import Ask, Shape
from octavo.bench.workloads import BenchError


def save_model_files(shape: Shape, folder: Path) -> tuple[Any, Any]:
    """Save all but the weights. Return the config, and the processor if the model takes images."""
    processor = None
    if shape.hub_id:
        config = transformers.AutoConfig.from_pretrained(shape.hub_id)
        processor = transformers.AutoProcessor.from_pretrained(shape.hub_id, padding_side="left")
        processor.save_pretrained(folder)
    else:
        config = transformers.AutoConfig.for_model(**shape.config)
    config.save_pretrained(folder)
    return config, processor


def as_chat(ask: Ask, processor: Any, image_part: dict[str, Any]) -> list[dict[str, Any]]:
    text = {"type": "text", "text": processor.tokenizer.decode(ask.token_ids)}
    return [{"role": "user", "content": [image_part, text]}]


class Theirs:
    def __init__(self, shape: Shape, config: Any, processor: Any, device: str) -> None:
        # cuDNN's attention would compile again for every length, which would count against
        # transformers.
        torch.backends.cuda.enable_cudnn_sdp(False)
        with torch.device(device):
            loader = getattr(transformers, shape.loader)
            self._model = loader.from_config(config, dtype=torch.bfloat16).eval()
        self._processor = processor
        start_id = getattr(config, "decoder_start_token_id", None)
        self._model.generation_config = transformers.GenerationConfig(
            do_sample=False, pad_token_id=0, decoder_start_token_id=start_id
        )

    def time_run(self, asks: list[Ask], num_steps: int) -> float:
        """As for Octavo, the time includes preparing images and moving inputs to the device."""
        model, started = self._model, time.perf_counter()
        inputs = transformers.BatchFeature(self._inputs(asks)).to(model.device, model.dtype)
        # Whisper's own `generate` is a loop of this one over 30 s windows.
        output = transformers.GenerationMixin.generate(
            model, **inputs, max_new_tokens=num_steps
        ).cpu()
        seconds = time.perf_counter() - started
        width = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        if output.shape[1] != width + num_steps:
            raise BenchError("transformers stopped early")
        return seconds

    def _inputs(self, asks: list[Ask]) -> dict[str, Any]:
        if processor := self._processor:
            from PIL import Image

            chats = [as_chat(ask, processor, {"type": "image"}) for ask in asks]
            texts = processor.apply_chat_template(chats, add_generation_prompt=True)
            images = [[Image.open(io.BytesIO(ask.image))] for ask in asks]
            return dict(processor(text=texts, images=images, padding=True, return_tensors="pt"))
        if features := [ask.features.T for ask in asks if ask.features is not None]:
            return {"input_features": torch.from_numpy(np.stack(features))}
        side = "right" if self._model.config.is_encoder_decoder else "left"
        rows = [torch.tensor(ask.token_ids) for ask in asks]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
        return {"input_ids": ids, "attention_mask": (ids != 0).long()}
