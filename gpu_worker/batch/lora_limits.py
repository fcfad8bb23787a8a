"""The sizes of the adapter caches."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from octavo_api.adapter_pages import padded
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import AdapterSettings
from octavo_api.v1.worker_pb2 import AdapterModule, LentPages

_DEFAULT_HOST_SHARE = 0.25
# Each slot has a page table long enough for an adapter that fills the cache.
_MAX_DEFAULT_PAGES = 1 << 15

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdapterLimits:
    max_rank: int
    page_elements: int
    num_device_slots: int
    num_device_pages: int = 1
    num_host_pages: int = 1
    lent: LentPages | None = None


def least_limits(
    settings: AdapterSettings, modules: Sequence[AdapterModule], num_layers: int
) -> AdapterLimits:
    """Choose the page size: one layer of an adapter of the optimal rank, or the longest vector.

    A layer counts only one expert, or an adapter with no experts would leave its pages mostly
    empty.
    """
    longest = max(max(m.num_inputs, m.num_outputs) for m in modules)
    per_layer = sum(map(_rank_one_elements, _in_layers(modules))) // num_layers
    elements = padded(max(per_layer * settings.peft_optimal_adapter_size, longest))
    return AdapterLimits(settings.peft_max_adapter_size, elements, settings.max_device_adapters)


def sized_limits(
    settings: AdapterSettings,
    modules: Sequence[AdapterModule],
    least: AdapterLimits,
    element_bytes: int,
    free_device_bytes: int,
    free_host_bytes: int,
) -> AdapterLimits:
    page_bytes = least.page_elements * element_bytes

    def count_pages(tier: str, module_layers: int, num_bytes: float, free_bytes: int) -> int:
        if module_layers:
            sizes = (_rank_one_elements(m) * (m.num_experts or 1) for m in _in_layers(modules))
            num_bytes = module_layers * max(sizes) * element_bytes
        if num_bytes > free_bytes:
            raise StartupError(
                f"the adapter {tier} cache does not fit: it is set to {num_bytes / 2**30:.1f} GiB, "
                f"and {max(free_bytes, 0) / 2**30:.1f} GiB are free"
            )
        return max(int(-(-num_bytes // page_bytes)), 1)

    most_bytes = _MAX_DEFAULT_PAGES * page_bytes
    device_bytes = min(settings.peft_device_cache_percent * free_device_bytes, most_bytes)
    host_bytes = settings.peft_host_cache_size or min(
        _DEFAULT_HOST_SHARE * free_host_bytes, 4 * most_bytes
    )
    device_pages = count_pages(
        "device", settings.peft_num_device_module_layer, device_bytes, free_device_bytes
    )
    host_pages = count_pages(
        "host", settings.peft_num_host_module_layer, host_bytes, free_host_bytes
    )
    logger.info(
        "adapter caches: %.2f GiB on the device, up to %.2f GiB on the host",
        device_pages * page_bytes / 2**30,
        host_pages * page_bytes / 2**30,
    )
    return replace(
        least,
        num_device_slots=min(least.num_device_slots, device_pages),
        num_device_pages=device_pages,
        num_host_pages=host_pages,
    )


def _in_layers(modules: Sequence[AdapterModule]) -> list[AdapterModule]:
    return [it for it in modules if not (it.is_embedding or it.is_head or it.is_norm)]


def _rank_one_elements(module: AdapterModule) -> int:
    return padded(module.num_inputs) + padded(module.num_outputs)
