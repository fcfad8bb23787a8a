"""TensorRT-LLM's Executor, implemented as a client of an Octavo server."""

import copy
import os
import threading
import time
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, Self, overload

from octavo.client.sync_client import Client
from octavo.executor.config import ExecutorConfig
from octavo.executor.enums import ModelType
from octavo.executor.errors import ExecutorError
from octavo.executor.kv_events import KVCacheEvent, KVCacheEventManager
from octavo.executor.model import ModelConfig, WorldConfig, model_type_of
from octavo.executor.request import Request
from octavo.executor.result import Response
from octavo.executor.session import Session
from octavo.executor.settings import launch_settings, require_no_settings
from octavo.executor.stats import (
    IterationStats,
    KvCacheStats,
    MemoryCounters,
    RequestStatsPerIteration,
)
from octavo.launcher import LocalServer
from octavo_api.block_hash import adapter_hash, salt_hash
from octavo_api.rpc.channels import Credentials
from octavo_api.v1 import stats_pb2

# A timeout that is a number is in seconds. None waits without limit.
Timeout = timedelta | float | None


class Executor:
    """Starts a server for a Hugging Face id or folder, and runs requests on it.

    `settings` are those of `octavo serve`, such as `device="cpu"`. If `model_type` is given, it
    must match the model. Threads may share an Executor.
    """

    address: str
    model_type: ModelType
    model_config: ModelConfig
    world_config: WorldConfig

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        model_type: ModelType | None = None,
        executor_config: ExecutorConfig | None = None,
        **settings: Any,
    ) -> None:
        wanted = None if model_type is None else ModelType(model_type)
        config = executor_config or ExecutorConfig()
        with ExitStack() as stack:
            server = stack.enter_context(
                LocalServer(model_path, **launch_settings(config, settings))
            )
            self._open(server.socket, config, "", stack, server.credentials)
            self.address = server.address
        if wanted not in (None, self.model_type):
            self.shutdown()
            raise ExecutorError.invalid("model_type", f"this model's is {self.model_type.name}")

    @classmethod
    def connect(
        cls,
        address: str,
        executor_config: ExecutorConfig | None = None,
        tenant: str = "",
        credentials: Credentials | None = None,
    ) -> Self:
        """Returns an Executor for a running server. A config that would change it is refused."""
        config = executor_config or ExecutorConfig()
        require_no_settings(config)
        executor = cls.__new__(cls)
        with ExitStack() as stack:
            executor._open(address, config, tenant, stack, credentials)
        return executor

    def _open(
        self,
        address: str,
        config: ExecutorConfig,
        tenant: str,
        stack: ExitStack,
        credentials: Credentials | None = None,
    ) -> None:
        self.address = address
        self._client = stack.enter_context(Client(address, tenant=tenant, credentials=credentials))
        self._session = Session(self._client, copy.copy(config), tenant)
        stack.callback(self._session.close)
        self._request_table = self._session.request_table
        self.model_type = model_type_of(self._session.info)
        self.model_config = ModelConfig.from_info(self._session.info)
        self.world_config = WorldConfig.from_info(self._session.info)
        self._tenant = tenant
        self._kv_events = None
        if size := config.kv_cache_config.event_buffer_max_size:
            batches = self._client.kv_events()
            self._kv_events = KVCacheEventManager(batches, size, self.model_config.max_seq_len)
        self._stats_lock = threading.Lock()
        self._stats_cursors = {"iterations": 0, "requests": 0}
        # Scripts for TensorRT-LLM rely on its destructor, and seldom shut down.
        self._close = weakref.finalize(self, stack.pop_all().close)

    def enqueue_request(self, request: Request) -> int:
        """Sends a request, and returns the id under which its responses arrive."""
        return self._session.enqueue([request])[0]

    def enqueue_requests(self, requests: Iterable[Request]) -> list[int]:
        """Sends the requests, and returns their ids. If this raises, none was sent."""
        return self._session.enqueue(list(requests))

    @overload
    def await_responses(
        self, id: int | Timeout = None, timeout: Timeout = None
    ) -> list[Response]: ...

    @overload
    def await_responses(
        self, id: Iterable[int], timeout: Timeout = None
    ) -> list[list[Response]]: ...

    @overload
    def await_responses(
        self, *, ids: Iterable[int], timeout: Timeout = None
    ) -> list[list[Response]]: ...

    def await_responses(
        self,
        id: int | Iterable[int] | Timeout = None,
        timeout: Timeout = None,
        *,
        ids: Iterable[int] | None = None,
    ) -> list[Response] | list[list[Response]]:
        """Waits for responses, and takes all that are ready.

        With no id it returns those of any request, with one id those of that request, and with
        several ids a list for each. On a timeout the list is empty. A timeout that is the only
        argument must be a timedelta or a float, because an int is read as an id.
        """
        target = id if ids is None else ids
        if isinstance(target, timedelta | float):
            target, timeout = None, target
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        seconds = seconds and min(seconds, threading.TIMEOUT_MAX / 2)
        if target is None:
            return self._request_table.take_all(seconds)
        if not isinstance(target, Iterable):
            return self._request_table.take(target, seconds)
        start = time.monotonic()
        return [
            self._request_table.take(each, seconds and max(start + seconds - time.monotonic(), 0))
            for each in target
        ]

    def get_num_responses_ready(self, id: int | None = None) -> int:
        """Returns how many responses can be taken now, for one request or for all."""
        return self._request_table.count_ready(id)

    def cancel_request(self, id: int) -> None:
        """Asks the server to cancel a request, without waiting.

        Unless the request ends first, its last result has the finish reason CANCELLED.
        """
        self._session.cancel(id)

    def can_enqueue_requests(self) -> bool:
        """Returns False after shutdown, or once the server is lost."""
        return self._request_table.failure is None

    def get_latest_iteration_stats(self) -> list[IterationStats]:
        """Returns the stats of the steps since the last call that the server still has."""
        steps = self._new_steps("iterations")
        return [IterationStats.from_proto(step, self.model_config.max_seq_len) for step in steps]

    def get_latest_request_stats(self) -> list[RequestStatsPerIteration]:
        """Returns the stats of this Executor's requests in each step since the last call."""
        prefix = self._session.name_prefix
        steps = (
            RequestStatsPerIteration.from_proto(s, prefix) for s in self._new_steps("requests")
        )
        return [step for step in steps if step.request_stats]

    def get_memory_counters(self) -> MemoryCounters:
        """Returns the memory that the workers hold, summed over all of them."""
        self._request_table.require_alive()
        workers = [worker.memory for worker in self._client.status().workers]
        return MemoryCounters(
            gpu=sum(memory.gpu_bytes for memory in workers),
            cpu=sum(memory.cpu_bytes for memory in workers),
            pinned=sum(memory.pinned_bytes for memory in workers),
        )

    def get_kv_cache_stats(self) -> KvCacheStats:
        """Returns the current stats of the KV cache, summed over all workers."""
        self._request_table.require_alive()
        workers = [worker.kv_cache for worker in self._client.status().workers]
        return KvCacheStats.from_protos(workers, self.model_config.max_seq_len)

    def get_kv_cache_event_manager(self) -> KVCacheEventManager | None:
        """Returns the event manager, or None if the config has no `event_buffer_max_size`."""
        return self._kv_events

    def get_latest_kv_cache_events(self, timeout: Timeout = 0.0) -> list[KVCacheEvent]:
        """Returns the events since the last call, after waiting up to `timeout` for the first."""
        if self._kv_events is None:
            option = "kv_cache_config.event_buffer_max_size"
            raise ExecutorError.invalid(option, "must be above 0 for events to be kept")
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        return self._kv_events.get_latest_events(seconds and seconds * 1000)

    def get_root_hash(self, cache_salt: str | int | None = None, adapter_digest: str = "") -> int:
        """Returns the parent hash of a prompt's first block, unless that block is public."""
        root = adapter_hash(self._session.info.root_hash, adapter_digest)
        salt = "" if cache_salt is None else str(cache_salt)
        return int.from_bytes(salt_hash(root, self._tenant, salt))

    def unpin_blocks(self, pin_id: int) -> bool:
        """Releases the KV blocks that a request pinned, and returns whether the pin still held."""
        self._request_table.require_alive()
        return self._client.unpin(pin_id)

    def reset_reuse_state(self) -> None:
        """Empties the server's prefix caches and ends its pins, for all of its clients."""
        self._request_table.require_alive()
        self._client.reset_prefix_cache()

    def shutdown(self) -> None:
        """Fails the open requests, and stops the server if this Executor started it.

        Responses that have arrived can still be taken.
        """
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _new_steps(self, cursor: str) -> list[stats_pb2.IterationStats]:
        self._request_table.require_alive()
        with self._stats_lock:
            steps = self._client.stats(self._stats_cursors[cursor])
            if steps:
                self._stats_cursors[cursor] = steps[-1].iteration
            return steps
