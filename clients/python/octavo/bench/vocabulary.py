"""Writes a made-up tokenizer for a shape, for the workloads that need text."""

import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from random import Random

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_END = "<|end|>"
# Byte-level vocabularies spell a space this way.
_SPACE = "Ġ"
_MARKS = '",:{}[].-_()'
_CONSONANTS, _VOWELS = "tnsrhldcmfpgwybvk", "eaoiu"


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Writes a lifelike vocabulary: every byte, short numbers, runs of punctuation, then words."""
    tokens = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()))
    candidates = _candidates()
    while len(tokens) < vocab_size - 1:
        tokens[next(candidates)] = None
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _candidates() -> Iterator[str]:
    yield from map(str, range(1000))
    for length in (2, 3):
        yield from map("".join, product(_SPACE + _MARKS, repeat=length))
    random = Random(0)
    while True:
        length, first = int(random.triangular(2, 13, 5)), random.randrange(2)
        word = "".join(
            random.choice((_CONSONANTS, _VOWELS)[(first + i) % 2]) for i in range(length)
        )
        yield random.choice(
            (_SPACE + word, _SPACE + word, word, _SPACE + word.title(), word.title())
        )
