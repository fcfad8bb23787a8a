"""A worker with no model. It speaks the real protocol, for plain sampling without adapters."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import grpc
import numpy as np

from octavo_api.rpc.listener import Listener
from octavo_api.rpc.transport import WORKER_PROTOCOL_VERSION
from octavo_api.v1 import executor_pb2, kv_pb2
from octavo_api.v1 import worker_pb2 as pb
from octavo_api.wire.columns import pack_floats, pack_ints, unpack_ints
from octavo_api.wire.limits import MAX_PIPELINE_DEPTH, MAX_STEP_BYTES

VOCAB_SIZE = 32000
TOKENS_PER_BLOCK = 16
_TTL_SECONDS = 10.0
_MAX_MODEL_LEN = 8192
_CHUNK_BYTES = 1 << 20

Context = grpc.aio.ServicerContext[Any, Any]


def next_token(last: Any, length: Any, seed: Any) -> Any:
    """Derives a token from the last, so that a lost or repeated one changes all that follow."""
    return (31 * last + 7 * length + seed) % VOCAB_SIZE


def describe(num_blocks: int = 4096, max_batch_size: int = 256) -> pb.GetInfoResponse:
    return pb.GetInfoResponse(
        protocol_version=WORKER_PROTOCOL_VERSION,
        model="simulated",
        architecture="Simulated",
        model_digest=b"simulated",
        dtype="float32",
        device_name="Simulated",
        vocab_size=VOCAB_SIZE,
        max_model_len=min(_MAX_MODEL_LEN, num_blocks * TOKENS_PER_BLOCK),
        max_batch_size=max_batch_size,
        max_batch_tokens=8192,
        tokens_per_block=TOKENS_PER_BLOCK,
        cache_groups=[kv_pb2.CacheGroup(layers=[0], num_blocks=num_blocks)],
        model_config=executor_pb2.ModelConfig(vocab_size_padded=VOCAB_SIZE),
    )


class SimulatedBatch:
    """Keeps each slot's sequence, and answers a step with tokens from `next_token`."""

    def __init__(self, max_batch_size: int) -> None:
        self._slots = np.zeros((5, max_batch_size), np.int64)

    def run(self, step: pb.StepRequest, seconds: float = 0.0) -> pb.StepResponse:
        for new in step.new_sequences:
            tokens, seed = unpack_ints(new.token_ids), new.seed % VOCAB_SIZE * (new.temperature > 0)
            state = new.epoch, len(tokens), new.num_computed_tokens, tokens[-1], seed
            self._slots[:, new.slot] = state
        slots = unpack_ints(step.slots)
        epochs, lengths, computed, last, seeds = self._slots[:, slots]
        computed = np.minimum(computed + unpack_ints(step.num_tokens), lengths)
        yields = computed == lengths
        last = np.where(yields, next_token(last, lengths, seeds), last)
        self._slots[1:4, slots] = lengths + yields, computed, last
        return pb.StepResponse(
            step_number=step.step_number,
            epochs=pack_ints(epochs),
            num_computed_tokens=pack_ints(computed),
            num_new_tokens=pack_ints(yields),
            token_ids=pack_ints(last[yields]),
            logprobs=pack_floats(np.zeros(yields.sum())),
            busy_seconds=seconds,
        )


class SimulatedWorker:
    """Serves the Worker service. Unless `seconds_for` is replaced, steps take equally long."""

    def __init__(
        self,
        info: pb.GetInfoResponse,
        step_seconds: float = 0.01,
        tokenizer_files: Mapping[str, bytes] | None = None,
    ) -> None:
        self.info = info
        self.num_leases = self.num_steps = self.num_tokens = 0
        self._tokenizer_files = tokenizer_files or {}
        # This gives the time of a step from its number of rows.
        self.seconds_for: Callable[[int], float] = lambda num_rows: step_seconds
        self._step_seconds = step_seconds
        self._token = time.time_ns()
        self._expires_at = 0.0
        self._batch = SimulatedBatch(info.max_batch_size)
        self._listener = Listener("octavo_api.v1.Worker", "127.0.0.1", 0, MAX_STEP_BYTES, {})
        self.address = self._listener.address

    async def start(self) -> None:
        def encode(message: Any) -> Any:
            return message.SerializeToString()

        unary = grpc.unary_unary_rpc_method_handler
        handlers = {
            "GetInfo": unary(self._get_info, None, encode),
            "ReadTokenizer": grpc.unary_stream_rpc_method_handler(
                self._read_tokenizer, None, encode
            ),
            "Lease": unary(self._lease, None, encode),
            "Step": grpc.stream_stream_rpc_method_handler(
                self._run_steps, pb.StepRequest.FromString, encode
            ),
        }
        service = grpc.method_handlers_generic_handler("octavo_api.v1.Worker", handlers)
        self._listener.server.add_generic_rpc_handlers([service])
        await self._listener.start()

    async def stop(self) -> None:
        await self._listener.server.stop(None)

    async def _get_info(self, request: bytes, context: Context) -> pb.GetInfoResponse:
        return self.info

    async def _read_tokenizer(self, request: bytes, context: Context) -> None:
        for name, data in self._tokenizer_files.items():
            for start in range(0, len(data), _CHUNK_BYTES):
                chunk = data[start : start + _CHUNK_BYTES]
                await context.write(pb.ReadTokenizerResponse(name=name, data=chunk))

    async def _lease(self, request: bytes, context: Context) -> pb.LeaseResponse:
        if time.monotonic() < self._expires_at:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the worker is leased")
        self.num_leases += 1
        self._token, self._expires_at = self._token + 1, time.monotonic() + _TTL_SECONDS
        return pb.LeaseResponse(fencing_token=self._token, ttl_seconds=_TTL_SECONDS)

    async def _run_steps(self, steps: AsyncIterator[pb.StepRequest], context: Context) -> None:
        token = 0
        # A result's due time is fixed as its step arrives, so this process's delays do not add up.
        results: asyncio.Queue[tuple[float, pb.StepResponse]] = asyncio.Queue(MAX_PIPELINE_DEPTH)

        async def answer() -> None:
            while True:
                due, response = await results.get()
                await asyncio.sleep(due - time.monotonic())
                self.num_steps += 1
                self.num_tokens += len(unpack_ints(response.token_ids))
                await context.write(response)

        writer, due = asyncio.create_task(answer()), 0.0
        try:
            async for step in steps:
                if (token := step.fencing_token) != self._token:
                    await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the lease has ended")
                self._expires_at = time.monotonic() + _TTL_SECONDS
                if step.slots:
                    seconds = self.seconds_for(len(unpack_ints(step.slots)))
                    due = max(due, time.monotonic()) + seconds
                    await results.put((due, self._batch.run(step, self._step_seconds)))
        finally:
            _ = writer.cancel() or writer.exception()
            if token == self._token:
                self._expires_at = 0.0
