"""Measures each process's CPU time for each token, with chats sent through the gateway."""

import asyncio
import os
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import aiohttp
import psutil
from huggingface_hub import snapshot_download

from octavo_api.rpc.transport import WORKER_PROTOCOL_VERSION
from scheduler_service.bench.fleet.simulated_fleet import start_service, start_workers
from scheduler_service.bench.fleet.worker import describe

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_VOCAB_SIZE = 1 << 18
_NUM_WORKERS = 2
_STREAMS_PER_WORKER = 256
_STEP_SECONDS = 0.04
# Prompts have about 128 to 1024 tokens and outputs 64 to 512, as in the `chat` workload.
_PROMPT_CHARS = (500, 4000)
_OUTPUT_TOKENS = (64, 512)
# The first requests count as partly done, so that requests end at a steady rate from the start.
_WARM_UP_STEPS, _MEASURED_STEPS = 128, 256
_TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "chat_template.*")
_FOLDERS = ("", "protos", "kernels", "clients/python")


async def cpu_by_process(model: str, checkout: Path | None = None) -> dict[str, float]:
    """Runs the services of this Octavo, or those in a checkout of another release."""
    info = describe(num_blocks=16384)
    info.vocab_size = info.model_config.vocab_size_padded = _MAX_VOCAB_SIZE
    info.protocol_version = _protocol_version(checkout) if checkout else WORKER_PROTOCOL_VERSION
    variables = {}
    if checkout:
        variables["PYTHONPATH"] = os.pathsep.join(str(checkout / it) for it in _FOLDERS)
    async with AsyncExitStack() as stack:
        workers = await start_workers(
            stack, _NUM_WORKERS, info, _STEP_SECONDS, _tokenizer_files(model)
        )
        for worker in workers:
            worker.seconds_for = _step_seconds
        values: dict[str, Any] = {"port": 0, "worker_address": [it.address for it in workers]}
        scheduler, address = await start_service(stack, "scheduler_service", values, variables)
        values = {"server": address, "http_port": 0, "gateway_processes": _NUM_WORKERS}
        gateway, url = await start_service(stack, "octavo.gateway", values, variables)
        while not all(worker.num_leases for worker in workers):
            await asyncio.sleep(0.05)

        async def read_after(num_steps: int) -> Counter[str]:
            target = workers[0].num_steps + num_steps
            while workers[0].num_steps < target:
                if load.done():
                    load.result()
                await asyncio.sleep(_STEP_SECONDS)
            totals = _cpu_microseconds(psutil.Process(scheduler), psutil.Process(gateway))
            totals["tokens"] = sum(worker.num_tokens for worker in workers)
            totals["steps"] = sum(worker.num_steps for worker in workers)
            return totals

        load = asyncio.create_task(_send_chats(url, _NUM_WORKERS * _STREAMS_PER_WORKER))
        stack.callback(load.cancel)
        before = await read_after(_WARM_UP_STEPS)
        spent = await read_after(_MEASURED_STEPS) - before
    num_tokens, num_steps = spent.pop("tokens"), spent.pop("steps")
    figures = {f"{role}_us": time / num_tokens for role, time in spent.items()}
    return figures | {"rows_per_step": num_tokens / num_steps}


def _step_seconds(num_rows: int) -> float:
    """Slows a worker whose batch is not full, so that a slow machine measures full batches too."""
    return _STEP_SECONDS * (1 + max(0.95 * _STREAMS_PER_WORKER - num_rows, 0) / 4)


def _cpu_microseconds(scheduler: psutil.Process, gateway: psutil.Process) -> Counter[str]:
    """Sums CPU time by role. A helper, such as a chat's renderer, counts with its parent."""

    def total(*processes: psutil.Process) -> int:
        family = [it for own in processes for it in (own, *own.children(recursive=True))]
        return round(1e6 * sum(sum(it.cpu_times()[:2]) for it in family))

    engines = [it for it in scheduler.children() if "scheduler_service.processes" in it.cmdline()]
    gateways = [it for it in gateway.children() if "octavo.gateway" in it.cmdline()] or [gateway]
    return Counter(
        scheduler=total(scheduler) - total(*engines),
        engines=total(*engines),
        gateway_parent=total(gateway) - total(*gateways),
        gateways=total(*gateways),
    )


async def _send_chats(url: str, concurrency: int) -> None:
    chats = _chats(concurrency)

    async def repeat(session: aiohttp.ClientSession) -> None:
        for chat in chats:
            async with session.post(f"{url}/v1/chat/completions", json=chat) as response:
                while await response.content.readany():
                    pass

    connector = aiohttp.TCPConnector(limit=0)
    async with (
        aiohttp.ClientSession(connector=connector, raise_for_status=True) as session,
        asyncio.TaskGroup() as tasks,
    ):
        for _ in range(concurrency):
            tasks.create_task(repeat(session))


def _chats(num_partly_done: int) -> Iterator[dict[str, Any]]:
    """Yields streamed chats that quote Python's manual, which is English text that is at hand."""
    draw, text = random.Random(0), " ".join(" ".join(topics.values()).split())
    for index in range(sys.maxsize):
        start, num_tokens = (
            draw.randrange(len(text) - _PROMPT_CHARS[1]),
            draw.randint(*_OUTPUT_TOKENS),
        )
        if index < num_partly_done:
            num_tokens = draw.randint(1, num_tokens)
        content = text[start : start + draw.randint(*_PROMPT_CHARS)]
        yield {
            "model": "simulated",
            "messages": [{"role": "user", "content": content}],
            "max_tokens": num_tokens,
            "ignore_eos": True,
            "stream": True,
        }


def _tokenizer_files(model: str) -> dict[str, bytes]:
    folder = Path(model)
    if not folder.is_dir():
        folder = Path(snapshot_download(model, allow_patterns=list(_TOKENIZER_FILES)))
    return {path.name: path.read_bytes() for it in _TOKENIZER_FILES for path in folder.glob(it)}


def _protocol_version(checkout: Path) -> int:
    """Returns the version that a release expects of workers. Plain steps are the same in all."""
    for path in checkout.glob("protos/**/transport.py"):
        if found := re.search(r"WORKER_PROTOCOL_VERSION = (\d+)", path.read_text()):
            return int(found[1])
    sys.exit(f"error: --baseline {checkout} is not a checkout of Octavo")
