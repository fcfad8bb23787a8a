"""Registers random LoRA adapters for the workloads that use them."""

import json
import math
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from octavo.bench.driver import Driver
from octavo.bench.workloads import INVOCATION_TOKENS, BenchError, Job, Workload, random_ids
from octavo.client.adapter_files import FileChunk
from octavo.client.sync_client import Client
from octavo.io.terminal import echo
from octavo_api.adapter_folder import PEFT_CONFIG, PEFT_WEIGHTS
from octavo_api.v1 import adapter_pb2

_UPLOADS_AT_ONCE = 8
_PROGRESS_EVERY = 64
_SPARE_VALUES = 1 << 22
_NUM_PROBES = 16
_PROBE_TOKENS = 128


def register_adapters(client: Client, driver: Driver, workload: Workload) -> list[str]:
    """Register the adapters that are missing, and load all of them into the workload's cache."""
    modules = list(client.model_info().lora_modules)
    if not modules:
        raise BenchError(f"{workload.name} needs a server with adapters on")
    ranks = workload.adapters
    missing = ranks.keys() - {adapter.name for adapter in client.list_adapters()}
    echo(f"{workload.name}: registering {len(missing)} adapters", file=sys.stderr)
    widest = max(max(module.num_inputs, module.num_outputs) for module in modules)
    normal = np.random.default_rng().normal(0, 0.02, widest * max(ranks.values()) + _SPARE_VALUES)
    # A bfloat16 is the high half of a float32.
    values = (normal.astype("<f4").view("<u4") >> 16).astype("<u2")

    def register(name: str) -> None:
        client.add_adapter(
            name, _peft_files(modules, ranks[name], values, workload.has_activated_adapters)
        )

    with ThreadPoolExecutor(_UPLOADS_AT_ONCE) as threads:
        for count, _ in enumerate(threads.map(register, missing), 1):
            if count % _PROGRESS_EVERY == 0:
                echo(f"{workload.name}: registered {count}", file=sys.stderr)
    driver.time_run(workload, [Job([0], 1, name) for name in ranks])
    for adapter in client.list_adapters():
        is_there = (getattr(r, f"is_on_{workload.adapter_tier}") for r in adapter.residency)
        if adapter.name in ranks and not any(is_there):
            raise BenchError(f"the {workload.adapter_tier} cache cannot hold all the adapters")
    return list(ranks)


def first_token_ms(client: Client, driver: Driver, workload: Workload) -> dict[str, float]:
    """Return a lone request's median TTFT with its adapter on the host, and on the device."""
    client.reset_adapter_device_cache()
    vocab_size = client.model_info().vocab_size
    medians = {}
    for tier in ("host", "device"):
        seconds = []
        for name in list(workload.adapters)[:_NUM_PROBES]:
            job = Job(random_ids(_PROBE_TOKENS, vocab_size), 1, name)
            seconds += driver.time_run(workload, [job]).first_token_seconds
        medians[tier] = 1000 * statistics.median(seconds)
    return medians


def _peft_files(
    modules: list[adapter_pb2.LoraModule], rank: int, values: NDArray[np.uint16], is_activated: bool
) -> Iterator[FileChunk]:
    """Each tensor is a random stretch of `values`, which is far quicker than drawing it."""
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    if is_activated:
        config |= {"task_type": "CAUSAL_LM", "alora_invocation_tokens": INVOCATION_TOKENS}
    yield PEFT_CONFIG, json.dumps(config).encode()
    shapes = {}
    for module in modules:
        shapes[f"base_model.model.{module.name}.lora_A.weight"] = (rank, module.num_inputs)
        shapes[f"base_model.model.{module.name}.lora_B.weight"] = (module.num_outputs, rank)
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": (start, end)}
    header = json.dumps(entries).encode()
    yield PEFT_WEIGHTS, len(header).to_bytes(8, "little") + header
    starts = np.random.default_rng().integers(_SPARE_VALUES, size=len(shapes))
    for first, shape in zip(starts, shapes.values(), strict=True):
        yield PEFT_WEIGHTS, values[first:][: math.prod(shape)].tobytes()
