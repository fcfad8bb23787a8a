"""Reads an MP4 or WebM file on stdin, and streams its first sound track to stdout as AU.

It is run by its path, since importing the package would take longer than most files do.
"""

import io
import signal
import struct
import sys
from contextlib import suppress

MAX_CPU_SECONDS = 60
# This is in addition to the file itself. A few bytes of MP4 can ask for an index of gigabytes.
MAX_MEMORY_BYTES = 1 << 30
_DECODERS: tuple[str, ...] = ("aac", "alac", "flac", "mp3float", "opus", "vorbis")
_DECODERS += tuple(f"pcm_{kind}{end}e" for kind in ("s16", "s24", "s32", "f32") for end in "lb")
_AU_FLOAT32 = 6
# A frame that is late by less than this is the recorder's jitter, and gets no silence before it.
_LEAST_GAP_SECONDS = 0.1
_BLOCK_BYTES = 1 << 16


def unpack(data: bytes, demuxer: str) -> None:
    try:
        import av
    except ImportError:
        sys.exit("that needs PyAV, which is in Octavo's `media` extra")

    # FFmpeg may open no other file or URL, and may decode no video.
    allowed = {"protocol_whitelist": "none", "codec_whitelist": ",".join(_DECODERS)}
    with av.open(
        io.BytesIO(data), "r", demuxer, container_options=allowed, metadata_errors="ignore"
    ) as file:
        if not file.streams.audio:
            sys.exit("it has no sound track")
        track, out = file.streams.audio[0], sys.stdout.buffer
        if (codec := getattr(track.codec_context, "name", "unknown")) not in _DECODERS:
            sys.exit(f"its codec, {codec}, is not AAC, ALAC, FLAC, MP3, Opus, Vorbis or plain PCM")
        interleaver, first_form = av.AudioResampler("flt"), None
        start, num_written = (file.start_time or 0) / av.time_base, 0
        for frame in file.decode(track):
            # The container's rate and channel count can be wrong, as they are for HE-AAC.
            form = (frame.sample_rate, frame.layout.nb_channels)
            if first_form is None:
                first_form = form
                out.write(struct.pack("<4sIiIII", b"dns.", 24, -1, _AU_FLOAT32, *form))
            elif form != first_form:
                sys.exit("its rate or its channels change part-way")
            gap = round(((frame.time or 0) - start) * frame.sample_rate) - num_written
            if gap > _LEAST_GAP_SECONDS * frame.sample_rate:
                _write_silence(4 * gap * form[1])
                num_written += gap
            num_written += frame.samples
            for block in interleaver.resample(frame):
                out.write(memoryview(block.planes[0])[: 4 * block.samples * form[1]])
        if first_form is None:
            sys.exit("it holds no samples")


def _write_silence(num_bytes: int) -> None:
    """Writes in blocks, as a file may claim a gap of any length. The reader stops at its limit."""
    for done in range(0, num_bytes, _BLOCK_BYTES):
        sys.stdout.buffer.write(bytes(min(_BLOCK_BYTES, num_bytes - done)))


def main() -> None:
    # Windows has no `resource`, and the client imports this module there too.
    import resource

    # SIGPIPE ends this process when the reader stops early.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    data = sys.stdin.buffer.read()
    for kind, most in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, MAX_CPU_SECONDS),
        (resource.RLIMIT_AS, MAX_MEMORY_BYTES + len(data)),
    ):
        with suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(kind, (most, most))
    try:
        unpack(data, sys.argv[1])
    except Exception as error:  # FFmpeg's errors have many classes.
        sys.exit(getattr(error, "strerror", None) or repr(error))


if __name__ == "__main__":
    main()
