"""A server whose steps a test can hold back, so that no test has to win a race."""

import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from octavo_api.runtime.process import environment
from tests.support import rigged_worker
from tests.support.programs import Program, start_scheduler
from tests.support.serving import wait_until_idle, worker_status


class RiggedWorker(Program):
    def __init__(self, model, ttl_seconds=None, **settings):
        self._controls = tempfile.TemporaryDirectory()
        self.controls = Path(self._controls.name)
        # Tests count on each step that they let through giving one token.
        values = {"model": str(model), "device": "cpu", "port": 0, "speculation": "off", **settings}
        values |= {"controls": str(self.controls), "ttl_seconds": ttl_seconds}
        launch = environment(values, is_supervised=False)
        super().__init__(sys.executable, "-P", rigged_worker.__file__, **launch)

    def break_device(self):
        (self.controls / "fail").touch()

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._controls.cleanup()


class RiggedServer:
    def __init__(self, worker, address):
        self.worker = worker
        self.address = address

    @contextmanager
    def hold(self, after_steps=0):
        """Lets the worker run so many more steps, and no others until the block ends."""
        wait_until_idle(self.address)
        first_held = worker_status(self.address).num_steps + after_steps + 1
        marker = self.worker.controls / f"hold.{first_held}"
        marker.touch()
        try:
            yield
        finally:
            marker.unlink()


@contextmanager
def start_rig(model, *scheduler_flags, **worker_settings):
    with (
        RiggedWorker(model, **worker_settings) as worker,
        start_scheduler(worker.wait_until_ready(), *scheduler_flags) as scheduler,
    ):
        yield RiggedServer(worker, scheduler.wait_until_ready())
