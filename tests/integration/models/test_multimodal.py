"""Images and placed embeddings through real processes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import numpy as np
import openai
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from octavo import Client, LocalServer, OctavoError
from tests.support import parity
from tests.support.adapters import save_peft
from tests.support.forked import forked_scheduler, forked_worker
from tests.support.http import anthropic_client, openai_client
from tests.support.image_host import ImageHost
from tests.support.programs import free_port, start_scheduler, start_worker
from tests.support.proxy import Proxy
from tests.support.serving import generate_all, wait_for, wait_until_idle
from tests.support.vision import (
    OPTIONS,
    SMOL_VLM,
    Reference,
    chat,
    data_url,
    file_of,
    png,
    tiny_vision_model,
)

IMAGE = png(70, 50)
ASKED = chat("What is ", IMAGE, "?")
ROWS = {"multimodal_embedding": np.ones((4, 64))}
ITEM = ROWS | {"multimodal_positions": [1], "multimodal_lengths": [4]}
MROPE = {"mrope_rotary_cos_sin": np.ones((8, 8, 2)), "mrope_position_deltas": 0}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Serves the model on four ranks, of which two have the vision encoder."""
    reference = tiny_vision_model("qwen2_vl")
    folder = reference.save(tmp_path_factory.mktemp("qwen"))
    flags = ("--kv-blocks", 64, "--max-batch-tokens", 32, "--tp", 2, "--pp", 2)
    with ExitStack() as stack:
        worker = stack.enter_context(start_worker(folder, *flags))
        proxy = stack.enter_context(Proxy(worker.wait_until_ready()))
        scheduler = stack.enter_context(start_scheduler(proxy.address))
        address = scheduler.wait_until_ready()
        client = stack.enter_context(Client(address))
        yield SimpleNamespace(**locals())
        wait_until_idle(address)
        assert "Traceback" not in scheduler.output + worker.output
        assert "no use for" not in worker.output


def test_images_in_each_form_and_their_tokens(qwen):
    chats = [ASKED, chat(png(30, 90, 1), png(40, 40, 2), "Which?"), chat("Hi")]
    for messages, completion in zip(
        chats, generate_all(qwen.address, chats, **OPTIONS), strict=True
    ):
        qwen.reference.assert_match(messages, completion)
    for part in ({"url": data_url(IMAGE)}, {"url": IMAGE, "detail": "high"}, data_url(IMAGE)):
        content = list(ASKED[0]["content"])
        content[1] = {"type": "image_url", "image_url": part}
        ids = qwen.client.tokenize([{"role": "user", "content": content}])
        assert ids == qwen.reference.read(ASKED)


def test_a_callers_own_vision_encoder(qwen):
    ids, options = qwen.reference.own_inputs(ASKED)
    parity.assert_greedy_match(qwen.reference, ids, qwen.client.generate(ids, **OPTIONS | options))


def test_an_adapter_changes_the_language_model_only(qwen, tmp_path):
    model = qwen.reference.model
    adapted = save_peft(tmp_path / "text", model, target_modules=["q_proj", "down_proj"])
    qwen.client.add_adapter("text", tmp_path / "text")
    completion = qwen.client.generate(ASKED, adapter="text", **OPTIONS)
    qwen.reference.with_model(adapted.base_model.model).assert_match(ASKED, completion)
    assert completion.token_ids != qwen.client.generate(ASKED, **OPTIONS).token_ids
    save_peft(tmp_path / "vision", model, target_modules=["qkv"])
    with pytest.raises(OctavoError, match="no such module"):
        qwen.client.add_adapter("vision", tmp_path / "vision")


@pytest.mark.parametrize(
    ("prompt", "options", "problem"),
    [
        (chat(IMAGE[:-200]), {}, "prompt.chat: image 1 is damaged or cut short"),
        (chat(IMAGE, b"text"), {}, "prompt.chat: image 2 is not a readable"),
        (chat(*[IMAGE] * 65), {}, "prompt.chat: has 65 images, and the limit is 64"),
        (chat(*[IMAGE] * 30), {}, "prompt: must have 1 to .* tokens under the context limit"),
        ([{"role": "user", "content": "A", "parts": [{"text": "B"}]}], {}, "both content and"),
        ([{"role": "user", "content": [{"type": "image", "image": "a.png"}]}], {}, "must be a URL"),
        ([{"role": "user", "content": [{"type": "file"}]}], {}, "a part must be"),
        ([{"role": "user", "content": [{"type": "video"}]}], {}, "takes no audio or video"),
        (ASKED, {"position_ids": [0]}, "position_ids: cannot be used with multimodal RoPE"),
        (ASKED, ITEM, "multimodal: cannot be used with a chat that has images"),
        (None, ITEM | {"multimodal_lengths": [2, 2]}, "lengths: has 2 entries for 1 positions"),
        (None, ROWS | {"multimodal_positions": [1, 2], "multimodal_lengths": [2, 2]}, "overlap"),
        (None, ITEM | {"multimodal_positions": [5]}, "within the prompt's 8 tokens"),
        (None, ITEM | {"multimodal_positions": [-1]}, "within the prompt's 8 tokens"),
        (None, ITEM | {"multimodal_lengths": [0]}, "at least 1"),
        (None, ITEM | {"multimodal_lengths": [3]}, "embedding: must be 3 rows"),
        (None, ROWS, "embedding: must be 0 rows"),
        (None, ITEM | {"multimodal_embedding": np.full((4, 64), np.nan)}, "must be finite"),
        (None, ITEM | {"multimodal_hashes": [[1] * 8] * 2}, "hashes: must be none, or 32 bytes"),
        (None, ITEM | {"multimodal_hashes": [[1] * 7]}, "hashes: must be none, or 32 bytes"),
        (None, ITEM | {"prompt_logprobs": True}, "prompt_logprobs: cannot be used with"),
        ([5] * 5 + [321], ITEM, "prompt: ids must be from 0 to 319"),
        (None, {"mrope_position_deltas": 0}, "must be set just if"),
        (None, MROPE | {"mrope_rotary_cos_sin": np.ones(100)}, "16 float32 values for each of 8"),
        (None, MROPE | {"mrope_position_deltas": -9}, "deltas: must be from -8"),
        (None, MROPE | {"mrope_position_deltas": 5000}, "deltas: must be from -8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_fails_alone(qwen, prompt, options, problem):
    with pytest.raises(OctavoError, match=problem) as refusal:
        qwen.client.generate(prompt or [5] * 8, **options)
    assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT


def test_a_delta_leaves_room_up_to_the_last_position(qwen):
    delta = qwen.client.model_info().max_model_len - 8 - 3
    options = MROPE | {"mrope_position_deltas": delta, "ignore_eos": True}
    assert len(qwen.client.generate([5] * 8, **options).token_ids) == 3


def test_a_request_goes_on_when_its_worker_is_lost(qwen):
    qwen.proxy.max_bytes, qwen.proxy.max_cuts = 1500, 1
    messages = chat(png(60, 60, 9), "Go on.")
    completion = qwen.client.generate(messages, **OPTIONS | {"max_tokens": 50})
    assert qwen.proxy.num_cuts == 1
    qwen.reference.assert_match(messages, completion)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("gemma4_moe", {"tp": 2, "pp": 2}), ("qwen3_vl", {"tp": 2}), ("qwen3_5", {"tp": 2})],
)
def test_an_image_and_an_adapter_on_several_ranks_and_after_they_are_killed(name, ranks, tmp_path):
    """The second worker has one rank, and reads the blocks that the first one stored."""
    reference, fuse = tiny_vision_model(name), tmp_path / "fuse"
    folder, modules = reference.save(tmp_path / "model"), ".*language_model.*(q|v|down)_proj"
    adapted = save_peft(tmp_path / "lora", reference.model, target_modules=modules)
    reference = reference.with_model(adapted.base_model.model)
    settings = {"max_batch_size": 2, "max_batch_tokens": 96, "kv_blocks": 32, "port": free_port()}
    settings |= {"kv_host_bytes": 8 << 20, "kv_store_dir": str(tmp_path / "store")}
    stored = chat("Here is ", IMAGE, ", and enough text after it to fill a block.")

    def run(messages):
        completion = client.generate(messages, adapter="lora", **OPTIONS)
        reference.assert_match(messages, completion)
        return completion

    def worker():
        return client.status().workers[0]

    with (
        forked_worker(folder, settings | ranks, fuse) as worker_address,
        forked_scheduler(worker_address) as address,
        Client(address) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        client.add_adapter("lora", tmp_path / "lora")
        run(stored)
        wait_for(lambda: (it := worker().kv_cache).saved_blocks == it.offloaded_blocks, "saves")
        fuse.touch()
        interrupted = pool.submit(run, chat(png(60, 60, 9), "Go on."))
        wait_for(lambda: not worker().is_live, "the worker to be killed")
        with forked_worker(folder, settings):
            interrupted.result()
            assert run(stored).usage.num_cached_tokens >= 96


def banner():
    """So narrow that it has one row of tiles."""
    image = Image.new("RGB", (480, 120), "white")
    ImageDraw.Draw(image).text((30, 10), "OCTAVO", "red", font_size=96)
    return file_of(image)


def test_smolvlm_answers_the_openai_client_as_transformers_does():
    def ask(url, **options):
        image = {"type": "image_url", "image_url": {"url": url}}
        content = [image, {"type": "text", "text": "What does it say?"}]
        messages = [{"role": "user", "content": content}]
        return client.chat.completions.create(model=SMOL_VLM, messages=messages, **options)

    data = banner()
    options = {"temperature": 0, "max_tokens": 8, "logprobs": True}
    options["extra_body"] = {"return_token_ids": True}
    settings = {"device": "cpu", "kv_blocks": 64, "adapters": False}
    with (
        ImageHost(data) as host,
        LocalServer(SMOL_VLM, allowed_image_host=host.address, **settings) as server,
    ):
        client = openai_client(server.url, max_retries=0)
        first, again = (ask(url, **options) for url in (data_url(data), f"{host.url}/image"))
        for url, problem in [
            (f"{server.url}/health", "--allowed-image-host does not name"),
            ("data:image/png;base64,!!", "not valid base64"),
            (data_url(data[:-100]), "messages: image 1 is damaged or cut short"),
        ]:
            with pytest.raises(openai.BadRequestError, match=problem):
                ask(url, stream=True)
        same = {"model": SMOL_VLM, "extra_body": {"temperature": 0}}
        parts = [{"type": "input_image", "image_url": f"{host.url}/image"}]
        parts.append({"type": "input_text", "text": "What does it say?"})
        question = [{"role": "user", "content": parts}]
        response = client.responses.create(input=question, max_output_tokens=8, **same)
        later = client.responses.create(
            input="Sure?", previous_response_id=response.id, max_output_tokens=1, **same
        )
        source = {"type": "base64", "media_type": "image/png", "data": data_url(data).split(",")[1]}
        parts[:] = {"type": "image", "source": source}, {**parts[1], "type": "text"}
        message = anthropic_client(server.url).messages.create(
            messages=question, max_tokens=8, **same
        )
    (choice,) = first.choices
    assert "OCTAVO" in choice.message.content.upper()
    assert response.output_text == message.content[0].text == choice.message.content
    assert later.usage.input_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert again.choices[0].token_ids == choice.token_ids
    assert again.usage.prompt_tokens_details.cached_tokens == again.usage.prompt_tokens - 1

    reference = Reference(
        AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32),
        AutoTokenizer.from_pretrained(SMOL_VLM),
        Idefics3ImageProcessorPil.from_pretrained(SMOL_VLM),
    )
    completion = SimpleNamespace(
        prompt_token_ids=choice.prompt_token_ids,
        token_ids=choice.token_ids,
        logprobs=[it.logprob for it in choice.logprobs.content],
    )
    reference.assert_match(chat(data, "What does it say?"), completion)
