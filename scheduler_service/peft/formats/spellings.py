"""Maps a module's name in a peft file to the served module."""

import re
from collections.abc import Mapping

from octavo_api.v1.worker_pb2 import AdapterModule

WRAPPER = "base_model.model."
# An adapter trained on the bare model lacks the name under which the full model holds it.
_PREFIXES = ("", "model.", "transformer.", "bert.", "roberta.", "distilbert.", "mpnet.")
# torch.compile, FSDP and activation checkpointing each add a level to a module's name.
_TORCH_WRAPPER = re.compile(r"\b_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
# A raw state dict keeps peft's name for the adapter, which save_pretrained would have removed.
_ADAPTER_NAME = re.compile(r"(\.lora_(?:[AB]|embedding_[AB]|magnitude_vector))\.default\b")
# Until transformers 4.52, Gemma 3's language model had the first name, and Qwen-VL's the second.
_OLDER_TEXT_MODEL = re.compile(r"^(language_model\.)?model\.")


def without_wrappers(key: str) -> str:
    return _ADAPTER_NAME.sub(r"\1", _TORCH_WRAPPER.sub("", key))


def find_module(spelling: str, served: Mapping[str, AdapterModule]) -> AdapterModule | None:
    # Mixtral's MLP had a name of its own until transformers 5.
    name = spelling.replace(".block_sparse_moe.", ".mlp.")
    names = [*(p + name for p in _PREFIXES), _OLDER_TEXT_MODEL.sub("model.language_model.", name)]
    # Nemotron-H's own code and its files have "backbone." where transformers has "model.".
    names += [name.replace("model.", "backbone.", 1), name.replace("backbone.", "model.", 1)]
    return next((served[it] for it in names if it in served), None)
