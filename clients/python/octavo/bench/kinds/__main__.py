"""Times 64 concurrent requests on each generating kind of model, and transformers' `generate`."""

import asyncio
import gc
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from octavo.bench.kinds.shapes import SHAPES, Ask, make_asks
from octavo.bench.kinds.theirs import Theirs, as_chat, save_model_files
from octavo.bench.workloads import BenchError
from octavo.client.async_client import AsyncClient
from octavo.client.request import Options, Prompt
from octavo.launcher import LocalServer
from octavo_api.runtime.bench_arguments import read_arguments

_WARM_UP_STEPS = 4
# No request has an adapter, and without their kernels a server starts in half the time.
_SETTINGS = {"random_weights": True, "dtype": "bfloat16", "adapters": False}


class Figures(NamedTuple):
    """Rates are output tokens a second."""

    shape: str
    device: str
    rate: float
    transformers_rate: float


def _request(ask: Ask, processor: Any) -> tuple[Prompt | None, Options]:
    options = Options(max_tokens=ask.num_output_tokens, ignore_eos=True)
    if ask.features is not None:
        return None, options | {"encoder_features": ask.features}
    if processor:
        return as_chat(ask, processor, {"type": "image", "image": ask.image}), options
    return ask.token_ids, options


async def _time_ours(address: str, runs: list[list[Ask]], processor: Any) -> float:
    """Make the runs in order, and return the seconds that the last one took."""
    async with AsyncClient(address) as client, client.multiplex() as stream:
        for asks in runs:
            started = time.perf_counter()
            requests = (_request(ask, processor) for ask in asks)
            answers = await asyncio.gather(*(stream.generate(p, **own) for p, own in requests))
            seconds = time.perf_counter() - started
            if [len(it.token_ids) for it in answers] != [it.num_output_tokens for it in asks]:
                raise BenchError("a request stopped early")
    return seconds


def measure(name: str, device: str, runner: asyncio.Runner) -> Figures:
    """Warm up and time Octavo and then transformers, so that each has the whole device."""
    shape = SHAPES[name]
    with tempfile.TemporaryDirectory() as folder:
        config, processor = save_model_files(shape, Path(folder))
        warm_up, asks = (make_asks(config, bool(processor), seed) for seed in (0, 1))
        warm_up = [ask._replace(num_output_tokens=_WARM_UP_STEPS) for ask in warm_up]
        with LocalServer(folder, device=device, **_SETTINGS) as server:
            our_seconds = runner.run(_time_ours(server.address, [warm_up, asks], processor))
    theirs = Theirs(shape, config, processor, device)
    theirs.time_run(warm_up, _WARM_UP_STEPS)
    their_seconds = theirs.time_run(asks, max(ask.num_output_tokens for ask in asks))
    del theirs
    gc.collect()
    torch.cuda.empty_cache()
    total = sum(ask.num_output_tokens for ask in asks)
    card = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    return Figures(name, card, total / our_seconds, total / their_seconds)


def main() -> None:
    names, as_json = read_arguments(SHAPES)
    if not torch.cuda.is_available():
        sys.exit("error: these shapes need a GPU")
    results = []
    with asyncio.Runner() as runner:
        for name in names:
            results.append(it := measure(name, "cuda", runner))
            if not as_json:
                rates = (
                    f"{it.rate:,.0f} output tokens/s, and transformers {it.transformers_rate:,.0f}"
                )
                ratio = it.rate / it.transformers_rate
                print(f"{name} on {it.device}: {rates}: {ratio:.1f} x", flush=True)
    if as_json:
        print(json.dumps([it._asdict() for it in results], indent=2))


if __name__ == "__main__":
    main()
