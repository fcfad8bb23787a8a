"""The `octavo bench` command, which chooses benchmarks and runs them."""

import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from octavo.bench import selection
from octavo.bench.chat_tasks import TASKS
from octavo.bench.perplexity import measure_perplexity, print_perplexity
from octavo.bench.plot import check_plot, draw
from octavo.bench.replay import AGENTS
from octavo.bench.report import Report, print_table
from octavo.bench.rerank import measure_rerank, print_rerank
from octavo.bench.selection import DRAFTING
from octavo.bench.shapes import SHAPES
from octavo.bench.speed_up import SpeedUp, measure_speed_ups, print_speed_ups
from octavo.bench.step_cost import StepCost, measure_step_cost, print_step_cost
from octavo.bench.suite import run_suite
from octavo.bench.workloads import MAX_REQUESTS, WORKLOADS, BenchError
from octavo.cli.flags import JsonFlag, ServerFlag, with_settings
from octavo.io.terminal import echo
from octavo_api.settings.core import FIELDS, SchedulerSettings, WorkerSettings

# Each of these benchmarks runs a module in a process of its own, and takes only these options.
_PARTS = {
    "kernels": ("octavo_kernels.bench", {"as_json", "only", "device", "config"}),
    "planner": ("scheduler_service.bench.planner", {"as_json", "only"}),
    "fleet": ("scheduler_service.bench.fleet", {"as_json", "only", "model", "baseline"}),
    "isolation": ("octavo.bench.isolation", {"as_json", "only"}),
    "gateway": ("octavo.bench.gateway_cost", {"as_json", "only"}),
    "kinds": ("octavo.bench.kinds", {"as_json", "only"}),
}
# The benchmarks of speculative decoding and of perplexity take these options, and the settings.
_DRAFTING_OPTIONS = {"model", "server", "runs", "output_tokens", "as_json", "config"}
_PERPLEXITY_OPTIONS = {"model", "server", "text", "input_tokens", "requests", "as_json", "config"}
_RERANK_OPTIONS = {"model", "requests", "runs", "as_json", "config"}
_CONFLICTS = [
    *(("url", other) for other in ("server", "shape", "peer")),
    *(("model", other) for other in ("server", "shape")),
    ("shape", "server"),
    *(("trace", other) for other in ("prompts", "input_tokens")),
    *(("concurrency", other) for other in ("rate", "trace_speed")),
]

_Names = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[WORKLOAD]...",
        help=f"Any of: {', '.join([*WORKLOADS, AGENTS])}. "
        "NAME@0.8 gives one of them a --load of its own. "
        f"Or, for speculation, any of: {', '.join(DRAFTING)}. "
        f"Or, alone: {', '.join(_PARTS)}, perplexity or rerank.",
    ),
]
_Model = Annotated[
    str | None,
    typer.Option(help="Run on this model, not each workload's own. With --url, its name there."),
]
_Shape = Annotated[
    str | None,
    typer.Option(
        metavar="NAME|FILE",
        help=f"Run on random weights of a config.json's shape, or one of: {', '.join(SHAPES)}.",
    ),
]
_Url = Annotated[str | None, typer.Option(help="A running server of OpenAI's API, of any make.")]
_Runs = Annotated[
    int | None,
    typer.Option(min=1, help="Timed runs for each figure. Default: 2, or 1 with --trace."),
]
_Concurrency = Annotated[
    int | None,
    typer.Option(min=1, help="Closed-loop: keep this many requests or conversations open."),
]
_Rates = Annotated[
    list[float] | None, typer.Option(help="Poisson arrivals, in requests a second; repeatable.")
]
_Loads = Annotated[
    list[float] | None,
    typer.Option(
        help="Poisson arrivals, at this share of the request rate that the workload reaches "
        "when sent all at once; repeatable."
    ),
]
_InputTokens = Annotated[
    int | None,
    typer.Option(
        min=1, help="Adds a workload of random prompts of this length. With perplexity, a window's."
    ),
]
_OutputTokens = Annotated[
    int | None,
    typer.Option(
        min=1,
        help="The output length for --input-tokens, --prompts, --trace, quote, write or verify.",
    ),
]
_Requests = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=MAX_REQUESTS,
        help=f"Requests for --input-tokens (default: {selection.DEFAULT_REQUESTS}). "
        "Other workloads are cut to this many. With perplexity, the most windows, "
        "and with rerank, the passages.",
    ),
]
_Prompts = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Adds a workload from a JSONL file of prompts.")
]
_Trace = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help=f"Adds a workload that replays a trace, or gives {AGENTS} its conversations.",
    ),
]
_TraceSpeed = Annotated[
    float | None, typer.Option(help="Divides the trace's arrival times and think times by this.")
]
_TraceTurns = Annotated[
    int | None, typer.Option(min=1, help="Cuts the trace's conversations to this many turns.")
]
_Peer = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Other servers' rates, in place of those that are built in."),
]
_Text = Annotated[
    Path | None, typer.Option(metavar="FILE", help="With perplexity: the UTF-8 text to score.")
]
_Plot = Annotated[
    Path | None, typer.Option(metavar="FILE.png", help="Draws latency against throughput.")
]
_Baseline = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="With fleet: a checkout of another release, to compare."),
]
_Only = Annotated[
    list[str] | None,
    typer.Option(
        metavar="TEXT",
        help=f"With {', '.join(_PARTS)}: rows whose names hold this; repeatable.",
    ),
]


def _has_own_processes(arguments: dict[str, Any]) -> bool:
    is_running = arguments["server"] or arguments["url"]
    return not is_running or bool(_PARTS.keys() & set(arguments["names"] or ()))


@with_settings(WorkerSettings, SchedulerSettings, starts_server=_has_own_processes)
def bench(
    context: typer.Context,
    names: _Names = None,
    model: _Model = None,
    shape: _Shape = None,
    server: ServerFlag = None,
    url: _Url = None,
    runs: _Runs = None,
    concurrency: _Concurrency = None,
    rate: _Rates = None,
    load: _Loads = None,
    input_tokens: _InputTokens = None,
    output_tokens: _OutputTokens = None,
    requests: _Requests = None,
    prompts: _Prompts = None,
    trace: _Trace = None,
    trace_speed: _TraceSpeed = None,
    trace_turns: _TraceTurns = None,
    peer: _Peer = None,
    text: _Text = None,
    plot: _Plot = None,
    only: _Only = None,
    baseline: _Baseline = None,
    as_json: JsonFlag = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Time workloads through the real services, or the kernels, planner or scheduler alone."""
    names, runs = names or [], runs or (1 if trace else 2)
    if part := next((name for name in names if name in _PARTS), None):
        _require_alone(part, _PARTS[part][1], context)
        flags = [f"--only={word}" for word in only or ()] + ["--json"] * as_json
        if part == "kernels" and "device" in settings:
            flags.append(f"--device={settings['device']}")
        flags += [f"--{name}={it}" for name, it in (("model", model), ("baseline", baseline)) if it]
        raise typer.Exit(_run_part(part, flags))
    if baseline:
        raise BenchError("--baseline is for `octavo bench fleet`")
    if only:
        raise BenchError(f"--only is for `octavo bench` with one of: {', '.join(_PARTS)}")
    _require_no_conflict(context)
    if "perplexity" in names:
        _require_alone("perplexity", {*_PERPLEXITY_OPTIONS, *FIELDS}, context)
        result = measure_perplexity(model, server, text, input_tokens, requests, settings)
        print_perplexity(result, as_json)
        return
    if "rerank" in names:
        _require_alone("rerank", {*_RERANK_OPTIONS, *FIELDS}, context)
        print_rerank(measure_rerank(model, requests, runs, settings), as_json)
        return
    if text:
        raise BenchError("--text is for `octavo bench perplexity`")
    if any(name in DRAFTING for name in names):
        _require_only_drafting(names, context)
        sizes = input_tokens, concurrency
        _compare_drafting(names, model, server, runs, output_tokens, sizes, as_json, settings)
        return
    chosen = selection.named_workloads(names, trace)
    is_replayed = trace and all(workload.name != AGENTS for workload in chosen)
    if not is_replayed and (trace_speed is not None or trace_turns):
        raise BenchError(f"--trace-speed and --trace-turns need --trace, and not {AGENTS}")
    if trace and is_replayed:
        chosen.append(selection.replayed_workload(trace, trace_speed, trace_turns, output_tokens))
    else:
        chosen += selection.own_workloads(input_tokens, output_tokens, requests, prompts)
    if not chosen:
        raise BenchError("name a workload, or give --prompts, --trace or --input-tokens")
    chosen = selection.close_loop(selection.shorten(chosen, requests), concurrency)
    chosen = selection.add_arrivals(chosen, rate or [], load or [])
    if not (model or server or url):
        selection.require_tokenizer(chosen)
    if plot:
        check_plot(plot)
    order = [workload.name for workload in chosen]
    if url:
        # aiohttp is imported late, because it would slow the start of every command.
        from octavo.bench.remote import run_remote
        from octavo.openai_api.session import root_url

        suite = run_remote(chosen, root_url(url), model, runs)
    else:
        target = selection.chosen_shape(shape) if shape else model
        suite = run_suite(chosen, target, server, runs, settings, peer)
    _show(suite, order, as_json, plot)


def _show(suite: Iterator[Report], order: list[str], as_json: bool, plot: Path | None) -> None:
    reports: list[Report] = []
    try:
        reports.extend(suite)
    finally:
        # An interrupted or failed suite still gives the figures that it has.
        reports.sort(key=lambda report: order.index(report.workload))
        if not as_json:
            print_table(reports)
        elif reports:
            echo(json.dumps([asdict(report) for report in reports], indent=2))
        if plot and reports:
            draw(reports, plot)


def _compare_drafting(
    names: list[str],
    model: str | None,
    server: str | None,
    runs: int,
    output_tokens: int | None,
    verify_sizes: tuple[int | None, int | None],
    as_json: bool,
    settings: dict[str, Any],
) -> None:
    """`verify_sizes` are the prompts' length and their number, which only `verify` takes."""
    speed_ups: list[SpeedUp] = []
    costs: list[StepCost] = []
    try:
        if "verify" in names:
            costs.append(
                measure_step_cost(model, server, runs, output_tokens, settings, *verify_sizes)
            )
        if chats := [name for name in TASKS if name in names]:
            speed_ups.extend(measure_speed_ups(chats, model, server, runs, output_tokens, settings))
    finally:
        if not as_json:
            for cost in costs:
                print_step_cost(cost)
            if speed_ups:
                print_speed_ups(speed_ups)
        elif rows := [*map(asdict, costs), *map(asdict, speed_ups)]:
            echo(json.dumps(rows, indent=2))


def _require_no_conflict(context: typer.Context) -> None:
    for pair in _CONFLICTS:
        if all(context.params[name] for name in pair):
            flags = " or ".join("--" + name.replace("_", "-") for name in pair)
            raise BenchError(f"give {flags}{' (or OCTAVO_SERVER)' * ('server' in pair)}, not both")


def _require_only_drafting(names: list[str], context: typer.Context) -> None:
    own = next(name for name in names if name in DRAFTING)
    if other := next((name for name in names if name not in DRAFTING), None):
        raise BenchError(f"{own} cannot join {other}: give it a command of its own")
    sizes = {"input_tokens", "concurrency"} if "verify" in names else set()
    _require_options(own, {*_DRAFTING_OPTIONS, *sizes, *FIELDS}, context)


def _require_alone(part: str, allowed: set[str], context: typer.Context) -> None:
    if len(set(context.params["names"])) > 1:
        raise BenchError(f"{part} runs alone: give it a command of its own")
    _require_options(part, allowed, context)


def _require_options(part: str, allowed: set[str], context: typer.Context) -> None:
    for parameter in context.command.params:
        name = parameter.name or ""
        source = context.get_parameter_source(name)
        if source and source.name == "COMMANDLINE" and name not in {"names", *allowed}:
            raise BenchError(f"{parameter.opts[0]} has no effect on `octavo bench {part}`")


def _run_part(part: str, flags: list[str]) -> int:
    # -P keeps the working directory off the import path.
    status = subprocess.run([sys.executable, "-P", "-m", _PARTS[part][0], *flags]).returncode
    if status < 0:
        raise BenchError(f"the {part} benchmark was ended by signal {-status}")
    return status
