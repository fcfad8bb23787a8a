"""Turns what a command asks for into workloads, or refuses it before a server starts."""

import math
from dataclasses import replace
from pathlib import Path

from octavo.bench.chat_tasks import TASKS
from octavo.bench.prompt_file import read_prompts
from octavo.bench.replay import AGENTS, agents_workload, trace_workload
from octavo.bench.shapes import SHAPES, Shape, read_shape
from octavo.bench.workloads import WORKLOADS, BenchError, Workload

DEFAULT_REQUESTS = 256
# These compare drafting on with drafting off, and have runs and reports of their own.
DRAFTING = (*TASKS, "verify")
# The client holds a run's prompts as Python integers.
_MAX_INPUT_TOKENS = 50_000_000


def chosen_shape(text: str) -> Shape:
    if text in SHAPES:
        return SHAPES[text]
    path = Path(text).expanduser()
    try:
        return read_shape(path)
    except OSError as error:
        raise BenchError(
            f"cannot read {error.filename}: {error.strerror}; "
            f"--shape takes a config.json or one of: {', '.join(SHAPES)}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise BenchError(f"cannot read {path}: {error}") from None


def named_workloads(names: list[str], trace: Path | None = None) -> list[Workload]:
    """Look up each name. `chat@0.8` is `chat` with a load of its own."""
    chosen: dict[str, Workload] = {}
    for text in names:
        name, has_load, load = text.partition("@")
        workload = chosen[name] = chosen.get(name) or _named_workload(name, text, trace)
        if has_load:
            try:
                share = float(load)
            except ValueError:
                raise BenchError(f"{text}: the load after @ must be a number") from None
            _require_positive(f"the load in {text}", [share])
            chosen[name] = replace(workload, loads=(*workload.loads, share))
    return list(chosen.values())


def _named_workload(name: str, text: str, trace: Path | None) -> Workload:
    if name in WORKLOADS:
        return WORKLOADS[name]
    if name == AGENTS:
        if not trace:
            raise BenchError(f"{AGENTS} takes its conversations from a file: give --trace")
        return agents_workload(trace)
    if name in DRAFTING:
        raise BenchError(f"{text}: {name} sends one request at a time, and takes no load")
    choices = ", ".join([*WORKLOADS, AGENTS, *DRAFTING])
    raise BenchError(f"{name!r} is not a workload; choose from {choices}")


def replayed_workload(
    trace: Path, speed: float | None, max_turns: int | None, output_tokens: int | None
) -> Workload:
    _require_positive("--trace-speed", [] if speed is None else [speed])
    return trace_workload(trace, speed, max_turns, output_tokens)


def own_workloads(
    input_tokens: int | None, output_tokens: int | None, requests: int | None, prompts: Path | None
) -> list[Workload]:
    """Return the workload that the flags describe, if they describe one."""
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
        raise BenchError("--output-tokens needs --input-tokens, --prompts or --trace")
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


def close_loop(workloads: list[Workload], concurrency: int | None) -> list[Workload]:
    """Limit each workload to so many open conversations, each sent as another ends."""
    return [
        replace(it, concurrency=concurrency, is_altered=True)
        if concurrency and concurrency != it.concurrency
        else it
        for it in workloads
    ]


def add_arrivals(
    workloads: list[Workload], rates: list[float], loads: list[float]
) -> list[Workload]:
    """A lone request has no arrival rate, so beside other workloads it runs as it is."""
    _require_positive("--rate", rates)
    _require_positive("--load", loads)
    if (rates or loads) and all(workload.num_requests == 1 for workload in workloads):
        raise BenchError(f"{'--rate' if rates else '--load'} needs more than one request")
    for workload in workloads:
        if loads and workload.has_arrival_times:
            raise BenchError("--load needs a peak rate, so with --trace give --concurrency too")
        if workload.loads and workload.num_requests == 1:
            raise BenchError(f"{workload.name}@{workload.loads[0]} needs more than one request")
    return [
        replace(w, rates=tuple(sorted(set(rates))), loads=tuple(sorted({*w.loads, *loads})))
        if w.num_requests > 1
        else w
        for w in workloads
    ]


def require_tokenizer(workloads: list[Workload]) -> None:
    """Refuse text for a shape, which has no tokenizer, before its slow start."""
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
