"""`perplexity` measures how well a served model predicts a text, and so what quantisation costs."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from octavo.bench.suite import device_name, serving
from octavo.bench.workloads import BenchError
from octavo.client.sync_client import Client
from octavo.io.terminal import echo

# The text is the definitions and axioms of Isaac Newton's Opticks (fourth edition, 1730), which is
# in the public domain. It was transcribed by Suzanne Lybarger, steve harris, Josephine Paolucci and
# the Online Distributed Proofreading Team.
STANDARD_TEXT = Path(__file__).with_name("opticks.txt")
_WINDOW_TOKENS = 1024
_NUM_WINDOWS = 4


@dataclass(frozen=True)
class Perplexity:
    workload: str
    model: str
    device: str
    dtype: str
    quantization: str
    kv_dtype: str
    text: str
    num_windows: int
    num_scored_tokens: int
    perplexity: float


def measure_perplexity(
    model: str | None,
    server: str | None,
    path: Path | None,
    window_tokens: int | None,
    num_windows: int | None,
    settings: dict[str, Any],
) -> Perplexity:
    if not (model or server):
        raise BenchError("perplexity needs a trained model: give --model or --server")
    path = path or STANDARD_TEXT
    try:
        text = path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise BenchError(f"cannot read {path}: {error}") from None
    with serving(model, server, settings, False) as (address, _), Client(address) as client:
        info = client.model_info()
        if not info.has_tokenizer:
            raise BenchError(f"perplexity needs a tokenizer, and {info.model} has none")
        # The context must also hold the one token that each request generates.
        size = window_tokens or min(_WINDOW_TOKENS, info.max_model_len - 1)
        windows = cut_windows(client.tokenize(text), client.tokenize(""), size)
        windows = windows[: num_windows or _NUM_WINDOWS]
        if not windows:
            raise BenchError(f"{path} in windows of {size} tokens leaves no token to predict")
        logprobs = [logprob for window in windows for logprob in _score(client, window)]
        device = device_name(client)
    return Perplexity(
        workload="perplexity",
        model=info.model,
        device=device,
        dtype=info.dtype,
        quantization=info.model_config.quantization,
        kv_dtype=info.model_config.kv_dtype,
        text=path.name,
        num_windows=len(windows),
        num_scored_tokens=len(logprobs),
        perplexity=math.exp(-math.fsum(logprobs) / len(logprobs)),
    )


def cut_windows(token_ids: list[int], added_ids: list[int], size: int) -> list[list[int]]:
    """Start each window with the BOS, if `added_ids`, the ids of an empty text, begin with one."""
    start = added_ids[:1] if added_ids[:1] == token_ids[:1] else []
    step = max(size - len(start), 1)
    windows = (start + token_ids[i : i + step] for i in range(len(start), len(token_ids), step))
    return [window for window in windows if 1 < len(window) <= size]


def _score(client: Client, window: list[int]) -> list[float]:
    completion = client.generate(window, max_tokens=1, prompt_logprobs=True)
    return list(completion.prompt_logprobs)


def print_perplexity(result: Perplexity, as_json: bool) -> None:
    if as_json:
        echo(json.dumps([asdict(result)], indent=2))
        return
    forms = [result.dtype, result.quantization, result.kv_dtype and f"{result.kv_dtype} KV"]
    echo(f"{result.device}: {result.model} in {', '.join(filter(None, forms))}")
    echo(
        f"Perplexity: {result.perplexity:.3f}, over {result.num_scored_tokens:,} tokens "
        f"of {result.text} in {result.num_windows} windows"
    )
