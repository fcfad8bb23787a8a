"""Serves a multimodal checkpoint's text with our own file for its language model.

This is for language models with recurrent layers, which cannot be traced, or with MLA, whose traced
cache would be many times larger.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import MoeModelOutputWithPast

from gpu_worker.loading.tensor_files import StoredTensor
from gpu_worker.loading.weights import HEAD
from gpu_worker.models.base import ModelSpec
from gpu_worker.models.fallback.graph import TRACED_DTYPE, UnsupportedError
from gpu_worker.models.fallback.names import Renamer
from gpu_worker.models.fallback.skeleton import Skeleton

_NUM_TOKENS = 5


def as_text_half(skeleton: Skeleton, text: ModelSpec) -> ModelSpec:
    """Return the language model's spec, made to read its part of the multimodal checkpoint."""
    module = skeleton.module
    names = {part: name for name, part in module.named_modules()}
    embedding = module.get_input_embeddings()
    head = module.get_output_embeddings() or module.get_decoder().get_output_embeddings()
    decoder_name = names[embedding].rpartition(".")[0]
    _require_plain_wrapper(module, module.get_submodule(decoder_name), embedding, head)
    renaming = partial(_text_tensors, Renamer(module, names[head]), f"{decoder_name}.")
    return replace(text, is_tied=head.weight is embedding.weight, renaming=renaming)


def _text_tensors(
    renamer: Renamer, prefix: str, stored: dict[str, StoredTensor]
) -> dict[str, StoredTensor]:
    return {
        name.replace(prefix, "model.", 1): tensor
        for name, tensor in renamer(stored).items()
        if name.startswith((prefix, f"{HEAD}."))
    }


def _require_plain_wrapper(
    module: nn.Module, decoder: nn.Module, embedding: nn.Module, head: nn.Module
) -> None:
    """Check that text goes to the language model unchanged, and from there to the head."""
    # The ids that stand for images are at one end of the vocabulary.
    token_ids = torch.arange(_NUM_TOKENS)[None] + len(embedding.get_parameter("weight")) // 2
    given: dict[str, Any] = {}
    embeddings = embedding(token_ids)
    hidden = embeddings.flip(1)

    def decode(input_ids: Tensor | None = None, **inputs: Any) -> MoeModelOutputWithPast:
        given.update(inputs, input_ids=input_ids)
        return MoeModelOutputWithPast(hidden)

    vars(decoder)["forward"] = decode
    # The logits are large, so that a soft cap would show.
    vars(head)["forward"] = lambda x: 1e3 * x.to(TRACED_DTYPE)
    mask = torch.ones_like(token_ids)
    logits = module(input_ids=token_ids, attention_mask=mask, use_cache=False).logits
    plain = {"input_ids": token_ids, "position_ids": token_ids, "cache_position": token_ids}
    plain |= {"inputs_embeds": embeddings, "attention_mask": mask}
    for name, value in given.items():
        if isinstance(value, Tensor) and not (name in plain and (value == plain[name]).all()):
            raise UnsupportedError(f"it gives its language model {name} of its own")
    if not torch.allclose(logits.to(TRACED_DTYPE), head(hidden)):
        raise UnsupportedError("it changes its language model's logits")
