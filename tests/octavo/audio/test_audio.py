"""Reading audio files, cutting them into windows, and the prompts of other kinds of Whisper."""

import io
import json
import subprocess
import sys

import numpy as np
import psutil
import pytest
from transformers import WhisperFeatureExtractor

from octavo import Completion, OctavoError
from octavo.audio import decoding
from octavo.audio.features import FrontEnd
from octavo.client.transcription import Transcription
from octavo_api.v1.executor_pb2 import EncoderConfig, GetModelInfoResponse, ModelConfig
from tests.support.speech import ENGLISH, RATE, as_container, as_file, samples_of

SIZES = {"feature_size": 80, "num_frames": 3000}
# As in whisper-tiny.en.
ENGLISH_ONLY = {"is_multilingual": False, "no_timestamps_token_id": 50362}
ENGLISH_ONLY |= {"prev_sot_token_id": 50360, "begin_suppress_tokens": [220, 50256]}


def decode(data):
    return np.concatenate(list(decoding.read_blocks(data, RATE)))


@pytest.mark.parametrize("num_bins", [80, 128])
def test_features_are_transformers(num_bins):
    front_end = FrontEnd(EncoderConfig(feature_size=num_bins, num_frames=3000), {})
    extractor, clip = WhisperFeatureExtractor(num_bins), samples_of(ENGLISH)
    for samples in (clip, np.resize(clip, 30 * RATE), clip[:1]):
        expected = extractor(samples, sampling_rate=RATE).input_features[0].T
        np.testing.assert_allclose(front_end.features(samples), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("rate", "format", "subtype", "most_error"),
    [
        (44100, "WAV", "PCM_24", 0.02),
        (48000, "FLAC", None, 0.02),
        (22050, "AIFF", None, 0.02),
        (44100, "MP3", None, 0.1),
        (48000, "OGG", "OPUS", 0.2),
    ],
)
def test_other_formats_and_rates_give_the_same_sound(rate, format, subtype, most_error):
    clip = samples_of(ENGLISH)[: 2 * RATE]
    error = 2 * decode(as_file(stereo_clip(rate), rate, format, subtype)) - clip
    assert error.std() < most_error * clip.std()


def stereo_clip(rate):
    louder = samples_of(ENGLISH, rate)[: 2 * rate]
    return np.stack([0.75 * louder, 0.25 * louder], axis=1)


@pytest.mark.parametrize(
    ("rate", "format", "codec", "options", "most_error"),
    [
        (44100, "ipod", "aac", {}, 0.2),
        (44100, "mp4", "alac", {"has_video": True}, 0.02),
        (44100, "mov", "pcm_s16be", {}, 0.02),
        (48000, "matroska", "pcm_s24le", {}, 0.02),
        # As a browser records it, with no length or index.
        (48000, "webm", "libopus", {"live": "1"}, 0.2),
    ],
)
def test_mp4_and_webm_give_the_same_sound(rate, format, codec, options, most_error):
    clip = samples_of(ENGLISH)[: 2 * RATE]
    samples = decode(as_container(stereo_clip(rate), rate, format, codec, **options))
    # A codec may fill its last frame with silence.
    assert 0 <= len(samples) - len(clip) < 0.03 * RATE
    assert (2 * samples[: len(clip)] - clip).std() < most_error * clip.std()


def test_a_late_start_and_a_gap_become_silence_up_to_the_limit():
    clip, form = stereo_clip(RATE), (RATE, "matroska", "pcm_f32le")
    samples = decode(as_container(clip, *form, has_video=True, starts=(1, 13)))
    sound = clip.mean(axis=1)
    expected = np.concatenate([np.zeros(RATE), sound, np.zeros(10 * RATE), sound])
    np.testing.assert_array_equal(samples, expected)
    with pytest.raises(OctavoError, match="longer than the limit"):
        decode(as_container(clip, *form, starts=(0, 10**9)))


def test_the_client_imports_without_the_modules_of_unix():
    # psutil needs them on Linux alone.
    code = "import psutil, sys; sys.modules.update(resource=None, fcntl=None); import octavo"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_bad_container_is_refused_with_its_cause_and_leaves_no_process(monkeypatch, tmp_path):
    clip = stereo_clip(RATE)
    whole, others = as_container(clip, RATE, "mp4", "aac"), psutil.Process().children()
    # Its tables claim 80 million samples, whose index would take gigabytes.
    bloated, count = bytearray(whole), (80_000_000).to_bytes(4)
    for table, place, value in (
        (b"stsz", 8, b"\0\0\0\1" + count),
        (b"stts", 12, count),
        (b"stsc", 16, count),
    ):
        start = whole.rfind(table) + place
        bloated[start : start + len(value)] = value
    for data, message in [
        (bloated, "MP4 or WebM"),
        (whole[: len(whole) // 2], r"MP4 or WebM \(Invalid data"),
        (as_container(clip, RATE, "mp4", None, has_video=True), "no sound track"),
        (as_container(clip, RATE, "matroska", "mp2"), "its codec, mp2"),
        (as_container(clip, 2000, "matroska", "pcm_s16le"), "rate must be"),
    ]:
        with pytest.raises(OctavoError, match=message):
            decode(data)
    monkeypatch.setattr(decoding, "MAX_SECONDS", 5)
    with pytest.raises(OctavoError, match="longer than the limit of 5 s"):
        decode(as_container(np.tile(clip, (9, 1)), RATE, "matroska", "flac"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for code, message in (
        ("raise ImportError", "`media` extra"),
        ("import os; os.abort()", "crashed"),
        ("bytes(2 << 30)", "MemoryError"),
    ):
        (tmp_path / "av.py").write_text(code)
        with pytest.raises(OctavoError, match=message):
            decode(whole)
    assert set(psutil.Process().children()) <= set(others)


@pytest.mark.parametrize(
    ("format", "subtype", "riff_size"),
    [("WAV", "PCM_16", 36), ("WAV", "FLOAT", 0), ("WAVEX", "PCM_24", 0xFFFFFFFF)],
)
def test_a_wav_whose_header_was_never_finished_is_read_as_ffmpeg_reads_it(
    format, subtype, riff_size
):
    whole = as_file(stereo_clip(RATE), RATE, format, subtype)
    start = whole.index(b"data")
    # A chunk of an odd size is padded, and this one holds the name of the data chunk.
    note = b"JUNK" + (9).to_bytes(4, "little") + b"data" + bytes(6)
    header = b"RIFF" + riff_size.to_bytes(4, "little") + whole[8:start] + note + b"data" + bytes(4)
    unfinished = header + whole[start + 8 :]
    with pytest.importorskip("av").open(io.BytesIO(unfinished)) as file:
        assert sum(frame.samples for frame in file.decode(audio=0)) == 2 * RATE
    np.testing.assert_array_equal(decode(unfinished), decode(whole))
    with pytest.raises(OctavoError, match="holds no samples"):
        decode(header)


def test_a_file_that_states_no_length_is_read_up_to_the_limit(monkeypatch):
    data = bytearray(as_file(clip := samples_of(ENGLISH), format="FLAC"))
    data[22:26] = bytes(4)  # as an encoder leaves it that writes to a pipe
    assert len(decode(data)) == len(clip)
    monkeypatch.setattr(decoding, "MAX_SECONDS", 5)
    with pytest.raises(OctavoError, match="longer than the limit of 5 s"):
        decode(data)


@pytest.mark.parametrize(("seconds", "num_windows"), [(30, 1), (30.1, 2), (58, 3), (100, 4)])
def test_windows_are_cut_in_pauses_and_lose_nothing(seconds, num_windows):
    samples = np.ones(int(seconds * RATE), np.float32)
    samples[np.arange(len(samples)) % (3 * RATE) < RATE // 4] = 0
    front_end = FrontEnd(EncoderConfig(**SIZES), {})
    windows = list(front_end.windows(np.array_split(samples, 7)))
    assert len(windows) == num_windows and np.array_equal(np.concatenate(windows), samples)
    assert all(5 * RATE <= len(window) <= 30 * RATE for window in windows)
    assert not any(window[:100].any() for window in windows)


def transcription(rules, features=None, **options):
    settings = json.dumps({"features": features or {}, "generation": rules})
    encoder = EncoderConfig(**SIZES, audio_settings=settings, decoder_start_ids=[50257])
    info = GetModelInfoResponse(
        model="en",
        has_tokenizer=True,
        max_model_len=448,
        end_token_ids=[50256],
        model_config=ModelConfig(encoder=encoder),
    )
    return Transcription(info, options, "")


def test_an_english_only_model_has_no_language_or_task_in_its_prompt():
    job = transcription(ENGLISH_ONLY, language="English")
    job.read(ENGLISH, [50257, 50362, *range(300), 50256])
    assert job.detection() is None
    (request,) = job.requests
    assert request.prompt.token_ids.ids == [50360, *range(77, 300), 50257, 50362]
    assert [word.ids for word in request.sampling.bad_words] == [
        [50257, 50362, 220],
        [50257, 50362, 50256],
    ]
    job.take([Completion(" Hello<|1.20|>.")])
    result = job.result()
    assert (result.text, result.language) == ("Hello.", "en")


@pytest.mark.parametrize(
    ("rules", "options", "message"),
    [
        (ENGLISH_ONLY, {"language": "de"}, "language: must be one of: en"),
        (ENGLISH_ONLY, {"task": "translate"}, "task: en cannot translate"),
        (ENGLISH_ONLY, {"features": {"dither": 0.1}}, "dither"),
        (ENGLISH_ONLY | {"is_multilingual": True}, {}, "lacks lang_to_id"),
        (ENGLISH_ONLY, {"timestamps": True}, "has no tokens for times"),
        ({}, {}, "lacks no_timestamps_token_id"),
    ],
)
def test_what_a_model_cannot_do_is_refused(rules, options, message):
    with pytest.raises(OctavoError, match=message):
        transcription(rules, **options)
