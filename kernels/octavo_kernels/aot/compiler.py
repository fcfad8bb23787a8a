"""Runs the cases on meta tensors as if on a given card, and compiles the kernels that they launch.

The launchers are the ones that serve, so they choose the card's own kernels, tiles and features.
"""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from octavo_kernels.aot.cases import META, Case
from octavo_kernels.aot.coverage import functions_used_by, name_of
from octavo_kernels.runtime.hardware import Card, has_tma, simulate

_WARP_THREADS = 32
_TENSOR_MEMORY_COLUMNS = 512


class Target(NamedTuple):
    card: Card
    shared_bytes: int  # the most that one program may use


# Each has the SM count of the first card that its comment names.
TARGETS = {
    "sm_75": Target(Card(75, 40), 64 << 10),  # T4
    "sm_80": Target(Card(80, 108), 163 << 10),  # A100
    "sm_86": Target(Card(86, 72), 99 << 10),  # A10, RTX 3090
    "sm_89": Target(Card(89, 142), 99 << 10),  # L40S, L4, RTX 4090
    "sm_90": Target(Card(90, 132), 227 << 10),  # H100, H200
    "sm_100": Target(Card(100, 148), 227 << 10),  # B200
    "sm_120": Target(Card(120, 170), 99 << 10),  # RTX 5090, RTX PRO 6000
}


class Outcome(NamedTuple):
    """What came of compiling one variant of a kernel."""

    kernel: str
    case: str  # the first that launched it
    shared_bytes: int
    problem: str | None


class _Variant(NamedTuple):
    function: Any
    specialization: str  # in the JSON that Triton's `preload` takes
    case: str


class _AbsentDriver:
    """Answers what Triton asks of a driver before it compiles. Nothing is loaded or launched."""

    def __init__(self, card: Card) -> None:
        self._target = GPUTarget("cuda", card.capability, _WARP_THREADS)

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def find_reached(target: Target, cases: Sequence[Case]) -> set[str]:
    """Returns the names of the Triton functions that the cases use. Needs a process of its own."""
    return functions_used_by({variant.function for variant in _record(target, cases)})


def compile_cases(target: Target, cases: Sequence[Case], jobs: int) -> list[Outcome]:
    """Compiles each variant that the cases launch. Needs a process of its own."""
    variants = _record(target, cases)
    with ThreadPoolExecutor(jobs) as threads:
        return list(threads.map(lambda variant: _compile(target, variant), variants))


def use_absent_card(card: Card) -> None:
    """Makes this process choose and compile kernels for a card that it does not have."""
    simulate(card)
    triton.runtime.driver.set_active(_AbsentDriver(card))


def _record(target: Target, cases: Sequence[Case]) -> list[_Variant]:
    use_absent_card(target.card)
    variants: dict[str, _Variant] = {}

    def skip_launch(fn: Any, compile: dict[str, Any], **_: object) -> bool:
        specialization = compile["specialization_data"]
        variants.setdefault(specialization, _Variant(fn.jit_function, specialization, case.name))
        return True

    # PyTorch's FP8 matmul refuses meta tensors, and has nothing for us to compile.
    with triton.knobs.runtime.scope(), patch("torch._scaled_mm"):
        triton.knobs.runtime.jit_cache_hook = skip_launch
        for case in cases:
            case.launch()
    return list(variants.values())


def _compile(target: Target, variant: _Variant) -> Outcome:
    name = name_of(variant.function)
    try:
        metadata = variant.function.preload(variant.specialization).metadata
    except Exception as error:  # Triton's front end, its passes and ptxas each raise their own.
        return Outcome(name, variant.case, 0, f"it does not compile: {error}")
    return Outcome(name, variant.case, metadata.shared, _find_problem(target, variant, metadata))


def _find_problem(target: Target, variant: _Variant, metadata: Any) -> str | None:
    if metadata.shared > target.shared_bytes:
        return f"it needs {metadata.shared} bytes of shared memory, of {target.shared_bytes}"
    if (columns := metadata.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
        return f"it needs {columns} columns of tensor memory, of {_TENSOR_MEMORY_COLUMNS}"
    types = json.loads(variant.specialization)["signature"].values()
    if not has_tma(META) and any(str(it).startswith("tensordesc") for it in types):
        return "it takes a tensor descriptor, which this card would read an element at a time"
    return None
