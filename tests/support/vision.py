"""Tiny vision models, images for them, and what transformers makes of both."""

import base64
import copy
import io
import json
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image, ImageOps
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    Gemma3Processor,
    Gemma4Processor,
    Idefics3Processor,
    PreTrainedTokenizerFast,
)
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support import parity
from tests.support.in_process import Engine

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
OPTIONS = {"max_tokens": 12, "ignore_eos": True, "logprobs": True, "prompt_token_ids": True}

_SPECIAL = ["<end>", "<start>", "<stop>", "<image>", "<fake_token_around_image>", "<global-img>"]
IMAGE_ID = _SPECIAL.index("<image>")
_GEMMA_TOKENS = {"boi_token": "<start>", "eoi_token": "<stop>", "image_token": "<image>"}
# Like SmolVLM's first, it drops a content that is not a list of parts.
_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}\n{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
_TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
_QWEN_VISION = {"depth": 2, "num_heads": 2, "patch_size": 4}
# A tile's side is not whole patches, as in the 2B model.
_SIGLIP = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 26,
    "patch_size": 4,
}
_GEMMA4_VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 2,
    "position_embedding_size": 256,
}
# The window is shorter than an image, so some of an image's tokens cannot see its first ones.
_GEMMA = {
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    "head_dim": 16,
    "sliding_window": 24,
    "pad_token_id": 0,
}
_GEMMA4 = _GEMMA | {"global_head_dim": 32, "final_logit_softcapping": 30.0}
_GEMMA4_LARGE = _GEMMA4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
_GEMMA4_SMALL = _GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 320,
}
_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 48}
_QWEN3 = {"num_hidden_layers": 3, "head_dim": 16}
_QWEN3_5 = _QWEN3 | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "rope_parameters": _MROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
# Each has a model type, and its changes to the text config and to the vision config.
_VARIANTS = {
    "gemma3": ("gemma3", _GEMMA | {"query_pre_attn_scalar": 20}, {}),
    "gemma4": ("gemma4", _GEMMA4_LARGE, {"standardize": True}),
    "gemma4_moe": (
        "gemma4",
        _GEMMA4_LARGE | _EXPERTS | {"enable_moe_block": True, "top_k_experts": 2},
        {"standardize": True},
    ),
    "gemma4_small": ("gemma4", _GEMMA4_SMALL, {"use_clipped_linears": True}),
    "qwen3_5": ("qwen3_5", _QWEN3_5, {}),
    "qwen3_vl": ("qwen3_vl", _QWEN3, {}),
    "qwen3_vl_moe": ("qwen3_vl_moe", _QWEN3 | _EXPERTS | {"num_experts_per_tok": 2}, {}),
}


def picture(width, height, seed=0):
    """Returns a smooth image, with detail at every scale that a vision encoder sees."""
    coarse = np.random.default_rng(seed).integers(256, size=(7, 7, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def file_of(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def png(width, height, seed=0):
    return file_of(picture(width, height, seed))


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def chat(*parts):
    """Returns a chat of one user message, made of texts and image files."""
    content = [
        {"type": "text", "text": it} if isinstance(it, str) else {"type": "image", "image": it}
        for it in parts
    ]
    return [{"role": "user", "content": content}]


def _tokenizer(image_text):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    names = [*_SPECIAL, *alphabet]
    names += [
        f"<row_{1 + i // 7}_col_{1 + i % 7}>" for i in range(_TEXT["vocab_size"] - len(names))
    ]
    backend = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([name for name in names if len(name) > 1])
    template = _TEMPLATE.replace("IMAGE", image_text)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<end>",
        chat_template=template,
        extra_special_tokens=_GEMMA_TOKENS,
    )


def _qwen(model_type, text, vision, values):
    rope, size = dict(_MROPE), text["hidden_size"]
    if model_type == "qwen2_vl":
        own = _QWEN_VISION | {"embed_dim": 32, "mlp_ratio": 2, "hidden_size": size}
    else:
        own = _QWEN_VISION | {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": size}
    if model_type == "qwen2_5_vl":
        own |= {"window_size": 24, "fullatt_block_indexes": [1]}
    elif model_type.startswith("qwen3"):
        rope |= {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
        own |= {"num_position_embeddings": 25}
    if model_type.startswith("qwen3_vl"):
        own |= {"depth": 3, "deepstack_visual_indexes": [0, 1]}
    vision = own | vision
    values |= {"vision_start_token_id": 1, "vision_end_token_id": 2, "video_token_id": 319}
    bounds = {"shortest_edge": 4 * (2 * vision["patch_size"]) ** 2}
    bounds["longest_edge"] = values.pop("max_tokens", 100) * (2 * vision["patch_size"]) ** 2
    images = Qwen2VLImageProcessorPil(size=bounds, patch_size=vision["patch_size"])
    return {"rope_parameters": rope} | text, vision, images, "<start><image><stop>"


def _smol(model_type, text, vision, values):
    vision = _SIGLIP | vision
    side, values["pad_token_id"] = vision["image_size"], 2
    images = Idefics3ImageProcessorPil(
        size={"longest_edge": 3 * side}, max_image_size={"longest_edge": side}
    )
    return text | {"model_type": "llama"}, vision, images, "<image>"


def _gemma3(model_type, text, vision, values):
    vision = _SIGLIP | {"image_size": 48, "vision_use_head": False} | vision
    values |= {"boi_token_index": 1, "eoi_token_index": 2}
    values.setdefault("mm_tokens_per_image", 36)
    images = Gemma3ImageProcessorPil(size=dict.fromkeys(("height", "width"), vision["image_size"]))
    return text, vision, images, "<start>"


def _gemma4(model_type, text, vision, values):
    vision = _GEMMA4_VISION | vision
    values |= {"boi_token_id": 1, "eoi_token_id": 2, "video_token_id": 319, "audio_token_id": 319}
    count = values.pop("max_tokens", 70)
    images = Gemma4ImageProcessorPil(patch_size=vision["patch_size"], max_soft_tokens=count)
    return text, vision, images, "<image>"


def tiny_text_config(name):
    return copy.deepcopy(_TEXT | (_VARIANTS[name][1] if name in _VARIANTS else {}))


def tiny_vision_model(name, text=None, vision=None, scale=0.2, **values):
    """`name` is a model type or one of _VARIANTS. `text` and `vision` override those configs."""
    model_type, _, own_vision = _VARIANTS.get(name, (name, {}, {}))
    family = _qwen if name.startswith("qwen") else _smol
    family = {"gemma3": _gemma3, "gemma4": _gemma4}.get(model_type, family)
    text, vision = tiny_text_config(name) | (text or {}), own_vision | (vision or {})
    text, vision, images, image_text = family(model_type, text, vision, values)
    values["image_token_index" if model_type == "gemma3" else "image_token_id"] = IMAGE_ID
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **values)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float(parameter.ndim == 1 and name.endswith("weight")), scale)
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "std_bias", "std_scale", "_min", "_max")):
                buffer.uniform_(0.6, 1.4).mul_(-1 if name.endswith("_min") else 1)
        # transformers would look for an image behind either of these in an output.
        model.lm_head.weight[[IMAGE_ID, 319]] = 0
    return Reference(model, _tokenizer(image_text), images)


class Reference:
    """Called as a language model, it adds the images of the prompt that it last read."""

    def __init__(self, model, tokenizer, images):
        self.model, self.tokenizer, self.images = model, tokenizer, images
        self._inputs = {}

    @property
    def device(self):
        return self.model.device

    def save(self, folder, **options):
        self.model.save_pretrained(folder, **options)
        self.tokenizer.save_pretrained(folder)
        self.images.save_pretrained(folder)
        return folder

    def with_model(self, model):
        other = Reference(model, self.tokenizer, self.images)
        other._inputs = self._inputs
        return other

    def read(self, messages):
        """The prompt's ids."""
        parts = [part for message in messages for part in message["content"]]
        files = [part["image"] for part in parts if part["type"] == "image"]
        pictures = [ImageOps.exif_transpose(Image.open(io.BytesIO(data))) for data in files]
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        inputs = {}
        if pictures:
            ids, inputs = self._process(text, pictures)
        else:
            ids = self.tokenizer.encode(text, add_special_tokens=False)
        self._inputs[tuple(ids)] = inputs
        return ids

    def _process(self, text, pictures):
        config, processor = self.model.config, None
        if config.model_type == "gemma3":
            count = config.mm_tokens_per_image
            processor = Gemma3Processor(self.images, self.tokenizer, image_seq_length=count)
        elif config.model_type in ("idefics3", "smolvlm"):
            side = config.vision_config.image_size // config.vision_config.patch_size
            count = (side // config.scale_factor) ** 2
            processor = Idefics3Processor(self.images, self.tokenizer, image_seq_len=count)
        if processor:
            made = processor(text=text, images=[pictures], return_tensors="pt")
            return made["input_ids"][0].tolist(), {"pixel_values": made["pixel_values"]}
        # The other families' processors need torchvision, for videos.
        inputs = dict(self.images(pictures, return_tensors="pt"))
        if config.model_type == "gemma4":
            spell = partial(Gemma4Processor.replace_image_token, SimpleNamespace(**_GEMMA_TOKENS))
            spelt = [spell(inputs, index) for index in range(len(pictures))]
            del inputs["num_soft_tokens_per_image"]
        else:
            spelt = ["<image>" * n for n in (inputs["image_grid_thw"].prod(1) // 4).tolist()]
        first, *rest = text.split("<image>")
        text = first + "".join(image + after for image, after in zip(spelt, rest, strict=True))
        return self.tokenizer.encode(text, add_special_tokens=False), inputs

    def inputs_for(self, ids):
        known = (it for it in self._inputs if it == tuple(ids[0, : len(it)].tolist()))
        inputs = {k: v.to(ids.device) for k, v in self._inputs[max(known, key=len)].items()}
        if "image_grid_thw" in inputs or "image_position_ids" in inputs:
            inputs["mm_token_type_ids"] = (ids == IMAGE_ID).int()
        elif inputs and self.model.config.model_type == "gemma3":
            inputs["token_type_ids"] = (ids == IMAGE_ID).int()
        return inputs

    def __call__(self, ids, logits_to_keep):
        # Qwen2-VL would give a prompt with no image the offset of the one before.
        self.model.model.rope_deltas = None
        return self.model(ids, logits_to_keep=logits_to_keep, **self.inputs_for(ids))

    @torch.inference_mode()
    def own_inputs(self, messages):
        """Returns Qwen2-VL's ids, and the options of a caller with its own embeddings and RoPE."""
        ids = torch.tensor([self.read(messages)])
        inputs, inner = self.inputs_for(ids), self.model.model
        pixels = inputs.pop("pixel_values")
        rows = inner.get_image_features(pixels, inputs["image_grid_thw"]).pooler_output
        positions, delta = inner.get_rope_index(ids, **inputs)
        rope = self.model.config.text_config.rope_parameters
        axes = torch.arange(3).repeat_interleave(torch.tensor(rope["mrope_section"]))
        angles = positions[axes, 0].T * inner.language_model.rotary_emb.inv_freq
        is_image = (ids[0] == IMAGE_ID).int()
        return ids[0].tolist(), {
            "multimodal_embedding": torch.cat(rows).numpy(),
            "multimodal_positions": ((is_image.diff() == 1).nonzero()[:, 0] + 1).tolist(),
            "multimodal_lengths": [len(it) for it in rows],
            "mrope_rotary_cos_sin": torch.stack((angles.cos(), angles.sin()), 2).numpy(),
            "mrope_position_deltas": int(delta),
        }

    def assert_match(self, messages, completion, case=""):
        ids = self.read(messages)
        assert completion.prompt_token_ids == ids, case
        parity.assert_greedy_match(self, ids, completion, case)


def start(folder, **settings):
    return Engine(folder, has_tokenizer=True, **{"tokens_per_block": 16} | settings)


def assert_all_match(reference, engine, chats, after_launch=lambda step: None, **options):
    completions = engine.generate_all([(it, OPTIONS | options) for it in chats], after_launch)
    for messages, completion in zip(chats, completions, strict=True):
        reference.assert_match(messages, completion)
    return completions


def edited(folder, into, name, edit):
    """Copies a model's folder, and lets `edit` change one of its JSON files."""
    shutil.copytree(folder, into, dirs_exist_ok=True)
    values = json.loads((into / name).read_text())
    edit(values)
    (into / name).write_text(json.dumps(values))
    return into
