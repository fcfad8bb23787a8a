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
QWEN3_MROPE = MROPE | {"mrope_section": [24, 20, 20]}
WIDE = {"hidden_size": 1152, "intermediate_size": 4304}
QWEN3_VISION = WIDE | {"num_heads": 16, "patch_size": 16, "num_position_embeddings": 2304}
GEMMA = {"hidden_size": 2816, "head_dim": 256, "sliding_window": 512}
GEMMA4_VISION = WIDE | {"patch_size": 16, "position_embedding_size": 1024, "head_dim": 72}
GEMMA4_VISION |= {"num_attention_heads": 16, "num_key_value_heads": 16}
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
    "qwen2_5_vl": {
        "text": {"hidden_size": 1536, "num_attention_heads": 12, "rope_parameters": MROPE},
        "vision": {"hidden_size": 1280, "num_heads": 16, "patch_size": 14, "window_size": 112},
        "max_tokens": 700,
    },
    "qwen3_vl": {
        "text": {"hidden_size": 1536, "head_dim": 128, "rope_parameters": QWEN3_MROPE},
        "vision": QWEN3_VISION,
        "max_tokens": 700,
    },
    "qwen3_5": {
        "text": {
            "hidden_size": 1536,
            "head_dim": 256,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
        },
        "vision": QWEN3_VISION,
        "max_tokens": 700,
    },
    "gemma3": {
        "text": GEMMA | {"query_pre_attn_scalar": 256},
        "vision": WIDE | {"num_attention_heads": 16, "image_size": 896, "patch_size": 14},
        "mm_tokens_per_image": 256,
    },
    "gemma4_moe": {
        "text": GEMMA
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
        | {"global_head_dim": 512, "num_experts": 16, "top_k_experts": 8}
        | {"moe_intermediate_size": 704},
        "vision": GEMMA4_VISION,
        "max_tokens": 280,
    },
    "gemma4_small": {
        "text": GEMMA
        | {"num_attention_heads": 8, "global_head_dim": 512, "hidden_size_per_layer_input": 256},
        "vision": GEMMA4_VISION,
        "max_tokens": 280,
    },
}
# `make gpu-check` leaves these out, since Gemma 3 and Qwen2.5-VL run nearly all of their code.
NOT_CHECKED = ("idefics3", "qwen2_vl")
SETTINGS = {"kv_blocks": 128, "tokens_per_block": 16, "max_batch_tokens": 512, "max_batch_size": 16}


@pytest.fixture(
    scope="module",
    params=[
        it if it in NOT_CHECKED else pytest.param(it, marks=pytest.mark.gpu_check) for it in SIZES
    ],
)
def saved(request, tmp_path_factory):
    sizes = copy.deepcopy(SIZES[request.param])
    sizes["text"]["intermediate_size"] = 1536
    # With a tied head, a Gemma this wide repeats its last token with a probability of exactly 1.
    sizes["tie_word_embeddings"] = sizes["text"]["tie_word_embeddings"] = False
    reference = tiny_vision_model(request.param, scale=0.03, **sizes)
    if request.param.startswith("gemma4"):
        soften_attention(reference.model)
    return reference, reference.save(tmp_path_factory.mktemp(request.param))


@torch.no_grad()
def soften_attention(model):
    """Gemma 4 leaves the scaling of its scores to these norms. At 1, rounding swamps all else."""
    for name, weight in model.named_parameters():
        if name.endswith("k_norm.weight"):
            weight *= len(weight) ** -0.5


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

    answer = {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]}
    related = [[*mixed[0], answer, *chat("And now?")]]
    (cached,) = generate_all(address, related, **OPTIONS | {"max_tokens": 48})
    assert cached.usage.num_cached_tokens > len(cached.prompt_token_ids) - 64
    yield "cached", related, [cached]

    crowd = [chat(f"{seed}?", png(600, 180, seed)) for seed in range(12)]
    options = OPTIONS | {"max_tokens": 300, "max_draft_tokens": 0}
    completions = generate_all(address, crowd, tenant="crowd", **options)
    assert worker_status(address).num_preemptions > 0
    yield "crowd", crowd[::3], completions[::3]


def test_the_error_is_within_twice_transformers(saved, capfd, monkeypatch):
    """The encoder's check is here too, so that no second process has to build the model."""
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
    assert_the_encoder_never_makes_the_host_wait(folder)


@torch.inference_mode()
def assert_the_encoder_never_makes_the_host_wait(folder):
    files = ModelFiles(str(folder), None)
    spec = read_spec(read_config(files))[1].with_files(files)
    encoder = spec.vision.load(RandomWeights(torch.device(DEVICE), torch.bfloat16), WHOLE)
    row_size = spec.hidden_size * (1 + len(spec.vision.deepstack_blocks))
    images, config = ImageEmbedder(encoder, row_size, 512, 2048, 16), spec.vision.images
    images.warm_up()
    side = config.tile_size // (config.patch_size * config.merge_size) or 8
    count = side**2
    shape = (count * config.merge_size**2, 3 * config.patch_size**2)
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    whole, cut = Piece(0, (side, side), pixels), Piece(0, (side, side), pixels)
    torch.cuda.set_sync_debug_mode("error")
    try:
        first = images.embed([Need(whole, 0, count, 400), Need(cut, 0, 40, 400)])
        # These go to the host and back, with no wait between.
        rest = images.embed([Need(cut, 40, count, 400)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    pieced = torch.cat((first[count:], rest))
    torch.testing.assert_close(pieced, first[:count], atol=0.05, rtol=0.05)
