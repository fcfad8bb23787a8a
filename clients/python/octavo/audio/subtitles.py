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
    cues: list[tuple[float, float, str]] = []
    for segment in segments:
        if not segment.text.strip():
            continue
        start, text = segment.start, ""
        # Players skip a cue of no length, so its words join the one before.
        if _time(segment.end, point) == _time(start, point):
            start, _, text = cues.pop() if cues else (0, 0, "")
        cues.append((start, segment.end, text + segment.text))
    for start, end, text in cues:
        # An empty line would end the cue.
        yield f"{_time(start, point)} --> {_time(end, point)}", " ".join(text.split())


def _time(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"
