"""Runs a model in this program, for batches of prompts."""

import asyncio
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from itertools import count
from numbers import Integral
from threading import Event
from typing import Any, Self, TypeVar, overload

from octavo.client.async_client import AsyncClient
from octavo.client.completion import Completion
from octavo.client.request import Options, Prompt
from octavo.client.sync_client import Client
from octavo.executor.config import ExecutorConfig, KvCacheConfig, PeftCacheConfig, SchedulerConfig
from octavo.executor.settings import launch_settings
from octavo.launcher import LocalServer
from octavo.llm.outputs import RequestOutput, request_output
from octavo.llm.params import LoRARequest, SamplingParams, client_options
from octavo_api.wire.open_bytes import TOKEN_ID_BYTES

T = TypeVar("T")
# An input is text, token ids, or a dict with one of the keys "prompt" and "prompt_token_ids".
Input = str | Sequence[int] | Mapping[str, Any]

# TensorRT-LLM's keywords, and the settings that they stand for.
_SETTINGS = {
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pp",
    "max_seq_len": "max_model_len",
    "max_num_tokens": "max_batch_tokens",
    "enable_lora": "adapters",
    "max_lora_rank": "peft_max_adapter_size",
}
# These keywords cannot change an answer.
_PASSED_OVER = ("trust_remote_code", "backend", "enable_chunked_prefill", "cuda_graph_config")
_POLL_SECONDS = 0.05


class LLM:
    """A model, with the API of `tensorrt_llm.LLM`. A request that fails raises OctavoError.

    The constructor starts a server, which runs until `shutdown` or until this object is dropped.
    It takes TensorRT-LLM's common keywords, and any setting of `octavo serve`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        kv_cache_config: KvCacheConfig | None = None,
        peft_cache_config: PeftCacheConfig | None = None,
        scheduler_config: SchedulerConfig | None = None,
        **settings: Any,
    ) -> None:
        config = ExecutorConfig(
            kv_cache_config=kv_cache_config or KvCacheConfig(),
            peft_cache_config=peft_cache_config,
            scheduler_config=scheduler_config or SchedulerConfig(),
        )
        ours = {
            _SETTINGS.get(n, n): value for n, value in settings.items() if n not in _PASSED_OVER
        }
        with ExitStack() as stack:
            self._server = server = stack.enter_context(
                LocalServer(model, **launch_settings(config, ours))
            )
            # This is for all that the LLM API lacks, such as streams, chats and embeddings.
            self.client = stack.enter_context(Client(server.socket, credentials=server.credentials))
            self._info = self.client.model_info()
            self._finalizer = weakref.finalize(self, stack.pop_all().close)
        self._request_ids = count(1)
        self._adapter_paths: dict[str, str] = {}

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        inputs: Input,
        sampling_params: SamplingParams | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
    ) -> RequestOutput: ...

    @overload
    def generate(
        self,
        inputs: Sequence[Input],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
    ) -> list[RequestOutput]: ...

    def generate(
        self,
        inputs: Any,
        sampling_params: Any = None,
        use_tqdm: bool = True,
        lora_request: Any = None,
    ) -> RequestOutput | list[RequestOutput]:
        """Returns the output for an input, or a list of them in the order of a list of inputs.

        The parameters and the adapter may each be one for all inputs, or a list with one for each.
        `use_tqdm` shows a progress bar on standard error.
        """
        if not self._finalizer.alive:
            raise RuntimeError("the LLM has been shut down")
        is_one = isinstance(inputs, str | Mapping) or (
            len(inputs) and isinstance(inputs[0], Integral)
        )
        prompts = [_prompt_of(it) for it in ([inputs] if is_one else inputs)]
        params = _for_each("sampling_params", sampling_params or SamplingParams(), len(prompts))
        adapters = _for_each("lora_request", lora_request, len(prompts))
        tokenize_words = cache(self.client.tokenize_words)
        requests: list[tuple[Prompt, Options]] = [
            (prompt, client_options(own, tokenize_words) | {"adapter": self._adapter_name(adapter)})
            for prompt, own, adapter in zip(prompts, params, adapters, strict=True)
        ]
        # Importing tqdm here keeps `import octavo` quick.
        from tqdm import tqdm

        with tqdm(total=len(requests), desc="Processed requests", disable=not use_tqdm) as bar:
            results = self._run(requests, bar.update)
        outputs = [
            request_output(next(self._request_ids), *parts)
            for parts in zip(prompts, results, params, strict=True)
        ]
        return outputs[0] if is_one else outputs

    def shutdown(self) -> None:
        """Stops the server, and frees its devices."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _adapter_name(self, request: LoRARequest | None) -> str | None:
        if request is None:
            return None
        name, path = request.lora_name, os.fspath(request.lora_path)
        if path and self._adapter_paths.get(name) != path:
            if name in self._adapter_paths:
                raise ValueError(
                    f"lora_name {name!r} already stands for {self._adapter_paths[name]}"
                )
            self.client.add_adapter(name, path)
            self._adapter_paths[name] = path
        return name

    def _run(
        self, requests: list[tuple[Prompt, Options]], on_done: Callable[[], object]
    ) -> list[Completion]:
        """Runs the requests on a thread, since the caller may have an event loop, as notebooks do.

        The first failure, or Ctrl-C, cancels the rest.
        """
        is_over = Event()
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(
                    asyncio.run, self._run_all(requests, on_done, is_over)
                ).result()
            finally:
                is_over.set()

    async def _run_all(
        self, requests: list[tuple[Prompt, Options]], on_done: Callable[[], object], is_over: Event
    ) -> list[Completion]:
        results: dict[int, Completion] = {}
        unsent = iter(enumerate(requests))
        async with (
            AsyncClient(self._server.socket, credentials=self._server.credentials) as client,
            client.multiplex() as multiplexer,
        ):

            async def send_in_turn() -> None:
                for index, (prompt, options) in unsent:
                    results[index] = await multiplexer.generate(prompt, **options)
                    on_done()

            senders = [asyncio.create_task(send_in_turn()) for _ in range(self._num_open(requests))]
            all_sent = asyncio.gather(*senders)
            try:
                while not (all_sent.done() or is_over.is_set()):
                    await asyncio.wait([all_sent], timeout=_POLL_SECONDS)
                all_sent.result()
            finally:
                for sender in senders:
                    sender.cancel()
                await asyncio.gather(all_sent, *senders, return_exceptions=True)
        return [results[index] for index in range(len(requests))]

    def _num_open(self, requests: list[tuple[Prompt, Options]]) -> int:
        """Returns how many requests to keep open: enough to fill every batch, within the limits."""
        info = self._info
        # A text has no more tokens than characters, and half the limit is left for the options.
        largest = max(
            (
                len(prompt) * (options.get("beam_width") or options["num_sequences"] or 1)
                for prompt, options in requests
            ),
            default=1,
        )
        num_fitting = info.max_open_bytes // (2 * TOKEN_ID_BYTES * max(largest, 1))
        num_wanted = 2 * info.max_batch_size * len(self._server.workers)
        return max(min(num_wanted, info.max_open_requests, num_fitting, len(requests)), 1)


def _prompt_of(given: Input) -> Prompt:
    if not isinstance(given, Mapping):
        return given
    if len(given) != 1 or not given.keys() <= {"prompt", "prompt_token_ids"}:
        raise ValueError(f"an input has just prompt or prompt_token_ids, not {list(given)}")
    prompt: Prompt = next(iter(given.values()))
    return prompt


def _for_each(name: str, value: T | Sequence[T], num_inputs: int) -> Sequence[T]:
    if not isinstance(value, Sequence):
        return [value] * num_inputs
    if len(value) != num_inputs:
        raise ValueError(f"{name} has {len(value)} items for {num_inputs} inputs")
    return value
