"""Measures one scheduler over simulated workers that step in 10 ms."""

import argparse
import json
import sys

import uvloop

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
    parser = argparse.ArgumentParser(prog="octavo bench fleet", description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", action="append", default=[])
    arguments = parser.parse_args()
    for text in arguments.only:
        if not any(text in name for name in CASES):
            sys.exit(f"error: --only {text!r} is in no row's name, such as {next(iter(CASES))!r}")
    names = [name for name in CASES if any(text in name for text in arguments.only or [""])]
    results = uvloop.run(measure(names, arguments.json))
    if arguments.json:
        print(json.dumps([{"case": name, **it} for name, it in results.items()], indent=2))


if __name__ == "__main__":
    main()
