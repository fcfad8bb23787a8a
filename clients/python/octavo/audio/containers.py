"""Prepares the files that libsndfile cannot read as they are.

FFmpeg converts MP4 and WebM, in a process of its own that may safely crash. It reads no other
format, because its wheel carries GPL libraries and so is an optional dependency.
"""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from subprocess import PIPE, Popen
from typing import Literal

from octavo.audio import unpack_main
from octavo_api.errors import OctavoError

_WAV_BYTE_ORDERS: dict[bytes, Literal["little", "big"]] = {b"RIFF": "little", b"RIFX": "big"}
_MAX_WAV_CHUNKS = 1000
_UNKNOWN_SIZE = b"\xff\xff\xff\xff"


def with_finished_header(data: bytes) -> bytes:
    """Marks a WAV file's data size of 0 as unknown, so that its samples run to the file's end.

    A recorder that is interrupted or writes to a pipe leaves that size, and FFmpeg reads it so.
    """
    if not (order := _WAV_BYTE_ORDERS.get(bytes(data[:4]))):
        return data
    position = 12
    for _ in range(_MAX_WAV_CHUNKS):
        name, size = data[position : position + 4], data[position + 4 : position + 8]
        if name == b"data":
            if size == bytes(4):
                view = memoryview(data)
                return b"".join((view[: position + 4], _UNKNOWN_SIZE, view[position + 8 :]))
            break
        num_bytes = int.from_bytes(size, order)
        position += 8 + num_bytes + num_bytes % 2
    return data


def demuxer_for(data: bytes) -> str | None:
    """Names the format for FFmpeg, which must not guess: some of its formats open URLs."""
    if data[4:8] == b"ftyp":
        return "mp4"
    return "matroska" if data.startswith(b"\x1a\x45\xdf\xa3") else None


@contextmanager
def unpacked(data: bytes, demuxer: str) -> Iterator[int]:
    """Yields a pipe of the samples. If FFmpeg fails, its error replaces that of the reader."""
    command = [sys.executable, "-P", unpack_main.__file__, demuxer]
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
        assert process.stdin and process.stdout and process.stderr
        try:
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(data)
            yield process.stdout.fileno()
        finally:
            process.stdout.close()
            lines = process.stderr.read().decode(errors="replace").splitlines()
            if (status := process.wait()) not in (0, -signal.SIGPIPE):
                limit = unpack_main.MAX_CPU_SECONDS
                cause = (
                    lines[-1] if status > 0 and lines else f"FFmpeg crashed or ran for {limit} s"
                )
                raise OctavoError.invalid("audio", f"cannot be read as MP4 or WebM ({cause})")
