"""Vision models in bfloat16 with graphs on, at the real heads and patches and with few layers."""

import copy

import numpy as np
import pytest
import torch

from gpu_worker.distributed.shard import WHOLE
from gpu_worker.loading.files import ModelFiles
from gpu_worker.loading.weights import RandomWeights
from gpu_worker.models.registry import read_spec
from gpu_worker.quantization.open_weights import read_config
from gpu_worker.vision.embedder import ImageEmbedder, Need
from gpu_worker.vision.pieces import Piece
from tests.support import parity
from tests.support.gpu import DEVICE, serve
from tests.support.serving import generate_all, worker_status
from tests.support.vision import OPTIONS, chat, png, tiny_vision_model

pytestmark = pytest.mark.gpu

MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
SIZES = {
    "idefics3": {
        "text": {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3},
        "vision": {
            "hidden_size": 768,
            "num_attention_heads": 12,
            "image_size": 512,
            "patch_size": 16,
        },
        "scale_factor": 4,
    },
    "qwen2_vl": {
        "text": {"hidden_size": 1536, "num_attention_heads": 12, "rope_parameters": MROPE},
        "vision": {"embed_dim": 1280, "num_heads": 16, "patch_size": 14},
        "max_tokens": 700,
    },
}
SETTINGS = {"kv_blocks": 128, "tokens_per_block": 16, "max_batch_tokens": 512, "max_batch_size": 16}


@pytest.fixture(
    scope="module", params=["idefics3", pytest.param("qwen2_vl", marks=pytest.mark.gpu_check)]
)
def saved(request, tmp_path_factory):
    sizes = copy.deepcopy(SIZES[request.param])
    sizes["text"]["intermediate_size"] = 1536
    reference = tiny_vision_model(request.param, scale=0.03, **sizes)
    return reference, reference.save(tmp_path_factory.mktemp(request.param))


def in_both_dtypes(reference):
    exact, rounded = parity.with_bfloat16_copy(copy.deepcopy(reference.model).to(DEVICE))
    return reference.with_model(exact), reference.with_model(rounded)


def run_cases(address):
    large = png(900, 800, 9)
    mixed = [
        chat("A large one, in chunks: ", large),
        chat("Two: ", png(300, 90, 1), png(100, 310, 2), "Which?"),
        chat("No picture at all."),
        chat(png(40, 40, 3), "A small one."),
    ]
    yield "batch", mixed, generate_all(address, mixed, **OPTIONS | {"max_tokens": 24})

    related = [chat("A large one, in chunks: ", large, "And now?")]
    (cached,) = generate_all(address, related, **OPTIONS | {"max_tokens": 48})
    assert cached.usage.num_cached_tokens > 600
    yield "cached", related, [cached]

    crowd = [chat(f"{seed}?", png(600, 180, seed)) for seed in range(12)]
    completions = generate_all(address, crowd, tenant="crowd", **OPTIONS | {"max_tokens": 300})
    assert worker_status(address).num_preemptions > 0
    yield "crowd", crowd[::3], completions[::3]


def test_the_error_is_within_twice_transformers(saved, capfd, monkeypatch):
    # In the float32 reference, cuDNN would round the patch embedding's weights.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    reference, folder = saved
    with serve(folder, capfd, adapters=False, **SETTINGS) as address:
        cases = list(run_cases(address))
    models = in_both_dtypes(reference)
    for case, chats, completions in cases:
        prompts = [reference.read(messages) for messages in chats]
        assert prompts == [it.prompt_token_ids for it in completions]
        parity.assert_within_bound(models, case, prompts, completions)


@torch.inference_mode()
def test_the_vision_encoder_never_makes_the_host_wait(saved):
    files = ModelFiles(str(saved[1]), None)
    spec = read_spec(read_config(files))[1].with_files(files)
    encoder = spec.vision.load(RandomWeights(torch.device(DEVICE), torch.bfloat16), WHOLE)
    images = ImageEmbedder(encoder, spec.hidden_size, 512, 2048, 16)
    images.warm_up()
    shape = (64 * spec.images.merge_size**2, 3 * spec.images.patch_size**2)
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    whole, cut = Piece(0, (8, 8), pixels), Piece(0, (8, 8), pixels)
    torch.cuda.set_sync_debug_mode("error")
    try:
        first = images.embed([Need(whole, 0, 64, 200), Need(cut, 0, 40, 200)])
        # These go to the host and back, with no wait between.
        rest = images.embed([Need(cut, 40, 64, 200)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(torch.cat((first[64:], rest)), first[:64], atol=0.05, rtol=0.05)
