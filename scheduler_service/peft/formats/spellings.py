"""Maps a module's name in a peft file to the served module."""

import re
from collections.abc import Mapping

from octavo_api.v1.worker_pb2 import AdapterModule

WRAPPER = "base_model.model."
# An adapter trained on the bare model lacks the name under which the full model holds it.
_PREFIXES = ("", "model.", "transformer.", "bert.", "roberta.")
# torch.compile, FSDP and activation checkpointing each add a level to a module's name.
_TORCH_WRAPPER = re.compile(r"\b_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
# A raw state dict keeps peft's name for the adapter, which save_pretrained would have removed.
_ADAPTER_NAME = re.compile(r"(\.lora_(?:[AB]|embedding_[AB]|magnitude_vector))\.default\b")


def without_wrappers(key: str) -> str:
    return _ADAPTER_NAME.sub(r"\1", _TORCH_WRAPPER.sub("", key))


def find_module(spelling: str, served: Mapping[str, AdapterModule]) -> AdapterModule | None:
    # Mixtral's MLP had a name of its own until transformers 5.
    name = spelling.replace(".block_sparse_moe.", ".mlp.")
    # Qwen2-VL's language model had no name of its own until then.
    names = [*(p + name for p in _PREFIXES), name.replace("model.", "model.language_model.", 1)]
    return next((served[it] for it in names if it in served), None)
