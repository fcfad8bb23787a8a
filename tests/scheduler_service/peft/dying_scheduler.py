"""Replaces an adapter in copies of a store, killing a process at each step in turn.

Arguments: the state folder, the adapter's folder, a capacity file, where the copies go, and
the adapter's name if it is not "a".
"""

import asyncio
import itertools
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

from octavo_api.v1.adapter_pb2 import AdapterFile
from octavo_api.v1.worker_pb2 import AdapterCapacity
from scheduler_service.peft.store.base_model import BaseModel
from scheduler_service.peft.store.library import AdapterLibrary
from scheduler_service.peft.store.owners import Ownership

EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "fcntl.flock"}


def die_at(step):
    steps = itertools.count()

    def count():
        if next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    def before_call(frame, event, function):
        if event == "c_call" and function.__name__ in ("write", "flush", "fsync"):
            count()

    sys.addaudithook(lambda event, arguments: event in EVENTS and count())
    threading.setprofile(before_call)


async def register(state, folder, capacity, adapter_name):
    async def files():
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            yield AdapterFile(name=name, data=(folder / name).read_bytes())

    library = AdapterLibrary(1 << 30, lambda: capacity)
    await library.open(BaseModel("llama", "", capacity), state_dir=state)
    library.release((await library.add(adapter_name, files(), Ownership())).adapter)
    library.close()


def main(state, folder, capacity_file, copies, name="a"):
    capacity = AdapterCapacity.FromString(capacity_file.read_bytes())
    for step in itertools.count():
        copy = shutil.copytree(state, copies / f"{step:03}")
        # Forking saves starting Python anew for each step.
        if not (child := os.fork()):
            die_at(step)
            asyncio.run(register(copy, folder, capacity, str(name)))
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            sys.exit(status)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
