"""Measures one scheduler over simulated workers that step in 10 ms."""

import json

import uvloop

from octavo_api.runtime.bench_arguments import read_arguments
from scheduler_service.bench.fleet.cases import CASES, Figures


async def measure(names: list[str], is_quiet: bool) -> dict[str, Figures]:
    results = {}
    for name in names:
        results[name] = figures = await CASES[name]()
        if not is_quiet:
            shown = (f"{key} {v:,.{0 if v >= 100 else 2}f}" for key, v in figures.items())
            print(f"{name}: {', '.join(shown)}", flush=True)
    return results


def main() -> None:
    names, as_json = read_arguments(CASES)
    results = uvloop.run(measure(names, as_json))
    if as_json:
        print(json.dumps([{"case": name, **it} for name, it in results.items()], indent=2))


if __name__ == "__main__":
    main()
