"""whisper-tiny through the gateway and the clients, against transformers' generate."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import openai
import pytest
import torch
from transformers import AutoTokenizer, WhisperForConditionalGeneration, WhisperProcessor

from octavo import AsyncClient, Client, OctavoError
from tests.support.http import fetch, metric, openai_client, sent, strict_json
from tests.support.parity import text_prompts
from tests.support.programs import assert_clear_error, run_octavo, start_local_server
from tests.support.serving import gathering, wait_for, wait_until_idle, worker_status
from tests.support.speech import ENGLISH, GERMAN, RATE, WHISPER, as_container, as_file, samples_of

ROUTE = "/v1/audio/transcriptions"
FORM = {"Content-Type": "multipart/form-data; boundary=b"}
SAID = "Guten Morgen, meine Damen und Herren. Ich habe heute keine Zeit."


@pytest.fixture(scope="module")
def server():
    """Its cross-attention pool holds two windows."""
    settings = {"kv_blocks": 780, "tokens_per_block": 4}
    with start_local_server(WHISPER, gateway=True, dtype="float32", **settings) as server:
        yield server
        wait_until_idle(server.address)


@pytest.fixture(scope="module")
def client(server):
    with openai_client(server.url, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def reference():
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype="float32")
    processor = WhisperProcessor.from_pretrained(WHISPER)

    @cache
    @torch.no_grad()
    def encode(data):
        inputs = processor(np.frombuffer(data, np.float32), sampling_rate=RATE, return_tensors="pt")
        return model.get_encoder()(inputs.input_features)

    def timed(part, duration):
        """It leaves the time that opens an unfinished segment in the one before."""
        ids = part["tokens"].tolist()
        ids = ids[:-1] if ids[-2] > model.generation_config.no_timestamps_token_id else ids
        times = [min(float(part[key]), duration) for key in ("start", "end")]
        return pytest.approx(times), ids, processor.decode(ids, skip_special_tokens=True)

    def generate(samples, prompt="", task="transcribe", **options):
        if prompt:
            first, *rest = processor.get_prompt_ids(prompt).tolist()
            options["prompt_ids"] = torch.tensor([first, *rest[-223:]])
        if options.get("return_timestamps"):
            inputs = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
            (parts,) = model.generate(inputs, task=task, return_segments=True, **options)[
                "segments"
            ]
            return [timed(part, len(samples) / RATE) for part in parts]
        encoded = encode(samples.tobytes())
        (ids,) = model.generate(encoder_outputs=encoded, task=task, **options).tolist()
        return ids, processor.decode(ids, skip_special_tokens=True)

    return generate


def transcribe(client, file, **options):
    return client.audio.transcriptions.create(model=WHISPER, file=file, **options)


def rows(answer):
    return [([it.start, it.end], it.tokens, it.text) for it in answer.segments]


def form(**fields):
    part = b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
    return b"".join(part % (name.encode(), value) for name, value in fields.items()) + b"--b--"


def test_the_language_is_detected_and_the_encoder_runs_once(server, client, reference):
    before = worker_status(server.address).num_encoder_tokens
    own = {"response_format": "verbose_json", "extra_headers": {"X-Octavo-Tenant": "detected"}}
    answer = transcribe(client, GERMAN, **own)
    assert worker_status(server.address).num_encoder_tokens - before == 1500
    (segment,), samples = answer.segments, samples_of(GERMAN)
    assert rows(answer) == reference(samples, return_timestamps=True)
    assert (answer.text, answer.language) == (SAID, "german")
    assert answer.duration == len(samples) / RATE and -1 < segment.avg_logprob < 0


def test_timestamps_match_and_a_sentence_that_the_window_cuts_is_not_lost(client, reference):
    samples, clip = np.zeros(30 * RATE, np.float32), samples_of(GERMAN)
    samples[: len(clip)], samples[27 * RATE :] = clip, clip[: 3 * RATE]
    own = {"response_format": "verbose_json", "timestamp_granularities": ["segment"]}
    answer = transcribe(client, as_file(samples, subtype="FLOAT"), language="de", **own)
    assert rows(answer) == reference(samples, language="de", return_timestamps=True)
    assert [it.seek for it in answer.segments] == [0, round(100 * answer.segments[0].end)]
    assert answer.text.count("meine Damen und Herren") == 2


@pytest.mark.parametrize(
    ("kind", "head"), [("srt", "1\n00:00:00,"), ("vtt", "WEBVTT\n\n00:00:00.")]
)
def test_a_browsers_recording_gets_subtitles(client, kind, head):
    clip = samples_of(GERMAN, 48000)
    webm = as_container(np.stack([clip, clip], axis=1), 48000, "webm", "libopus", live="1")
    text = transcribe(client, webm, language="de", response_format=kind)
    assert text.startswith(head) and " --> 00:00:0" in text and "heute keine Zeit" in text


def test_a_translation_matches(client, reference):
    _, expected = reference(samples_of(GERMAN), task="translate", language="de")
    text = client.audio.translations.create(model=WHISPER, file=GERMAN, response_format="text")
    assert text == f"{expected.strip()}\n" and SAID not in text


def test_windows_match_in_a_batch_under_preemption(server, client, reference):
    clip, slower = samples_of(ENGLISH), samples_of(ENGLISH, 17000)
    samples = np.zeros(33 * RATE, np.float32)
    samples[: len(clip)], samples[int(23.3 * RATE) :][: len(slower)] = clip, slower
    tokenizer = AutoTokenizer.from_pretrained(WHISPER)
    words = text_prompts(tokenizer)[-1] * 2
    # Each is cut to the limit. Thirteen such windows start in the pool, and soon outgrow it.
    prompts = [tokenizer.decode(words[:end], skip_special_tokens=True) for end in range(241, 248)]
    file, before = as_file(samples, subtype="FLOAT"), worker_status(server.address).num_preemptions
    with (
        Client(server.address) as own,
        ThreadPoolExecutor(len(prompts)) as threads,
        gathering(server, 2 * len(prompts)),
    ):
        answers = [threads.submit(own.transcribe, file, prompt=p, language="en") for p in prompts]
    assert worker_status(server.address).num_preemptions > before
    for prompt, answer in zip(prompts, (it.result() for it in answers), strict=True):
        assert [round(it.end) for it in answer.segments] == [23, 33]
        for segment in answer.segments:
            window = samples[round(segment.start * RATE) : round(segment.end * RATE)]
            assert (segment.token_ids, segment.text) == reference(window, prompt, language="en")
        assert answer.text == "".join(it.text for it in answer.segments).strip()
    *deltas, done = transcribe(client, file, prompt=prompt, language="en", stream=True)
    assert len(deltas) > 1 and "".join(it.delta for it in deltas) == done.text == answer.text


def test_broken_files_fail_beside_a_stereo_one_at_another_rate(client):
    fast, flac = samples_of(GERMAN, 44100), as_file(samples_of(GERMAN), format="FLAC")
    # Its header claims 2**32 samples and more.
    endless = flac[:21] + bytes([flac[21] | 1]) + flac[22:]
    broken = [
        (b"", "must have 1 to"),
        (b"this is no audio" * 9, "cannot be read as WAV"),
        (flac[: len(flac) // 2], "cannot be read as WAV"),
        (endless, "the limit is 1800"),
        (as_file(np.zeros(0)), "holds no samples"),
        (as_file(np.full(9, np.nan), subtype="FLOAT"), "NaN"),
        (as_file(np.zeros((9, 9))), "has 9 channels"),
        (as_file(np.zeros(9), rate=1), "rate must be"),
    ]
    with ThreadPoolExecutor() as threads:
        stereo = as_file(np.stack([np.zeros_like(fast), fast], axis=1), 44100)
        healthy = threads.submit(transcribe, client, stereo, language="de")
        for file, message in broken:
            with pytest.raises(openai.BadRequestError, match=f"file: .*{message}"):
                transcribe(client, file)
        assert healthy.result().text == SAID


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities": ["segment"]}, "timestamp_granularities"),
        (
            {"timestamp_granularities": ["segment", "word"], "response_format": "verbose_json"},
            "timestamp_granularities",
        ),
        ({"include": ["logprobs"]}, "include"),
        ({"chunking_strategy": {"type": "server_vad"}}, "chunking_strategy"),
        ({"stream": True, "response_format": "verbose_json"}, "stream"),
        ({"language": "klingon"}, "language"),
        ({"language": "de", "temperature": -1}, "temperature"),
        ({"prompt": "<|translate|>"}, "prompt"),
    ],
)
def test_a_bad_field_is_refused_by_name(client, options, param):
    with pytest.raises(openai.BadRequestError) as caught:
        transcribe(client, GERMAN, **options)
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("body", "headers", "status", "message"),
    [
        ({"file": "a"}, {}, 400, "must be multipart/form-data"),
        (form(language=b"en"), FORM, 400, "file: Field required"),
        (form(file=b"a")[:-5], FORM, 400, "close with its boundary"),
        (form(**{f"f{i}": b"" for i in range(33)}), FORM, 400, "at most 32 fields"),
        (form(file=b"a")[:-5] + form(file=b"b"), FORM, 400, "file: is given twice"),
        (form(file=b"a", prompt=b"\xff"), FORM, 400, "prompt: must be UTF-8"),
        (b"--b\r\n\r\na\r\n--b--", FORM, 400, "needs a name"),
        (b"\n-\n" * 9 + form(file=b"a"), FORM, 400, "must open"),
        (b"--b", FORM | {"Content-Length": str(1 << 31)}, 413, "max_http_body_bytes"),
    ],
    ids=range(9),
)
def test_a_bad_form_is_refused(server, body, headers, status, message):
    answer = fetch(server.url, ROUTE, body, headers)
    assert answer[0] == status and message in strict_json(answer[1])["error"]["message"]


def test_whatever_sends_text_is_pointed_here(server, client):
    for call in (
        lambda: client.completions.create(model=WHISPER, prompt="a"),
        lambda: client.chat.completions.create(model=WHISPER, messages=[]),
        lambda: client.embeddings.create(model=WHISPER, input="a"),
    ):
        with pytest.raises(openai.BadRequestError, match=f"takes audio; use {ROUTE}"):
            call()
    assert_clear_error(run_octavo("generate", "a", "--server", server.address), "takes audio")


def test_a_client_that_leaves_stops_its_windows(server):
    before = metric(server.url, "octavo_requests_total", outcome="cancelled")
    file = as_file(np.resize(samples_of(ENGLISH), 100 * RATE))
    with sent(server.url, ROUTE, form(file=file, language=b"en"), FORM):
        wait_for(lambda: worker_status(server.address).num_running, "a window to start")
    wait_until_idle(server.address)
    assert metric(server.url, "octavo_requests_total", outcome="cancelled") > before


def test_the_clients_transcribe_a_path_or_bytes(server, tmp_path):
    async def run():
        async with AsyncClient(server.address) as client:
            return await client.transcribe(GERMAN.read_bytes(), prompt="Hallo.", timestamps=True)

    with Client(server.address) as client:
        for result in (client.transcribe(GERMAN, prompt="Hallo."), asyncio.run(run())):
            assert (result.text, result.language) == (SAID, "de")
        with pytest.raises(OctavoError, match="No such file"):
            client.transcribe(tmp_path / "absent.wav")
