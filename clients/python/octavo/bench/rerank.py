"""`rerank` times a cross-encoder on one query's passages, and then sentence-transformers."""

import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from octavo.bench.perplexity import STANDARD_TEXT
from octavo.bench.suite import device_name, serving
from octavo.bench.workloads import BenchError
from octavo.client.sync_client import Client
from octavo.io.terminal import echo
from octavo_api.wire.scoring import MAX_SCORED_INPUTS

_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
_NUM_PASSAGES = 1000
_QUERY = "What happens to a ray of light as it passes from air into glass?"
# The first is the library's default.
_THEIR_BATCH_SIZES = (32, 128, 512)


@dataclass(frozen=True)
class RerankRates:
    """Each rate is in passages a second, and is that of the best run."""

    workload: str
    model: str
    device: str
    dtype: str
    num_passages: int
    num_tokens: int
    rate: float
    sentence_transformers_rates: dict[int, float]  # by batch size
    speed_up: float  # over the best of those
    max_score_difference: float


def make_passages(count: int, run: int) -> list[str]:
    """Cut passages of 20 to 300 words from a text. Each run has its own, so none is cached."""
    words = STANDARD_TEXT.read_text(encoding="utf-8").split()
    starts = np.random.default_rng(run).integers(len(words) - 300, size=count).tolist()
    return [" ".join(words[at : at + 20 + 211 * i % 281]) for i, at in enumerate(starts)]


def measure_rerank(
    model: str | None, num_passages: int | None, num_runs: int, settings: dict[str, Any]
) -> RerankRates:
    """Time Octavo and then the library, so that each has the whole device."""
    if not find_spec("sentence_transformers"):
        raise BenchError("rerank compares with sentence-transformers, which is not installed")
    name, count = model or _MODEL, num_passages or _NUM_PASSAGES
    if count > MAX_SCORED_INPUTS:
        raise BenchError(f"rerank takes at most {MAX_SCORED_INPUTS} --requests")
    # The first run is a warm-up.
    runs = [make_passages(count, run) for run in range(num_runs + 1)]
    with tempfile.TemporaryDirectory() as scratch:
        source = _save_random(name, scratch) if settings.get("random_weights") else name
        settings = settings | {"random_weights": False, "truncate_inputs": True}
        with serving(source, None, settings, False) as (address, _), Client(address) as client:
            rate, ranked = _best_rate(partial(client.rerank, _QUERY), runs)
            dtype, device = client.model_info().dtype, device_name(client)
            num_tokens = sum(row.num_prompt_tokens for row in client.usage()) // len(runs)
        their_rates, their_scores = _time_theirs(source, dtype, device, runs)
    difference = max(abs(it.score - their_scores[it.index]) for it in ranked)
    speed_up = rate / max(their_rates.values())
    return RerankRates(
        "rerank", name, device, dtype, count, num_tokens, rate, their_rates, speed_up, difference
    )


def _save_random(model: str, folder: str) -> str:
    """Save random weights of the model's shape, so that both sides compute the same scores."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(model)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def _time_theirs(
    source: str, dtype: str, device: str, runs: list[list[str]]
) -> tuple[dict[int, float], list[float]]:
    import torch
    from sentence_transformers import CrossEncoder

    # cuDNN's attention would compile again for every length, which would count against the library.
    torch.backends.cuda.enable_cudnn_sdp(False)
    place = "cpu" if device == "CPU" else "cuda"
    library = CrossEncoder(source, device=place, model_kwargs={"dtype": getattr(torch, dtype)})

    def predict(batch_size: int, passages: list[str]) -> Any:
        return library.predict([(_QUERY, it) for it in passages], batch_size=batch_size)

    rates = {}
    for size in _THEIR_BATCH_SIZES:
        rates[size], scores = _best_rate(partial(predict, size), runs)
    return rates, scores.tolist()


def _best_rate(call: Callable[[list[str]], Any], runs: list[list[str]]) -> tuple[float, Any]:
    """Return the rate of the fastest run after the first, and the result of the last."""
    rates = []
    for passages in runs:
        started = time.perf_counter()
        result = call(passages)
        rates.append(len(passages) / (time.perf_counter() - started))
    return max(rates[1:]), result


def print_rerank(result: RerankRates, as_json: bool) -> None:
    if as_json:
        echo(json.dumps([asdict(result)], indent=2))
        return
    echo(f"{result.device}: {result.model} in {result.dtype}")
    echo(f"{result.num_passages:,} passages, and about {result.num_tokens:,} tokens with the query")
    echo(f"Octavo: {result.rate:,.0f} passages/s")
    for size, rate in result.sentence_transformers_rates.items():
        echo(f"sentence-transformers in batches of {size}: {rate:,.0f} passages/s")
    difference = f"Scores differ by at most {result.max_score_difference:.1e}"
    echo(f"Speed-up over its best: {result.speed_up:.2f} x. {difference}")
