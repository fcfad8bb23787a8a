"""Chats with images, through the real planner and runner, against transformers in float32."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from gpu_worker.runner.runner import Runner
from gpu_worker.sampling.sampler import Sampler
from gpu_worker.vision.encoder import VisionEncoder
from octavo.client.request import build_request
from octavo_api.errors import OctavoError
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import SchedulerSettings
from octavo_api.wire.limits import VISION_PATCHES_PER_TOKEN
from scheduler_service.admission.engine_request import make_engine_request
from scheduler_service.admission.prompts import read_prompts
from scheduler_service.routing.dispatcher import Dispatcher
from tests.support import parity
from tests.support.in_process import Engine
from tests.support.vision import (
    IMAGE_ID,
    OPTIONS,
    assert_all_match,
    chat,
    edited,
    file_of,
    picture,
    png,
    start,
    tiny_vision_model,
)

CHATS = [
    chat("What is this?", png(70, 50, 1)),
    chat(png(20, 90, 2), "And this?"),
    chat("No picture at all."),
    chat("Compare ", png(9, 9, 3), png(300, 40, 4), " with ", png(33, 34, 5), ", please."),
    chat(png(200, 210, 6)),
]
LARGE = png(200, 200, 7)


@pytest.fixture(scope="module", params=["idefics3", "qwen2_vl"])
def saved(request, tmp_path_factory):
    reference = tiny_vision_model(request.param)
    return reference, reference.save(tmp_path_factory.mktemp(request.param))


@pytest.fixture
def passes(monkeypatch):
    """Records the pieces of each pass of a vision encoder."""
    seen, run = [], VisionEncoder.begin
    monkeypatch.setattr(VisionEncoder, "begin", lambda own, it: seen.append(it) or run(own, it))
    return seen


def test_a_batch_shares_a_pass_of_the_vision_encoder(saved, passes):
    reference, folder = saved
    assert_all_match(reference, start(folder, max_batch_tokens=2048), CHATS)
    assert len(passes) == 1


@pytest.mark.parametrize("policy", ["first-come", "equal-progress", "none"])
def test_chunks_run_each_piece_once_within_the_budget(saved, passes, policy):
    reference, folder = saved
    engine, by_step = start(folder, max_batch_tokens=23, chunking_policy=policy), []
    launch = engine.runner.launch

    def counted(step):
        before, launched = len(passes), launch(step)
        # A piece that runs ahead begins last, and takes only a few blocks in this step.
        ahead = step.vision_work.piece_start if step.HasField("vision_work") else None
        whole = [own for own in passes[before:] if own is not passes[-1] or own[0].start != ahead]
        by_step.append([len(piece.patches) for own in whole for piece in own])
        return launched

    engine.runner.launch = counted
    assert_all_match(reference, engine, CHATS)
    pieces = [piece for own in passes for piece in own]
    assert len(set(pieces)) == len(pieces) >= 6
    kept = [len(it.last_embeddings) for it in pieces if it.last_embeddings is not None]
    assert len(kept) <= len(pieces) - 2
    assert max(kept) <= 16
    assert all(len(own) < 2 or sum(own) <= 23 * VISION_PATCHES_PER_TOKEN for own in by_step)


def test_under_preemption(saved):
    reference, folder = saved
    engine = start(folder, kv_blocks=16, max_batch_tokens=40)
    chats = [chat(f"{seed}?", png(90, 25 + seed, seed)) for seed in range(6)]
    assert_all_match(reference, engine, chats, max_tokens=60)
    assert engine.planner.num_preemptions > 0


def test_only_the_same_image_shares_kv(saved, passes):
    reference, folder = saved
    engine, before = start(folder), "Here is a picture, after a block or two of text: "
    (first,) = assert_all_match(reference, engine, [chat(before, LARGE, "Who?")])
    ids = first.prompt_token_ids
    image_start, image_end = ids.index(IMAGE_ID), len(ids) - ids[::-1].index(IMAGE_ID)

    passes.clear()
    (same,) = assert_all_match(reference, engine, [chat(before, LARGE, "Where?")])
    assert same.usage.num_cached_tokens >= image_end
    assert not passes

    (other,) = assert_all_match(reference, engine, [chat(before, png(200, 200, 8), "Who?")])
    assert other.prompt_token_ids == ids
    assert 32 <= other.usage.num_cached_tokens <= image_start
    assert other.logprobs != first.logprobs


def test_a_request_that_starts_again_keeps_its_images(saved):
    """A request starts again when the peer that was running it is lost."""
    engine, request = start(saved[1]), build_request(CHATS[3], {}, "")
    model = engine._model
    ids, _, media, _ = read_prompts(request, model, engine._limits)
    original = make_engine_request(request, ids, len(ids) + 1, None, model, True, 0, (), media)
    dispatcher = Dispatcher(SimpleNamespace(model=model), SchedulerSettings(), "cache-aware", None)
    again = dispatcher._renew(original, request)
    assert (len(again.attachment.images), len(again.first.blocks.extra_keys)) == (3, 3)
    assert (again.attachment, again.first.options) == (original.attachment, original.first.options)
    assert again.first.blocks.extra_keys == original.first.blocks.extra_keys


def test_samples_and_beams_share_one_pass(saved, passes):
    reference, folder = saved
    engine, messages = start(folder), CHATS[0]
    ids = reference.read(messages)
    for options in ({"num_sequences": 3, "temperature": 1, "seed": 1}, {"beam_width": 3}):
        passes.clear()
        completion = engine.generate(messages, cache_salt=str(options), **OPTIONS | options)
        assert len({tuple(it.token_ids) for it in completion.sequences}) == 3
        assert len(passes) == 1
        for own in completion.sequences:
            assert parity.logprob_errors(reference, ids, own).max() < 1e-3


def test_decoding_is_as_plain_as_without_images(saved, monkeypatch):
    """Only such steps replay both their graphs."""
    engine, edits, picks = start(saved[1]), [], []
    forward, pick = Runner._forward, Sampler.sample_with_ops
    monkeypatch.setattr(Runner, "_forward", lambda *it: edits.append(it[2]) or forward(*it))
    monkeypatch.setattr(Sampler, "sample_with_ops", lambda *it: picks.append(1) or pick(*it))
    engine.generate(CHATS[0], **OPTIONS)
    assert [bool(own) for own in edits] == [True] + [False] * 11
    assert not picks


def test_with_drafts(saved):
    reference, folder = saved
    engine = start(folder, speculation="lookahead", adaptive_speculation=False)
    assert_all_match(reference, engine, CHATS[:2], max_tokens=30)
    assert engine.planner.drafts.num_verified > 0


def test_quantised_and_streamed_weights_leave_the_vision_encoder_alone(saved):
    reference, folder = saved
    assert_all_match(reference, start(folder, gpu_weights_percent=0.5), CHATS[:1])
    engine = start(folder, quantization="int8", kv_dtype="int8")
    completion, ids = engine.generate(CHATS[0], **OPTIONS), reference.read(CHATS[0])
    assert 1e-4 < parity.logprob_errors(reference, ids, completion).mean() < 0.1


def test_the_prompt_is_scored(saved):
    reference, folder = saved
    completion = start(folder).generate(CHATS[1], prompt_logprobs=True, **OPTIONS)
    ids = reference.read(CHATS[1])
    with torch.inference_mode():
        logprobs = reference(torch.tensor([ids]), 0).logits[0].log_softmax(-1)
    error = torch.tensor(completion.prompt_logprobs) - parity.chosen(logprobs, ids[1:])
    assert error.abs().max() < 1e-3


def test_formats_orientation_and_transparency(saved):
    reference, folder = saved
    image, clear, exif = picture(60, 30), picture(40, 40, 1), Image.Exif()
    exif[0x0112] = 6
    clear.putalpha(picture(40, 40, 2).convert("L"))
    on_white = Image.alpha_composite(Image.new("RGBA", clear.size, "white"), clear).convert("RGB")
    files = [
        file_of(image, "JPEG", exif=exif),
        file_of(image.convert("CMYK"), "JPEG"),
        file_of(image, "WEBP"),
        file_of(image, "GIF", save_all=True, append_images=[picture(60, 30, 3)]),
        file_of(image.convert("L")),
    ]
    engine = start(folder)
    assert_all_match(reference, engine, [chat(data) for data in files], max_tokens=2)
    reference.assert_match(
        chat(file_of(on_white)), engine.generate(chat(file_of(clear)), **OPTIONS)
    )


def test_a_plain_text_reaches_a_template_that_wants_parts(saved):
    reference, folder = saved
    completion = start(folder).generate([{"role": "user", "content": "Hi"}], **OPTIONS)
    reference.assert_match(chat("Hi"), completion)


def test_the_processors_template_comes_before_the_tokenizers(saved, tmp_path):
    reference, folder = saved
    edited(folder, tmp_path, "tokenizer_config.json", lambda it: it.update(chat_template="No"))
    source = {"chat_template": (tmp_path / "chat_template.jinja").read_text()}
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps(source))
    assert_all_match(reference, start(tmp_path), CHATS[:1], max_tokens=1)


def test_what_cannot_be_read_is_refused(saved):
    engine = start(saved[1])
    for messages, problem in [
        (chat(png(9, 9), LARGE[: len(LARGE) // 2]), "image 2 is damaged or cut short"),
        ([{"role": "system", "content": "<image>"}, *chat(LARGE)], "a text holds <image>"),
    ]:
        with pytest.raises(OctavoError, match=problem):
            engine.generate(messages, **OPTIONS)


@pytest.mark.parametrize("images", [[], [LARGE]], ids=["alone", "beside an image"])
def test_an_image_token_that_a_user_types_is_text(saved, images):
    engine = start(saved[1])
    typed, other = (
        engine.generate(chat(f"an {text} typed", *images), max_tokens=1, prompt_token_ids=True)
        for text in ("<image>", "<other>")
    )
    # The tokenizer has a token for each byte, so the prompts differ in those five letters only.
    pairs = zip(typed.prompt_token_ids, other.prompt_token_ids, strict=True)
    assert sum(ours != theirs for ours, theirs in pairs) == 5


def test_random_weights_need_only_the_config(saved, tmp_path):
    for path in saved[1].iterdir():
        if path.name.startswith(("config", "tokenizer", "chat_template")):
            shutil.copy(path, tmp_path)
    engine = start(tmp_path, random_weights=True, max_batch_tokens=64)
    engine._call(engine.runner.warm_up)
    first, second = (engine.generate(chat(png(40, 40, seed)), **OPTIONS) for seed in (1, 2))
    assert first.logprobs != second.logprobs


def test_the_preprocessor_is_checked_and_names_the_blocks(saved, tmp_path):
    def digest(**values):
        folder = edited(
            saved[1], tmp_path, "preprocessor_config.json", lambda it: it.update(values)
        )
        return Engine(folder)._replica.info.model_digest

    assert digest() != digest(image_mean=[0.1, 0.2, 0.3])
    for key, value in {"image_std": [1, 0, 1], "resample": 9, "do_convert_rgb": False}.items():
        with pytest.raises(StartupError, match=f"preprocessor_config.json: {key}"):
            digest(**{key: value})


@pytest.mark.parametrize(
    "values", [{"do_image_splitting": False}, {"do_resize": False}], ids=lambda it: next(iter(it))
)
def test_smolvlm_and_its_other_preprocessing(values, tmp_path):
    reference = tiny_vision_model("smolvlm", scale_factor=3, tie_word_embeddings=True)
    vars(reference.images).update(values)
    chats = [CHATS[0], CHATS[1], chat(png(20, 21))]
    assert_all_match(reference, start(reference.save(tmp_path)), chats)


def test_qwen_in_both_its_file_layouts(tmp_path):
    reference = tiny_vision_model("qwen2_vl", tie_word_embeddings=True)

    def flatten(values):
        text = values.pop("text_config")
        rope = text.pop("rope_parameters")
        scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        values.update(text | values, rope_theta=rope["rope_theta"], rope_scaling=scaling)

    old = edited(reference.save(tmp_path / "saved"), tmp_path / "old", "config.json", flatten)
    new = reference.save(tmp_path / "new", save_original_format=False)
    for folder in (old, new):
        assert_all_match(reference, start(folder), CHATS[:1])
