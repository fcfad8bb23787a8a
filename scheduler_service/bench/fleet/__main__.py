"""Measures one scheduler over simulated workers."""

import argparse
import json
from functools import partial
from pathlib import Path

import uvloop

from octavo_api.runtime.bench_arguments import read_arguments
from scheduler_service.bench.fleet.cases import CASES, Case, Figures
from scheduler_service.bench.fleet.cpu_by_process import DEFAULT_MODEL, cpu_by_process

_OWN, _BASELINE = "CPU for each token", "CPU for each token, baseline"


async def measure(cases: dict[str, Case], is_quiet: bool) -> dict[str, Figures]:
    results: dict[str, Figures] = {}
    for name, case in cases.items():
        results[name] = figures = await case()
        if name == _OWN and _BASELINE in results:
            figures |= _compare(figures, results[_BASELINE])
        if not is_quiet:
            shown = (f"{key} {v:,.{0 if v >= 100 else 2}f}" for key, v in figures.items())
            print(f"{name}: {', '.join(shown)}", flush=True)
    return results


def _compare(own: Figures, baseline: Figures) -> Figures:
    """Gives the engines' time, and that of what all workers share, as parts of the baseline's."""
    whole = baseline["scheduler_us"] + baseline.get("engines_us", 0)
    shared = own["scheduler_us"] + own.get("gateway_parent_us", 0)
    return {"engines_of_baseline": own["engines_us"] / whole, "shared_of_baseline": shared / whole}


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--baseline", type=Path)
    own, others = parser.parse_known_args()
    cases: dict[str, Case] = {}
    if own.baseline:
        cases[_BASELINE] = partial(cpu_by_process, own.model, own.baseline.resolve())
    cases |= {_OWN: partial(cpu_by_process, own.model), **CASES}
    names, as_json = read_arguments(cases, others)
    results = uvloop.run(measure({name: cases[name] for name in names}, as_json))
    if as_json:
        print(json.dumps([{"case": name, **it} for name, it in results.items()], indent=2))


if __name__ == "__main__":
    main()
