"""A launched step, and the wait for its result."""

import time

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.options.outputs import StepOutputs
from octavo_api.columns import ROW_FAILED, ROW_STUCK, pack_floats, pack_ints
from octavo_api.v1 import worker_pb2


class Stamp:
    """A moment in the device's stream of work."""

    def __init__(self, device: torch.device) -> None:
        self._seconds = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def wait_since(self, earlier: "Stamp") -> float:
        """Blocks until the device gets here, and returns the seconds since the earlier stamp."""
        if self._event is None or earlier._event is None:
            return self._seconds - earlier._seconds
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000


class LaunchedStep:
    def __init__(
        self,
        number: int,
        epochs: NDArray[np.int32],
        outcome: Tensor,
        started: Stamp,
        outputs: StepOutputs | None,
    ) -> None:
        """`outcome` is what `advance_sequences` returned. It is copied before a step reuses it."""
        self._number = number
        self._epochs = epochs
        self._outcome = outcome[: len(epochs)].to("cpu", non_blocking=True)
        self._outputs = outputs
        self._token_ids: list[int] | None = None
        self._started = started
        self._ended = Stamp(outcome.device)

    def token_id(self, row: int) -> int:
        """Blocks until the step has finished."""
        if self._token_ids is None:
            self._ended.wait_since(self._started)
            self._token_ids = self._outcome[:, 2].tolist()
        return self._token_ids[row]

    def result(self) -> worker_pb2.StepResponse:
        busy_seconds = self._ended.wait_since(self._started)
        num_computed, num_new, token_ids, logprob_bits = self._outcome.numpy().T
        logprobs = logprob_bits.view(np.float32)
        num_new = np.where(np.isnan(logprobs), ROW_FAILED, num_new)
        num_new[logprobs == np.inf] = ROW_STUCK
        response = worker_pb2.StepResponse(
            step_number=self._number,
            epochs=pack_ints(self._epochs),
            num_computed_tokens=pack_ints(num_computed),
            num_new_tokens=pack_ints(num_new),
            token_ids=pack_ints(token_ids[num_new > 0]),
            logprobs=pack_floats(logprobs[num_new > 0]),
            busy_seconds=busy_seconds,
        )
        if self._outputs:
            self._outputs.write(response)
            self._outputs = None  # A slot may keep this step for its token.
        return response
