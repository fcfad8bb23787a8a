"""The Gemma and Qwen families with images, through the real planner and runner, in float32."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpu_worker.vision.encoder import VisionEncoder
from octavo.client.request import build_request
from octavo_api.errors import OctavoError
from octavo_api.runtime.process import StartupError
from scheduler_service.admission.chat_images import check_parts
from scheduler_service.admission.multimodal_rules import check_multimodal
from tests.support import parity
from tests.support.vision import (
    IMAGE_ID,
    OPTIONS,
    assert_all_match,
    chat,
    edited,
    png,
    start,
    tiny_vision_model,
)

BIDIRECTIONAL = ["gemma3", "gemma4", "gemma4_moe"]
FAMILIES = [*BIDIRECTIONAL, "gemma4_small", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"]
CHATS = [
    chat("What is this?", png(70, 50, 1)),
    chat("No picture at all, but more tokens than the window holds."),
    chat("Compare ", png(9, 9, 3), png(300, 40, 4), " with ", png(33, 64, 5), ", please."),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Returns a function from a family's name to its reference and its folder."""
    made = {}

    def save(name):
        if name not in made:
            reference = tiny_vision_model(name)
            made[name] = reference, reference.save(tmp_path_factory.mktemp(name))
        return made[name]

    return save


@pytest.mark.parametrize("name", FAMILIES)
def test_batched_and_chunked_with_every_tensor_used(saved, name, caplog):
    reference, folder = saved(name)
    assert_all_match(reference, start(folder, max_batch_tokens=90), CHATS, max_tokens=6)
    assert "no use for" not in caplog.text


@pytest.mark.parametrize("policy", ["equal-progress", "none"])
def test_no_chunking_policy_cuts_a_bidirectional_image(saved, policy):
    reference, folder = saved("gemma3")
    engine = start(folder, max_batch_tokens=40, chunking_policy=policy)
    assert_all_match(reference, engine, CHATS, max_tokens=3)


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_a_prefix_hit_may_end_inside_a_bidirectional_image(saved, name):
    reference, folder = saved(name)
    engine, image = start(folder, partial_reuse=False), png(60, 60)
    for question in ("Who?", "Where?"):
        (completion,) = assert_all_match(reference, engine, [chat(image, question)], max_tokens=3)
    ids, num_cached = completion.prompt_token_ids, completion.usage.num_cached_tokens
    assert ids[num_cached - 1 : num_cached + 2] == [IMAGE_ID] * 3


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_bidirectional_images_wait_for_blocks_and_survive_preemption(saved, name):
    reference, folder = saved(name)
    engine = start(folder, kv_blocks=12, max_batch_tokens=80)
    chats = [chat("?" * 5 * seed, png(90, 25 + 9 * seed, seed)) for seed in range(4)]
    assert_all_match(reference, engine, chats, max_tokens=45)
    assert engine.planner.num_preemptions > 0


def test_what_would_cut_a_bidirectional_image_is_refused(saved):
    folder = saved("gemma4")[1]
    with pytest.raises(StartupError, match="70 tokens in one step; raise --max-batch-tokens"):
        start(folder, max_batch_tokens=64)
    model = start(folder)._model
    with pytest.raises(OctavoError, match="prompt_logprobs: cannot be used with images"):
        check_multimodal(build_request(CHATS[0], {"prompt_logprobs": True}, ""), model)


@pytest.mark.parametrize("name", ["gemma4_moe", "gemma4_small"])
def test_with_trees_of_drafts_and_streamed_weights_and_then_quantised(saved, name):
    reference, folder = saved(name)
    drafts = {"speculation": "lookahead", "adaptive_speculation": False}
    engine = start(folder, gpu_weights_percent=0.5, **drafts)
    assert_all_match(reference, engine, CHATS[:1])
    assert engine.planner.drafts.num_verified > 0
    engine = start(folder, quantization="int8", kv_dtype="int8")
    completion, ids = engine.generate(CHATS[0], **OPTIONS), reference.read(CHATS[0])
    assert 1e-4 < parity.logprob_errors(reference, ids, completion).mean() < 0.1


def test_a_small_gemma_drafts_for_a_large_one(saved):
    reference, folder = saved("gemma4")
    drafts = {"speculation": "draft-model", "draft_model": str(saved("gemma4_small")[1])}
    engine = start(folder, adaptive_speculation=False, **drafts)
    assert_all_match(reference, engine, CHATS[:2])
    assert engine.planner.drafts.num_verified > 0


def test_a_large_image_is_encoded_a_block_at_a_time_beside_decodes(saved, monkeypatch):
    reference, folder = saved("qwen3_vl")
    engine, advance, by_step = start(folder, max_batch_tokens=16), VisionEncoder.advance, [0]

    def counted(encoder, state, num_blocks):
        before = state.num_done
        advance(encoder, state, num_blocks)
        by_step[-1] += state.num_done - before

    monkeypatch.setattr(VisionEncoder, "advance", counted)
    chats = [
        chat("Hi"),
        chat("There are two, after a chunk of text:", png(200, 200, 1), png(200, 190, 2)),
    ]
    assert_all_match(reference, engine, chats, lambda step: by_step.append(0), max_tokens=30)
    assert [count for count in by_step if count] == [1] * 6


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3_5"])
def test_without_the_vision_encoder(saved, name, caplog):
    reference, folder = saved(name)
    engine = start(folder, language_model_only=True, max_batch_tokens=32)
    assert_all_match(reference, engine, CHATS[1:2], max_tokens=3)
    assert engine.runner._model.vision_encoder is None
    assert "no use for" not in caplog.text
    with pytest.raises(OctavoError, match="takes no images under --language-model-only"):
        check_parts(build_request(CHATS[0], {}, "").prompt.chat, engine._model)


def with_tensors(folder, edit):
    """Rewrites the checkpoint. `edit` turns a name and a tensor into those to store."""
    path = folder / "model.safetensors"
    save_file(dict(edit(*item) for item in load_file(path).items()), path)
    return folder


def test_gemma3_as_it_is_published(saved, tmp_path, caplog):
    """Its files have older tensor names, and leave defaults out of the text config."""
    reference = tiny_vision_model("gemma3", {"num_hidden_layers": 6, "layer_types": None})

    def shorten(values):
        text = values["text_config"]
        for key in ("layer_types", "rope_parameters", "hidden_activation", "rms_norm_eps"):
            del text[key]

    def rename(name, tensor):
        name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
        return name.replace("vision_tower.", "vision_tower.vision_model."), tensor

    folder = reference.save(tmp_path / "saved", save_original_format=False)
    folder = with_tensors(edited(folder, tmp_path / "old", "config.json", shorten), rename)
    assert_all_match(reference, start(folder), CHATS[:1], max_tokens=3)
    assert "no use for" not in caplog.text


def test_gemma4_as_it_is_published(saved, tmp_path):
    """Its files describe the layers of full attention with keys that transformers has dropped."""
    reference, folder = saved("gemma4_moe")

    def respell(values):
        del values["text_config"]["per_layer_config"]
        values["text_config"] |= {"global_head_dim": 32, "num_global_key_value_heads": 1}

    engine = start(edited(folder, tmp_path, "config.json", respell))
    assert_all_match(reference, engine, CHATS[:1], max_tokens=3)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_qwen3_vl_stacks_its_experts_in_either_order(saved, tmp_path, is_transposed):
    reference = saved("qwen3_vl_moe")[0]

    def transpose(name, tensor):
        return name, tensor.mT.contiguous() if is_transposed and ".experts." in name else tensor

    folder = with_tensors(reference.save(tmp_path, save_original_format=False), transpose)
    assert_all_match(reference, start(folder), CHATS[:1], max_tokens=3)


@pytest.mark.parametrize("name", ["gemma3", "gemma4_small", "qwen2_5_vl", "qwen3_vl"])
def test_warm_up_runs_in_bfloat16_on_random_weights(saved, name):
    engine = start(saved(name)[1], random_weights=True, dtype="bfloat16", max_batch_tokens=80)
    engine._call(engine.runner.warm_up)
    assert torch.tensor(engine.generate(CHATS[0], max_tokens=2).logprobs).isfinite().all()
