"""Holds adapter "a", starts an upload, prints a line, and waits to be killed.

Arguments: the state folder and a capacity file.
"""

import asyncio
import sys
from pathlib import Path

from octavo_api.v1.adapter_pb2 import AdapterFile
from octavo_api.v1.worker_pb2 import AdapterCapacity
from scheduler_service.peft.store.base_model import BaseModel
from scheduler_service.peft.store.library import AdapterLibrary
from scheduler_service.peft.store.owners import Ownership


async def main(state, capacity_file):
    async def stalling():
        yield AdapterFile(name="adapter_model.safetensors", data=bytes(100))
        print("busy", flush=True)
        await asyncio.Future()

    capacity = AdapterCapacity.FromString(capacity_file.read_bytes())
    library = AdapterLibrary(1 << 30, lambda: capacity)
    await library.open(BaseModel("llama", "", capacity), state_dir=state)
    await library.acquire("a")
    await library.add("b", stalling(), Ownership())


if __name__ == "__main__":
    asyncio.run(main(*map(Path, sys.argv[1:])))
