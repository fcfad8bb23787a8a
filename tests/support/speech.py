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
