"""A tiny model with a drafter of each kind, and the requests that speculation must not change."""

import copy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.checkpoints import TINY, tiny_model
from tests.support.draft_heads import fit
from tests.support.serving import random_prompts

VOCAB_SIZE, END_ID = TINY["vocab_size"], TINY["eos_token_id"]
METHODS = ("ngram", "draft-model", "lookahead", "medusa", "eagle", "eagle-dynamic")
PROMPTS = random_prompts([5, 16, 17, 33, 47, 90], VOCAB_SIZE)
# A random model never quotes itself, unless it has few tokens to choose from.
FEW_TOKENS = dict.fromkeys((40, 41, 42), 30.0)


@dataclass(frozen=True)
class Drafters:
    folder: Path
    model: torch.nn.Module

    @property
    def base(self):
        return self.folder / "base"

    def settings(self, method):
        """Every step drafts all that it may."""
        name = method.removesuffix("-dynamic")
        settings = {"speculation": name, "adaptive_speculation": False}
        if (self.folder / name).exists():
            settings["draft_model"] = str(self.folder / name)
        return settings | ({"eagle_dynamic_tree": True} if name != method else {})


def make_drafters(folder):
    model = tiny_model()
    model.save_pretrained(folder / "base")
    byte_tokenizer().save_pretrained(folder / "base")
    fit(folder / "base", folder, PROMPTS)
    blurred = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in blurred.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.015)
    blurred.save_pretrained(folder / "draft-model")
    return Drafters(folder, model)


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = [(a, b) for a in "abcdefgh" for b in "abcdefgh"][: VOCAB_SIZE - 259]
    names = ["<pad>", "<s>", "</s>", *alphabet, *map("".join, pairs)]
    backend = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, pairs))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def varied_requests():
    """Returns (prompt, options) by name. Each option changes what a draft's row must pick."""
    long, few = {"max_tokens": 40, "ignore_eos": True}, {"logit_bias": FEW_TOKENS}
    sampled = {"temperature": 0.3, "top_k": 20, "top_p": 0.9, "seed": 3}
    options = {
        "greedy": long,
        "few tokens": long | few | {"top_logprobs": 3},
        "sampled": long | sampled,
        "sampled from few": long | few | sampled | {"num_sequences": 2},
        "penalties": long | {"repetition_penalty": 1.1, "presence_penalty": 0.1},
        "frequency": long | few | {"frequency_penalty": 0.8},
        "repeats": long | few | {"no_repeat_ngram_size": 4},
        "bad words": long | few | {"bad_words": [[40, 40, 40], [41, 41], [42, 42, 40]]},
        "minimum": {"max_tokens": 40, "min_tokens": 21, "logit_bias": FEW_TOKENS | {END_ID: 60}},
        "typical": long | {"temperature": 0.5, "seed": 1, "posterior_threshold": 0.09},
        "grammar": {"max_tokens": 60, "regex": "(xyz|xzy){9}[0-9]"},
        "grammar of anything": {"max_tokens": 40, "regex": "[^a-m]*"},
    }
    return {
        name: (PROMPTS[index % len(PROMPTS)], own)
        for index, (name, own) in enumerate(options.items())
    }


def without_drafts(requests):
    return [(prompt, own | {"max_draft_tokens": 0, "tenant": "plain"}) for prompt, own in requests]


def assert_same(drafted, plain, case=""):
    for ours, theirs in zip(drafted.sequences, plain.sequences, strict=True):
        assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text), case
        assert ours.finish_reason == theirs.finish_reason, case
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3), case
        for top, expected in zip(ours.top_logprobs, theirs.top_logprobs, strict=True):
            assert top == pytest.approx(expected, abs=1e-3), case


def num_accepted(*completions):
    return sum(it.metrics.num_accepted_draft_tokens for it in completions)
