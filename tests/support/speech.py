"""Two clips of speech, and ways to write them again.

eSpeak NG 1.51 made them, and soxr and soundfile then wrote them as 16 kHz Vorbis at 0.8 times
the level:

    espeak-ng -v en-us -s 150 -w english.wav \\
        "The weather is very nice today, so we will walk to the market and buy some apples."
    espeak-ng -v de -s 140 -w german.wav \\
        "Guten Morgen, meine Damen und Herren. Ich habe heute keine Zeit."
"""

import io
from pathlib import Path

import pytest

soundfile, soxr = pytest.importorskip("soundfile"), pytest.importorskip("soxr")

WHISPER = "openai/whisper-tiny"
RATE = 16000
ENGLISH, GERMAN = (
    Path(__file__).parents[1] / "speech" / f"{it}.ogg" for it in ("english", "german")
)


def samples_of(path, rate=RATE):
    samples = soundfile.read(path, dtype="float32")[0]
    return samples if rate == RATE else soxr.resample(samples, RATE, rate)


def as_file(samples, rate=RATE, format="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


def as_container(samples, rate, format, codec, *, has_video=False, starts=(0,), **options):
    """`samples` are [frames, 2]. They play at each of `starts`, in seconds."""
    av = pytest.importorskip("av")
    with av.open(file := io.BytesIO(), "w", format, options) as container:
        if has_video:
            video = container.add_stream("mpeg4", width=16, height=16)
        if codec:
            track = container.add_stream(codec, rate, layout="stereo")
            for start in starts:
                frame = av.AudioFrame.from_ndarray(samples.T.copy(), "fltp", "stereo")
                frame.sample_rate, frame.pts = rate, start * rate
                container.mux(track.encode(frame))
            container.mux(track.encode())
        if has_video:
            container.mux(video.encode(av.VideoFrame(16, 16)) + video.encode())
    return file.getvalue()
