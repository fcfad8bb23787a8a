"""Waits for a launched step, and turns the sampler's outcome into the step's result."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from gpu_worker.batch.rows import Ints
from gpu_worker.device.events import DeviceEvent
from gpu_worker.sampling.outputs import StepOutputs
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import ROW_FAILED, ROW_STUCK, pack_floats, pack_ints


class LaunchedStep:
    def __init__(
        self,
        number: int,
        epochs: Ints,
        outcome: Tensor,
        started: DeviceEvent,
        outputs: StepOutputs | None,
        num_drafts: Ints | None,
        settle: Callable[[Ints], None] | None,
    ) -> None:
        """Queue the copy of the sampler's outcome to the host, ahead of any step that reuses it.

        `num_drafts` has a count for each sequence. `settle` is told how many of them were
        accepted, before the scheduler is.
        """
        self._number = number
        self._epochs = epochs
        self._num_drafts = num_drafts
        self._settle = settle
        # Each draft is a row of its own, so this maps rows to their sequences.
        self._owners = np.arange(len(epochs)).repeat(1 if num_drafts is None else num_drafts + 1)
        self._outcome = outcome[: len(self._owners)].to("cpu", non_blocking=True)
        self._outputs = outputs
        self._token_ids: dict[int, list[int]] | None = None
        self._started = started
        self._ended = DeviceEvent(outcome.device)

    def token_ids(self, row: int) -> list[int]:
        """Wait for the step, and return the tokens that the row's sequence gained."""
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
        if self._num_drafts is not None:
            roots = np.flatnonzero(np.diff(self._owners, prepend=-1))
            num_new = np.add.reduceat(yields, roots)
            num_accepted = (num_new - yields[roots]).astype(np.int32)
            num_computed, logprobs = num_computed[roots] + num_accepted, logprobs[roots]
            response.num_drafts = pack_ints(self._num_drafts)
            if self._settle:
                self._settle(num_accepted)
        num_new = np.where(np.isnan(logprobs), ROW_FAILED, num_new)
        num_new[logprobs == np.inf] = ROW_STUCK
        response.num_computed_tokens = pack_ints(num_computed)
        response.num_new_tokens = pack_ints(num_new)
        if self._outputs:
            self._outputs.write(response, self._owners, yields > 0)
            # A slot may keep this step to read its token, and must not keep the outputs alive.
            self._outputs = None
        return response
