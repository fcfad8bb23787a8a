"""Reads an MP4 or WebM file on stdin, and writes its sound to stdout as AU of no stated length.

It is run by its path, since importing the package would take longer than most files do.
"""

import io
import resource
import signal
import struct
import sys
from contextlib import suppress

MAX_CPU_SECONDS = 60
# Beside the file. A few bytes of MP4 can ask for an index of gigabytes.
MAX_MEMORY_BYTES = 1 << 30
_DECODERS = ("aac", "alac", "flac", "mp3float", "opus", "vorbis", "pcm_s16le", "pcm_f32le")
_AU_FLOAT32 = 6


def unpack(data: bytes, demuxer: str) -> None:
    try:
        import av
    except ImportError:
        sys.exit("that needs PyAV, which is in Octavo's `media` extra")

    # The file may refer to no other, and its pictures are never decoded.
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
        for frame in file.decode(track):
            # The container's own figures can be wrong, as they are for HE-AAC.
            form = (frame.sample_rate, frame.layout.nb_channels)
            if first_form is None:
                first_form = form
                out.write(struct.pack("<4sIiIII", b"dns.", 24, -1, _AU_FLOAT32, *form))
            elif form != first_form:
                sys.exit("its rate or its channels change part-way")
            for block in interleaver.resample(frame):
                out.write(memoryview(block.planes[0])[: 4 * block.samples * form[1]])
        if first_form is None:
            sys.exit("it holds no samples")


def main() -> None:
    # That is how it learns that the reader has had enough.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    data = sys.stdin.buffer.read()
    for kind, most in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, MAX_CPU_SECONDS),
        (resource.RLIMIT_AS, MAX_MEMORY_BYTES + len(data)),
    ):
        with suppress(ValueError):  # It is lower already.
            resource.setrlimit(kind, (most, most))
    try:
        unpack(data, sys.argv[1])
    except Exception as error:  # FFmpeg's errors have many classes.
        sys.exit(getattr(error, "strerror", None) or repr(error))


if __name__ == "__main__":
    main()
