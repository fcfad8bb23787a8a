"""Reads the bytes of each token, and builds llguidance's tokenizer from them.

Parsing a tokenizer holds the GIL throughout, so this module runs as a separate process to do that.
"""

import json
import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llguidance import LLTokenizer, TokenizerWrapper

from gpu_worker.guided.errors import GuideError, cause

# Where a grammar allows all the tokens of a slice, llguidance need not try them one by one.
# Its own slices have only two lengths, which is slow near the end of a string with a maxLength.
_IN_STRING = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [
    r"[ \n\r\t]+",
    *(f"{_IN_STRING}{{1,{length}}}" for length in (4, 6, 8, 10, 12, 16, 30)),
    f"{_IN_STRING}+",
]


@dataclass(frozen=True)
class _Vocabulary:
    """This has the attributes that llguidance's TokenizerWrapper reads."""

    tokens: list[bytes]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        raise NotImplementedError("only grammars that force tokens encode text")


class Tokens(NamedTuple):
    # There is an entry for each column of the logits. Padding and special tokens have no bytes.
    texts: list[bytes]
    # This maps the text of each special token to its id.
    special_ids: dict[str, int]


def read_tokens(tokenizer_paths: list[Path], vocab_size: int) -> Tokens:
    if not tokenizer_paths:
        raise GuideError("the model has no tokenizer")
    command = [sys.executable, "-P", "-m", __name__, str(tokenizer_paths[0].parent)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise GuideError(f"guides cannot use the model's tokenizer: {cause(last_line)}")
    texts, special_ids = pickle.loads(done.stdout)
    return Tokens(texts[:vocab_size] + [b""] * (vocab_size - len(texts)), special_ids)


def build_tokenizer(tokens: list[bytes]) -> LLTokenizer:
    """Any id without text serves as the EOS, which only signals that an output may end."""
    if b"" not in tokens:
        raise GuideError("guides cannot use the model's tokenizer: it has no special token")
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokens, tokens.index(b""))), slices=_SLICES)


def _tokenizer_json(folder: Path) -> str:
    if (path := folder / "tokenizer.json").exists():
        return path.read_text(encoding="utf-8").lstrip()
    # transformers is imported late, because that takes seconds.
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return str(tokenizer.backend_tokenizer.to_str())


def _with_known_decoder(text: str) -> str:
    """Rewrites a Metaspace decoder as Llama's files spell it, the only form llguidance reads."""
    values = json.loads(text)
    if (decoder := values.get("decoder") or {}).get("type") != "Metaspace":
        return text
    spaces = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
    steps = [spaces, {"type": "ByteFallback"}]
    return json.dumps(values | {"decoder": {"type": "Sequence", "decoders": steps}})


def _write_tokens(folder: Path) -> None:
    tokenizer = LLTokenizer(_with_known_decoder(_tokenizer_json(folder)), slices=[])
    texts = [tokenizer.decode_bytes([token_id]) for token_id in range(tokenizer.vocab_size)]
    special_ids = {}
    for token_id in filter(tokenizer.is_special_token, range(len(texts))):
        special_ids[texts[token_id].decode(errors="replace")], texts[token_id] = token_id, b""
    pickle.dump((texts, special_ids), sys.stdout.buffer)


if __name__ == "__main__":
    _write_tokens(Path(sys.argv[1]))
