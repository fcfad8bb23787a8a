"""Draws latency against throughput as a PNG."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from octavo.bench.report import Report
from octavo.bench.workloads import BenchError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Latency = Callable[[Report], dict[str, float]]
_PANELS: dict[str, _Latency] = {
    "Time to first token (TTFT), ms": lambda report: report.first_token_ms,
    "Inter-token latency, ms": lambda report: report.gap_ms,
}
# Each percentile has its own line style and marker fill.
_LEVELS = {"p50": ("-", None), "p99": ("--", "white")}
_ARRIVALS_MARKER, _AT_ONCE_MARKER = "o", "s"


def check_plot(path: Path) -> None:
    """Refuse, before any run is made, a path that the plot could not be saved to."""
    if path.suffix.lower() != ".png":
        raise BenchError(f"--plot needs a name that ends in .png, not {path}")
    target = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(target, os.W_OK):
        raise BenchError(f"--plot cannot write to {path}")


def draw(reports: list[Report], path: Path) -> None:
    # matplotlib is imported late, because it would slow the start of every command.
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    names = dict.fromkeys(report.workload for report in reports)
    colors = {name: f"C{index}" for index, name in enumerate(names)}
    figure = Figure(figsize=(11, 4.8), dpi=130, layout="constrained")
    title = "\n".join(dict.fromkeys(f"{r.device}: {r.model}" for r in reports))
    figure.suptitle(title, parse_math=False)
    for index, (label, latency) in enumerate(_PANELS.items(), 1):
        axes = figure.add_subplot(1, len(_PANELS), index, ylabel=label)
        for name, color in colors.items():
            own = [report for report in reports if report.workload == name and latency(report)]
            _draw_workload(axes, own, latency, color)
        _scale(axes)
    keys = [Line2D([], [], color=c, label=name.replace("$", r"\$")) for name, c in colors.items()]
    for level, (line, fill) in _LEVELS.items():
        keys.append(Line2D([], [], c="gray", ls=line, marker="o", mfc=fill, label=level))
    if not all(report.arrival_rate for report in reports):
        keys.append(Line2D([], [], c="gray", ls="", marker=_AT_ONCE_MARKER, label="no set rate"))
    figure.legend(handles=keys, loc="outside lower center", ncols=6, frameon=False)
    try:
        figure.savefig(path, format="png")
    except OSError as error:
        raise BenchError(f"--plot cannot write to {path}: {error.strerror}") from None


def _draw_workload(axes: "Axes", reports: list[Report], latency: _Latency, color: str) -> None:
    sweep = sorted((r for r in reports if r.arrival_rate), key=lambda r: r.arrival_rate or 0)
    at_once = [report for report in reports if not report.arrival_rate]
    for points, marker in ((sweep, _ARRIVALS_MARKER), (at_once, _AT_ONCE_MARKER)):
        # A report's own `rate` counts prompt tokens for some workloads.
        rates = [r.request_rate * r.num_output_tokens / r.num_requests for r in points]
        for level, (line, fill) in _LEVELS.items():
            values = [latency(report)[level] for report in points]
            axes.plot(rates, values, color=color, ls=line, marker=marker, mfc=fill)


def _scale(axes: "Axes") -> None:
    axes.set_xlabel("Output tokens a second")
    axes.grid(alpha=0.3)
    bounds = axes.dataLim
    if bounds.x1 <= 0:
        return
    axes.set_xlim(0, 1.05 * bounds.x1)
    if bounds.y1 > 20 * bounds.y0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:,g}")
    else:
        axes.set_ylim(0, 1.08 * bounds.y1)
