"""How tenants share the worker's image decoders, and the images that those have decoded."""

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


def test_a_recent_image_is_decoded_again_only_for_another_tenant_or_salt(monkeypatch):
    decode, decoded = pieces._decode, []
    monkeypatch.setattr(pieces, "_decode", lambda *given: decoded.append(1) or decode(*given))
    monkeypatch.setattr(pieces, "_MAX_RECENT_BYTES", 4500)  # This is room for four.
    preprocessor = pieces.ImagePreprocessor(64)

    def read(*seeds, tenant="ab", salt=""):
        images, starts = [png(9, 9, seed) for seed in seeds], range(len(seeds))
        request = AttachRequest(tenant=tenant, cache_salt=salt, images=images, piece_starts=starts)
        decoded.clear()
        found = asyncio.run(preprocessor.read(request, CONFIG))
        return len(decoded), [piece.patches.tolist() for piece in found]

    count, (first, second) = read(1, 2)
    assert count == 2 and first != second
    assert read(2, 1) == (0, [second, first])
    assert read(1, tenant="a", salt="b") == read(1, salt="b") == (1, [first])
    assert read(1, 3)[0] == 1
    assert read(1, 2) == (1, [first, second])
