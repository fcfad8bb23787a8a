"""Reads an audio file as one channel at a given rate, a block at a time."""

import io
import os
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.audio.containers import demuxer_for, unpacked, with_finished_header
from octavo_api.errors import OctavoError

# Audio is given as a file's path or as its contents.
Audio = str | os.PathLike[str] | bytes
Samples = NDArray[np.float32]

MAX_BYTES = 512 << 20
MAX_SECONDS = 1800
MAX_CHANNELS = 8
MIN_RATE, MAX_RATE = 4_000, 192_000
_BLOCK_FRAMES = 1 << 16
# libsndfile reports more frames than this for a pipe, or a file that does not state its length.
_UNKNOWN_FRAMES = 1 << 48


def read_blocks(audio: Audio, rate: int) -> Iterator[Samples]:
    # These are imported late, so that a host that serves no audio does not need them.
    import soundfile
    import soxr

    demuxer = demuxer_for(data := with_finished_header(_contents(audio)))
    opening = unpacked(data, demuxer) if demuxer else nullcontext(io.BytesIO(data))
    try:
        with opening as source, soundfile.SoundFile(source, closefd=False) as file:
            _check_header(file)
            # soundfile seeks after each read of a seekable file. That garbles MP3, and fails if
            # the file states no length.
            file.seekable = lambda: False
            resampler = soxr.ResampleStream(file.samplerate, rate, 1)
            for block in _mixed_blocks(file):
                yield block if file.samplerate == rate else resampler.resample_chunk(block)
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
    except soundfile.LibsndfileError as error:
        cause = error.error_string.removeprefix("Error : ").rstrip(".")
        raise _refusal(
            f"cannot be read as WAV, FLAC, Ogg, MP3, AIFF, MP4 or WebM ({cause})"
        ) from None


def _contents(audio: Audio) -> bytes:
    if isinstance(audio, str | os.PathLike):
        try:
            with open(audio, "rb") as file:
                audio = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise _refusal(f"cannot read {audio!s}: {error.strerror}") from None
    elif not isinstance(audio, bytes | bytearray):
        raise _refusal(f"must be a path or a file's bytes, not {type(audio).__name__}")
    if not 0 < len(audio) <= MAX_BYTES:
        raise _refusal(f"must have 1 to {MAX_BYTES} bytes")
    return audio


def _check_header(file: Any) -> None:
    if file.channels > MAX_CHANNELS:
        raise _refusal(f"has {file.channels} channels, and the limit is {MAX_CHANNELS}")
    if not MIN_RATE <= file.samplerate <= MAX_RATE:
        raise _refusal(f"its rate must be {MIN_RATE} to {MAX_RATE} Hz, not {file.samplerate}")
    if MAX_SECONDS * file.samplerate < file.frames < _UNKNOWN_FRAMES:
        seconds = file.frames / file.samplerate
        raise _refusal(f"lasts {seconds:.1f} s, and the limit is {MAX_SECONDS}")


def _mixed_blocks(file: Any) -> Iterator[Samples]:
    num_frames = 0
    while len(block := file.read(_BLOCK_FRAMES, "float32", always_2d=True)):
        num_frames += len(block)
        if num_frames > MAX_SECONDS * file.samplerate:
            raise _refusal(f"lasts longer than the limit of {MAX_SECONDS} s")
        # Full scale is 1. The comparison is written so that NaN fails it too.
        if not np.abs(block).max() <= 1e6:
            raise _refusal("has samples that are NaN, or far beyond full scale")
        yield block.mean(axis=1)
    if not num_frames:
        raise _refusal("holds no samples")


def _refusal(problem: str) -> OctavoError:
    return OctavoError.invalid("audio", problem)
