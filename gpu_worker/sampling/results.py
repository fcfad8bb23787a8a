"""A launched step, and the wait for its result."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.sampling.outputs import StepOutputs
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import ROW_FAILED, ROW_STUCK, pack_floats, pack_ints


class Stamp:
    """A moment in the device's stream of work."""

    def __init__(self, device: torch.device) -> None:
        self._seconds = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def wait(self) -> None:
        """Blocks until the device gets here."""
        if self._event:
            self._event.synchronize()

    def wait_since(self, earlier: "Stamp") -> float:
        """Waits, and returns the seconds since the earlier stamp."""
        if self._event is None or earlier._event is None:
            return self._seconds - earlier._seconds
        self.wait()
        return float(earlier._event.elapsed_time(self._event)) / 1000


class Drafted(NamedTuple):
    counts: NDArray[np.int32]  # by sequence
    # Is told how many of each sequence's drafts were accepted, before the scheduler is.
    settle: Callable[[NDArray[np.int32]], None]


class LaunchedStep:
    def __init__(
        self,
        number: int,
        epochs: NDArray[np.int32],
        outcome: Tensor,
        started: Stamp,
        outputs: StepOutputs | None,
        drafted: Drafted | None,
    ) -> None:
        """`outcome` is what `advance_sequences` returned. It is copied before a step reuses it."""
        self._number = number
        self._epochs = epochs
        self._drafted = drafted
        # Each row's sequence.
        self._owners = np.arange(len(epochs)).repeat(drafted.counts + 1 if drafted else 1)
        self._outcome = outcome[: len(self._owners)].to("cpu", non_blocking=True)
        self._outputs = outputs
        self._token_ids: dict[int, list[int]] | None = None
        self._started = started
        self._ended = Stamp(outcome.device)

    def token_ids(self, row: int) -> list[int]:
        """What the row's sequence gained. Blocks until the step has finished."""
        if self._token_ids is None:
            self._ended.wait()
            self._token_ids = {}
            for owner, (_, yields, token_id, _) in zip(
                self._owners.tolist(), self._outcome.tolist(), strict=True
            ):
                if yields:
                    self._token_ids.setdefault(owner, []).append(token_id)
        return self._token_ids[int(self._owners[row])]

    def result(self) -> worker_pb2.StepResponse:
        busy_seconds = self._ended.wait_since(self._started)
        num_computed, yields, token_ids, logprob_bits = self._outcome.numpy().T
        logprobs = logprob_bits.view(np.float32)
        is_kept = (yields > 0) & np.isfinite(logprobs)
        response = worker_pb2.StepResponse(
            step_number=self._number,
            epochs=pack_ints(self._epochs),
            token_ids=pack_ints(token_ids[is_kept]),
            logprobs=pack_floats(logprobs[is_kept]),
            busy_seconds=busy_seconds,
        )
        num_new = yields
        if drafted := self._drafted:
            roots = np.flatnonzero(np.diff(self._owners, prepend=-1))
            num_new = np.add.reduceat(yields, roots)
            num_accepted = (num_new - yields[roots]).astype(np.int32)
            num_computed, logprobs = num_computed[roots] + num_accepted, logprobs[roots]
            response.num_drafts = pack_ints(drafted.counts)
            drafted.settle(num_accepted)
        num_new = np.where(np.isnan(logprobs), ROW_FAILED, num_new)
        num_new[logprobs == np.inf] = ROW_STUCK
        response.num_computed_tokens = pack_ints(num_computed)
        response.num_new_tokens = pack_ints(num_new)
        if self._outputs:
            self._outputs.write(response, self._owners, yields > 0)
            self._outputs = None  # A slot may keep this step for its token.
        return response
