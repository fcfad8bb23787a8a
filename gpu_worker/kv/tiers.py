"""Sets up KV offloading from the settings: the host pools, their mover and the connector."""

import logging
import pkgutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from torch import Tensor

from gpu_worker.kv.connector import ConnectorFactory, GroupLayout, KvConnector, KvLayout
from gpu_worker.kv.folder_store import FolderStore
from gpu_worker.kv.host_growth import RESERVED_SHARE, HostGrowth
from gpu_worker.kv.host_pool import allocate_host_pools, growing_host_pools
from gpu_worker.kv.mover import Mover
from octavo_api.runtime.process import StartupError
from octavo_api.runtime.resources import memory_limit
from octavo_api.settings.kv import KvPoolSettings

_DEFAULT_HOST_BYTES = 1 << 30
_DEFAULT_GPU_HOST_FRACTION = 0.4

logger = logging.getLogger(__name__)


class TierPlan:
    """This is made before the model loads, so that bad settings are refused at once."""

    def __init__(self, settings: KvPoolSettings) -> None:
        self._flag = "--kv-store-dir" if settings.kv_store_dir else "--kv-connector"
        self._factory = _choose_factory(settings)
        needs_host = bool(self._factory) or settings.role != "both"
        if needs_host and settings.kv_host_bytes == 0:
            flag = self._flag if self._factory else f"--role {settings.role}"
            raise StartupError(f"{flag} needs a host pool, and --kv-host-bytes is 0")
        self.host_bytes = settings.kv_host_bytes or (_DEFAULT_HOST_BYTES if needs_host else 0)
        self._fraction = settings.kv_host_fraction
        self._max_grown_bytes = self._max_shared_bytes = 0
        self._has_fixed_size = needs_host or settings.kv_host_bytes is not None
        if self._fraction and self._has_fixed_size:
            raise StartupError(
                "--kv-host-fraction does not combine with --kv-host-bytes, a connector or a role, "
                "whose host pool has a fixed size"
            )

    def allow_growth(self, is_gpu: bool, num_workers: int, budgeted_bytes: int) -> None:
        """Lets a pool of no fixed size grow on demand. `num_workers` share the host's memory.

        The pool never shrinks, so it leaves room for all that the worker has budgeted. That
        includes the adapter cache at its full size, which is also allocated on demand.
        """
        default = _DEFAULT_GPU_HOST_FRACTION * (is_gpu and not self._has_fixed_size)
        fraction = default if self._fraction is None else self._fraction
        own_bytes = memory_limit()[0] // num_workers
        spare_bytes = int((1 - RESERVED_SHARE) * own_bytes) - budgeted_bytes
        self._max_shared_bytes = int(fraction * own_bytes)
        self._max_grown_bytes = max(min(self._max_shared_bytes, spare_bytes), 0)
        if fraction and not self._max_grown_bytes:
            logger.info("KV host pool: none, because the host has no memory to spare")

    def make_mover(
        self,
        device_pools: Sequence[Tensor],
        whole_pools: Sequence[Tensor],
        adapter_bytes: Callable[[], int],
    ) -> Mover | None:
        """`whole_pools` are shaped as they would be with one rank."""
        if max_bytes := self._max_grown_bytes:
            logger.info("KV host pool: grows on demand to %.2f GiB", max_bytes / 2**30)
            pools = growing_host_pools(device_pools, max_bytes)
            return Mover(pools, HostGrowth(pools, self._max_shared_bytes, adapter_bytes))
        if not self.host_bytes:
            return None
        pools = allocate_host_pools(device_pools, self.host_bytes, whole_pools)
        mover = Mover(pools)
        num_blocks = sum(pool.num_blocks for pool in pools)
        logger.info("KV host pool: %d blocks, %.2f GiB", num_blocks, mover.num_host_bytes / 2**30)
        return mover

    def connect(self, whole_pools: Sequence[Tensor]) -> KvConnector | None:
        if not self._factory:
            return None
        groups = tuple(GroupLayout(tuple(pool[0].shape), pool[0].nbytes) for pool in whole_pools)
        layout = KvLayout(str(whole_pools[0].dtype).removeprefix("torch."), groups)
        try:
            connector = self._factory(layout)
        except Exception as error:
            raise StartupError(f"{self._flag} cannot be used: {error}") from None
        if not isinstance(connector, KvConnector):
            raise StartupError(f"{self._flag} must return an object with has, load and save")
        return connector


def _choose_factory(settings: KvPoolSettings) -> ConnectorFactory | None:
    if settings.kv_store_dir and settings.kv_connector:
        raise StartupError("give --kv-store-dir or --kv-connector, not both")
    if settings.kv_store_bytes != KvPoolSettings.kv_store_bytes and not settings.kv_store_dir:
        raise StartupError("--kv-store-bytes needs --kv-store-dir")
    if settings.kv_store_dir:
        folder = Path(settings.kv_store_dir).expanduser()
        return partial(FolderStore, folder, settings.kv_store_bytes)
    if not settings.kv_connector:
        return None
    try:
        factory: ConnectorFactory = pkgutil.resolve_name(settings.kv_connector)
    except Exception as error:
        raise StartupError(
            f"--kv-connector must be MODULE:ATTRIBUTE; {settings.kv_connector} gave {error!r}"
        ) from None
    if not callable(factory):
        raise StartupError(f"--kv-connector {settings.kv_connector} is not callable")
    return factory
