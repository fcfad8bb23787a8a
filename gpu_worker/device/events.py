"""Marks points in the device's stream of work, so that the host can wait for them or time them."""

import time

import torch


class DeviceEvent:
    """Records a CUDA event as it is made. A CPU runs work at once, so there it notes the time."""

    def __init__(self, device: torch.device) -> None:
        self._seconds = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def wait(self) -> None:
        """Block until the device has done all the work that was queued before this event."""
        if self._event:
            self._event.synchronize()

    def wait_since(self, earlier: "DeviceEvent") -> float:
        """Wait for this event, and return the seconds between the earlier one and it."""
        if self._event is None or earlier._event is None:
            return self._seconds - earlier._seconds
        self.wait()
        return float(earlier._event.elapsed_time(self._event)) / 1000
