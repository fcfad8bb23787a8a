"""Times the chosen cases, and prints them."""

import argparse
import json
import sys
from dataclasses import asdict, dataclass

import torch
from rich.console import Console
from rich.table import Column, Table

from octavo_kernels.bench.attention import attention_cases
from octavo_kernels.bench.case import SMALL, STANDARD, Case, Setup
from octavo_kernels.bench.ceilings import Ceilings, measure_ceilings
from octavo_kernels.bench.experts import expert_cases
from octavo_kernels.bench.layers import elementwise_cases, matmul_cases
from octavo_kernels.bench.lora import lora_cases
from octavo_kernels.bench.recurrent import recurrent_cases
from octavo_kernels.bench.sampling import sampling_cases
from octavo_kernels.bench.timing import seconds_per_call

_FAMILIES = (
    attention_cases,
    elementwise_cases,
    lora_cases,
    recurrent_cases,
    sampling_cases,
    matmul_cases,
    expert_cases,
)


@dataclass(frozen=True)
class Figure:
    kernel: str
    call_us: float
    step_ms: float  # of all its calls in a step
    num_bytes: int
    num_flops: int
    ceiling: str
    ceiling_us: float
    ceiling_share: float


def _make_setup(name: str) -> Setup:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        device = torch.device("cpu")
        return Setup(SMALL, torch.float32, device)
    index = int(name.partition(":")[2] or 0)
    if index >= (count := torch.cuda.device_count()):
        sys.exit(f"error: there is no GPU {index}: PyTorch sees {count} GPUs. Check --device.")
    device = torch.device("cuda", index)
    torch.cuda.set_device(index)
    # The default stream cannot be captured, and one stream for all keeps one cuBLAS workspace.
    torch.cuda.set_stream(torch.cuda.Stream())
    has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    dtype = torch.bfloat16 if has_bfloat16 else torch.float16
    return Setup(STANDARD, dtype, device)


def _choose(setup: Setup, texts: list[str]) -> list[Case]:
    cases = [case for family in _FAMILIES for case in family(setup)]
    for text in texts:
        if not any(text.lower() in case.name.lower() for case in cases):
            sys.exit(f"error: --only {text!r} is in no row's name, such as {cases[0].name!r}")
    return [case for case in cases if any(t.lower() in case.name.lower() for t in texts or [""])]


def _measure(case: Case, setup: Setup, ceilings: Ceilings) -> Figure:
    work = case.build()
    seconds = seconds_per_call(work, setup.device)
    least, ceiling = ceilings.bound(work, case.is_prefill)
    return Figure(
        kernel=case.name,
        call_us=1e6 * seconds,
        step_ms=1e3 * seconds * case.calls_per_step,
        num_bytes=work.num_bytes,
        num_flops=work.num_flops,
        ceiling=ceiling,
        ceiling_us=1e6 * least,
        ceiling_share=least / seconds,
    )


def _print(setup: Setup, ceilings: Ceilings, figures: list[Figure], as_json: bool) -> None:
    card = torch.cuda.get_device_name(setup.device) if setup.device.type == "cuda" else "CPU"
    model = f"{setup.sizes.name} in {str(setup.dtype).removeprefix('torch.')}"
    if as_json:
        rows = [asdict(figure) for figure in figures]
        report = {"device": card, "model": model, "ceilings": asdict(ceilings), "kernels": rows}
        print(json.dumps(report, indent=2))
        return
    headers = ("Call us", "Step ms", "GB/s", "TFLOP/s", "Ceiling us", "Share")
    table = Table("Kernel", *(Column(h, justify="right") for h in headers), "Ceiling", box=None)
    for f in figures:
        table.add_row(
            f.kernel,
            f"{f.call_us:,.1f}",
            f"{f.step_ms:,.3f}",
            f"{f.num_bytes / f.call_us / 1e3:,.1f}",
            f"{f.num_flops / f.call_us / 1e6:,.2f}" if f.num_flops else "-",
            f"{f.ceiling_us:,.1f}",
            f"{f.ceiling_share:.0%}",
            f.ceiling,
        )
    rates = (
        f"Ceilings: copy {ceilings.copy_bytes / 1e9:,.0f} GB/s, "
        f"matmul {ceilings.matmul_flops / 1e12:,.2f} TFLOP/s, causal attention "
        f"{ceilings.attention_flops / 1e12:,.2f} TFLOP/s ({ceilings.attention_library})"
    )
    Console(markup=False, highlight=False, width=160).print(f"{card}: {model}\n{rates}", table)


def main() -> None:
    parser = argparse.ArgumentParser(prog="octavo bench kernels")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", action="append", default=[])
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    setup = _make_setup(arguments.device)
    cases = _choose(setup, arguments.only)
    ceilings = measure_ceilings(setup)
    figures = []
    try:
        for case in cases:
            figures.append(_measure(case, setup, ceilings))
    finally:
        # An interrupted or failed run still gives the figures that it has.
        _print(setup, ceilings, figures, arguments.json)


if __name__ == "__main__":
    main()
