"""Our tokenizer beside transformers' own, loaded from the same files."""

import string
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from scheduler_service.model.tokenizer import Tokenizer
from tests.support.checkpoints import GPT2, SMOL

T5 = "google-t5/t5-small"
BYTE_FALLBACK = "byte-fallback"
NAMES = [GPT2, SMOL, T5, BYTE_FALLBACK]


class Pair(NamedTuple):
    ours: Tokenizer
    reference: PreTrainedTokenizerFast

    def encode(self, text):
        return self.reference.encode(text, add_special_tokens=False)

    def whole_text(self, token_ids):
        return self.reference.decode(token_ids, skip_special_tokens=True)


@cache
def load(name):
    reference = byte_fallback() if name == BYTE_FALLBACK else AutoTokenizer.from_pretrained(name)
    return Pair(ours_from(reference), reference)


def ours_from(reference, **settings):
    with tempfile.TemporaryDirectory() as folder:
        reference.save_pretrained(folder)
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    return Tokenizer(files, **settings)


def byte_fallback():
    """Built as Llama 2's is: a marked space starts each word, and rare characters are bytes."""
    merges = [("▁", letter) for letter in string.ascii_lowercase] + [("▁", "▁"), ("e", "n")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "\ufffd", *string.ascii_letters, *".,'", *map("".join, merges)]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )
