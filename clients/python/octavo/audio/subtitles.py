"""Writes segments as SubRip or WebVTT."""

from collections.abc import Iterator, Sequence
from html import escape

from octavo.audio.segments import Segment


def as_srt(segments: Sequence[Segment]) -> str:
    cues = enumerate(_cues(segments, ","), 1)
    # The format has no escapes, and readers take any arrow for a line of times.
    return "".join(f"{n}\n{times}\n{text.replace('-->', '→')}\n\n" for n, (times, text) in cues)


def as_vtt(segments: Sequence[Segment]) -> str:
    cues = (f"{times}\n{escape(text, quote=False)}\n\n" for times, text in _cues(segments, "."))
    return "WEBVTT\n\n" + "".join(cues)


def _cues(segments: Sequence[Segment], point: str) -> Iterator[tuple[str, str]]:
    for segment in segments:
        # An empty line would end the cue.
        if text := " ".join(segment.text.split()):
            yield f"{_time(segment.start, point)} --> {_time(segment.end, point)}", text


def _time(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"
