"""Turns what a command asks for into workloads, or refuses it before a server starts."""

import math
from dataclasses import replace
from pathlib import Path

from octavo.bench.chat_tasks import TASKS
from octavo.bench.prompt_file import read_prompts
from octavo.bench.workloads import WORKLOADS, BenchError, Workload

DEFAULT_REQUESTS = 256
# These compare drafting on with drafting off, and have runs and reports of their own.
DRAFTING = (*TASKS, "verify")
# The client holds a run's prompts as Python integers.
_MAX_INPUT_TOKENS = 50_000_000


def named_workloads(names: list[str]) -> list[Workload]:
    """`chat@0.8` is `chat` with a load of its own."""
    chosen: dict[str, Workload] = {}
    for text in names:
        name, has_load, load = text.partition("@")
        if name not in WORKLOADS:
            if name in DRAFTING:
                raise BenchError(f"{text}: {name} sends one request at a time, and takes no load")
            choices = ", ".join([*WORKLOADS, *DRAFTING])
            raise BenchError(f"{name!r} is not a workload; choose from {choices}")
        workload = chosen.setdefault(name, WORKLOADS[name])
        if has_load:
            try:
                share = float(load)
            except ValueError:
                raise BenchError(f"{text}: the load after @ must be a number") from None
            _require_positive(f"the load in {text}", [share])
            chosen[name] = replace(workload, loads=(*workload.loads, share))
    return list(chosen.values())


def own_workloads(
    input_tokens: int | None, output_tokens: int | None, requests: int | None, prompts: Path | None
) -> list[Workload]:
    """The one that the flags describe, if they describe any."""
    if prompts:
        if input_tokens:
            raise BenchError("give --prompts or --input-tokens, not both")
        jobs = read_prompts(prompts)
        if output_tokens:
            jobs = [job._replace(num_output_tokens=output_tokens) for job in jobs]
        return [Workload(str(prompts), [], file_jobs=jobs)]
    if input_tokens and output_tokens:
        count = requests or DEFAULT_REQUESTS
        if count * input_tokens > _MAX_INPUT_TOKENS:
            raise BenchError(f"--requests times --input-tokens is over {_MAX_INPUT_TOKENS:,}")
        lengths = [(input_tokens, output_tokens)] * count
        return [Workload(f"{input_tokens}/{output_tokens}", lengths)]
    if input_tokens:
        raise BenchError("--input-tokens needs --output-tokens")
    if output_tokens:
        raise BenchError("--output-tokens needs --input-tokens or --prompts")
    return []


def shorten(workloads: list[Workload], requests: int | None) -> list[Workload]:
    if not requests:
        return workloads
    longest = max(workloads, key=lambda workload: workload.num_requests)
    if requests > longest.num_requests:
        raise BenchError(
            f"--requests only shortens a workload, and {longest.name} has {longest.num_requests}"
        )
    return [workload.shortened(requests) for workload in workloads]


def add_arrivals(
    workloads: list[Workload], rates: list[float], loads: list[float]
) -> list[Workload]:
    """A lone request has no arrival rate, so beside other workloads it runs as it is."""
    _require_positive("--rate", rates)
    _require_positive("--load", loads)
    if (rates or loads) and all(workload.num_requests == 1 for workload in workloads):
        raise BenchError(f"{'--rate' if rates else '--load'} needs more than one request")
    for workload in workloads:
        if workload.loads and workload.num_requests == 1:
            raise BenchError(f"{workload.name}@{workload.loads[0]} needs more than one request")
    return [
        replace(w, rates=tuple(sorted(set(rates))), loads=tuple(sorted({*w.loads, *loads})))
        if w.num_requests > 1
        else w
        for w in workloads
    ]


def require_tokenizer(workloads: list[Workload]) -> None:
    """For the standard model, which takes long to start and has none."""
    for workload in workloads:
        for job in workload.file_jobs:
            if not isinstance(job.prompt[0], int):
                raise BenchError(
                    f"{job.source}: the standard model takes only token ids; "
                    "give --model or --server"
                )


def _require_positive(what: str, values: list[float]) -> None:
    for value in values:
        if not 0 < value < math.inf:
            raise BenchError(f"{what} must be a number above 0, not {value:g}")
