"""Timed segments from made-up outputs, and subtitles as FFmpeg reads them."""

import io

import pytest

from octavo import Completion, OctavoError, Segment, Transcript
from octavo.audio.segments import MAX_PASSES, Clock, Window
from octavo_api.v1.executor_pb2 import EncoderConfig
from octavo_api.v1.request_pb2 import GenerateRequest

FIRST_TIME = 1000
# A tick is a second, and has one byte of features.
CLOCK = Clock(FIRST_TIME, 1.0, EncoderConfig(max_tokens=30))


def window_of(seconds):
    return Window(GenerateRequest(encoder={"features": bytes(range(30))}), 100, 100 + seconds)


def hear(window, *output):
    """A number is a time, and a letter a token of text."""
    ids = [ord(it) if isinstance(it, str) else FIRST_TIME + it for it in output]
    text = "".join(it if isinstance(it, str) else f"<|{it}.00|>" for it in output)
    return window.take_timed(Completion(text), ids, CLOCK)


def spans(window):
    return [(it.start, it.end, it.text) for it in window.segments]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ([1, "a", "b", 3, 5, "c", 7], [(101, 103, "ab"), (105, 107, "c")]),
        ([1, "a"], [(101, 120, "a")]),
        ([0, "a", 25], [(100, 120, "a")]),
        ([0, "a", 20, 20, "b"], [(100, 120, "a"), (120, 120, "b")]),
        ([0], []),
    ],
)
def test_one_pass_keeps_all_text_and_stays_in_the_window(output, expected):
    assert hear(window := window_of(20), *output) is None
    assert spans(window) == expected


def test_an_open_segment_is_heard_again_until_the_passes_run_out():
    window = window_of(30)
    for done in range(1, MAX_PASSES):
        rest = hear(window, 0, "a", 2, 3, "b")
        assert rest.encoder.features == bytes(range(2 * done, 30)) + bytes(2 * done)
    assert hear(window, 0, "a", 2, 3, "b") is None
    closed = [(100 + 2 * n, 102 + 2 * n, "a") for n in range(MAX_PASSES)]
    assert spans(window) == [*closed, (101 + 2 * MAX_PASSES, 130, "b")]


def test_the_rest_is_heard_again_though_the_open_segment_starts_past_the_end():
    rest = hear(window := window_of(20), 0, "a", 5, 22)
    assert spans(window) == [(100, 105, "a")]
    assert rest.encoder.features == bytes(range(5, 30)) + bytes(5)


def test_words_of_no_length_are_still_shown():
    rows = [(1, 1, " a"), (2, 3, " b"), (4, 4, " c")]
    cues = Transcript("", "en", 4, [Segment(*row, [], 0, 0) for row in rows]).vtt().split("\n\n")
    assert cues[1:-1] == ["00:00:00.000 --> 00:00:01.000\na", "00:00:02.000 --> 00:00:04.000\nb c"]


def test_a_tokenizer_that_hides_times_is_named():
    with pytest.raises(OctavoError, match="tokenizer does not write"):
        window_of(30).take_timed(Completion("a"), [FIRST_TIME, 97, FIRST_TIME + 1], CLOCK)


@pytest.mark.parametrize(
    ("kind", "demuxer", "odd"), [("srt", "srt", "1 → 2 & é"), ("vtt", "webvtt", "1 --> 2 & é")]
)
def test_ffmpeg_reads_the_subtitles(kind, demuxer, odd):
    av = pytest.importorskip("av")
    rows = [(0.02, 59.9996, " One,\n\ntwo"), (60, 61, " "), (3661.5, 3662, "1 --> 2 & é")]
    transcript = Transcript("", "en", 3662, [Segment(*row, [], 0, 0) for row in rows])
    with av.open(io.BytesIO(getattr(transcript, kind)().encode()), format=demuxer) as file:
        cues = [
            (packet.pts, packet.duration, cue.dialogue.decode())
            for packet in file.demux()
            if packet.size
            for cue in packet.decode()
        ]
    assert cues == [(20, 59980, "One, two"), (3661500, 500, odd)]
