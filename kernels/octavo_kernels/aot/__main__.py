"""Compiles every kernel that each kind of card would be given, and checks that it fits the card."""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import TypeVar

import torch

from octavo_kernels.aot.cases import META, Case, all_cases
from octavo_kernels.aot.compiler import TARGETS, compile_cases, find_reached
from octavo_kernels.aot.coverage import all_functions

T = TypeVar("T")

_DEFAULT_TARGETS = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120")


def _in_a_new_process(work: Callable[[], T]) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(work).result()


def _check_coverage(cases: list[Case]) -> bool:
    """Some kernels are for one kind of card, so this looks at all kinds. It compiles nothing."""
    unreached = all_functions()
    # Hopper goes first because it is given the most kernels, which may leave none to look for.
    for name in dict.fromkeys(["sm_90", *TARGETS]):
        if unreached:
            unreached -= _in_a_new_process(partial(find_reached, TARGETS[name], cases))
    for name in sorted(unreached):
        print(f"FAILED {name}: no case in octavo_kernels/aot/cases.py reaches it")
    return not unreached


def _check_target(name: str, cases: list[Case], jobs: int, is_verbose: bool) -> bool:
    target = TARGETS[name]
    outcomes = _in_a_new_process(partial(compile_cases, target, cases, jobs))
    for it in outcomes:
        if it.problem:
            print(f"FAILED {name} {it.kernel} ({it.case}): {it.problem}")
        elif is_verbose:
            print(f"{name} {it.kernel} ({it.case}): {it.shared_bytes} bytes of shared memory")
    num_failed = sum(it.problem is not None for it in outcomes)
    most_bytes = max((it.shared_bytes for it in outcomes), default=0)
    print(
        f"{name}: {len(outcomes)} variants of {len({it.kernel for it in outcomes})} kernels, "
        f"{num_failed} failed; shared memory peaks at {most_bytes} of {target.shared_bytes} bytes",
        flush=True,
    )
    return not num_failed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m octavo_kernels.aot", description=__doc__)
    parser.add_argument(
        "--target",
        action="append",
        choices=TARGETS,
        help=f"Compile for this card. It can be repeated. Default: {', '.join(_DEFAULT_TARGETS)}.",
    )
    parser.add_argument(
        "--only",
        action="append",
        metavar="TEXT",
        help="Compile only the cases whose names contain this. It can be repeated.",
    )
    parser.add_argument(
        "-j",
        "--jobs",
        type=int,
        default=len(os.sched_getaffinity(0)),
        help="How many kernels to compile at once. Default: one for each CPU.",
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="List every variant.")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if os.environ.get("TRITON_INTERPRET") == "1":
        parser.error("TRITON_INTERPRET is set, and Triton's interpreter compiles nothing")
    cases = chosen = all_cases()
    for text in options.only or []:
        if not any(text in case.name for case in cases):
            parser.error(f"--only {text!r} is in no case's name, such as {cases[0].name!r}")
    if options.only:
        chosen = [case for case in cases if any(text in case.name for text in options.only)]
    # PyTorch imports for a second at its first meta matmul. Each new process inherits that.
    torch.empty(1, 1, device=META) @ torch.empty(1, 1, device=META)
    passed = [_check_coverage(cases)]
    for name in options.target or _DEFAULT_TARGETS:
        passed.append(_check_target(name, chosen, options.jobs, options.verbose))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
