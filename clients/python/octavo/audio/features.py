"""Cuts samples into Whisper's 30-second windows, and computes their log-mel features."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from octavo.audio.decoding import Samples
from octavo_api.v1.executor_pb2 import EncoderConfig

# A cut falls in the last sixth of a window, and leaves at least as much after it.
_MARGIN_PARTS = 6
_PAUSE_SECONDS = 0.2
_TOP_HERTZ = 8000.0
_RANGE_DECADES = 8


class FrontEnd:
    """Computes what transformers' WhisperFeatureExtractor does, from the same `settings`."""

    def __init__(self, config: EncoderConfig, settings: Mapping[str, Any]) -> None:
        # The extractor itself would import torch, and its NumPy path holds the GIL.
        from transformers.audio_utils import mel_filter_bank, window_function

        self.rate: int = settings.get("sampling_rate", 16000)
        self.hop: int = settings.get("hop_length", 160)
        self._size = config.num_frames * self.hop
        self._padding = settings.get("padding_value", 0.0)
        self._taper = window_function(settings.get("n_fft", 400), "hann")
        num_bins = len(self._taper) // 2 + 1
        self._filters = mel_filter_bank(
            num_bins, config.feature_size, 0.0, _TOP_HERTZ, self.rate, "slaney", "slaney"
        )

    def windows(self, blocks: Iterable[Samples]) -> Iterator[Samples]:
        """Yields windows that follow each other with no gap or overlap."""
        margin, left = self._size // _MARGIN_PARTS, np.zeros(0, np.float32)
        for block in blocks:
            left = np.concatenate([left, block])
            while len(left) >= self._size + margin:
                window, left = self._cut(left, self._size)
                yield window
        if len(left) > self._size:
            window, left = self._cut(left, len(left) - margin)
            yield window
        yield left

    def _cut(self, samples: Samples, latest: int) -> list[Samples]:
        """Cuts in the middle of the quietest stretch, which is least likely to be inside a word."""
        margin = self._size // _MARGIN_PARTS
        width = min(int(_PAUSE_SECONDS * self.rate), margin // 2)
        energy = np.square(samples[latest - margin : latest], dtype=np.float64).cumsum()
        quietest = int((energy[width:] - energy[:-width]).argmin())
        return np.split(samples, [latest - margin + quietest + width // 2])

    def features(self, window: Samples) -> Samples:
        """Returns the log-mel spectrogram, as [frames, mel bins]."""
        width = len(self._taper)
        padded = np.pad(window, (0, self._size - len(window)), constant_values=self._padding)
        frames = sliding_window_view(np.pad(padded, width // 2, "reflect"), width)
        spectrum = np.fft.rfft(frames[: self._size : self.hop] * self._taper)
        power = spectrum.real**2 + spectrum.imag**2
        decades = np.log10(np.maximum(power @ self._filters, 1e-10))
        scaled: Samples = np.maximum(decades, decades.max() - _RANGE_DECADES) / 4 + 1
        return scaled.astype(np.float32)
