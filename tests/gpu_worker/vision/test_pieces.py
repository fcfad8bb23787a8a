"""How tenants share the worker's image decoders."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
from PIL import Image

from gpu_worker.batch.attachments import AttachmentReader
from gpu_worker.vision import pieces
from octavo_api.errors import OctavoError
from octavo_api.v1.executor_pb2 import ImageConfig
from octavo_api.v1.worker_pb2 import AttachRequest
from tests.support.vision import file_of, png

# Each image becomes one token.
CONFIG = ImageConfig(patch_size=4, merge_size=1, tile_size=4)
VISION = SimpleNamespace(images=CONFIG, mrope_axes=(), is_loaded=True)
SPEC = SimpleNamespace(vocab_size=8, hidden_size=8, vision=VISION)


def test_large_images_take_turns_hold_up_no_one_else_and_stop_when_abandoned(monkeypatch):
    large, started, may_end = file_of(Image.new("1", (5700, 5700))), [], threading.Event()
    decode = pieces._decode

    def hold_large(file, *others):
        if file.size != (5700, 5700):
            return decode(file, *others)
        started.append(file)
        assert may_end.wait(60)
        return []

    monkeypatch.setattr(pieces, "_decode", hold_large)
    reader = AttachmentReader(SPEC, 64, None, None)

    def attach(number, tenant, *images):
        starts = range(len(images))
        request = AttachRequest(
            attachment_id=number, tenant=tenant, images=images, piece_starts=starts
        )
        return asyncio.create_task(reader.read(request))

    async def run():
        flood = [attach(number, "flood", large, large) for number in range(4)]
        async with asyncio.timeout(60):
            while not started:
                await asyncio.sleep(0.01)
            assert len((await attach(4, "neighbour", png(9, 9))).pieces) == 1
            assert not (await attach(5, "flood")).pieces
            reader.release(0, range(4))
            for request in flood:
                with pytest.raises(OctavoError, match="released"):
                    await request
            may_end.set()
            await attach(6, "flood", png(9, 9))

    try:
        asyncio.run(run())
    finally:
        may_end.set()
    assert len(started) == 1
