"""MP4 and WebM, which libsndfile lacks. FFmpeg reads them, in a process that may safely die."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from subprocess import PIPE, Popen

from octavo.audio import unpack_main
from octavo_api.errors import OctavoError


def demuxer_for(data: bytes) -> str | None:
    """FFmpeg is not left to guess: some of its formats are lists of URLs to open."""
    if data[4:8] == b"ftyp":
        return "mp4"
    return "matroska" if data.startswith(b"\x1a\x45\xdf\xa3") else None


@contextmanager
def unpacked(data: bytes, demuxer: str) -> Iterator[int]:
    """Yields a pipe for libsndfile. The process's failure replaces any that it causes there."""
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
