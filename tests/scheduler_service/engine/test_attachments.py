"""Uploading attachments to a worker, and releasing them."""

import asyncio

from octavo_api.v1.worker_pb2 import AttachRequest
from scheduler_service.engine.attachments import TENANT_PIXEL_BYTES, Attachments


class Worker:
    def __init__(self):
        self.calls, self.done = {}, []
        self.attachments = Attachments(self, 1, 20, lambda: None)

    async def Attach(self, request, **options):
        self.calls[request.attachment_id] = call = asyncio.Event()
        await call.wait()

    def send(self, number, tenant, num_pixel_bytes):
        request = AttachRequest(attachment_id=number, tenant=tenant)
        self.attachments.send(request, num_pixel_bytes, lambda _: self.done.append(number))

    async def started(self):
        for _ in range(5):
            await asyncio.sleep(0)
        return sorted(self.calls)


def test_a_tenants_images_hold_up_only_its_own_images():
    async def run():
        worker = Worker()
        for number, upload in enumerate([("a", TENANT_PIXEL_BYTES), ("a", 1), ("a", 1)], 1):
            worker.send(number, *upload)
        worker.send(4, "a", 0)
        worker.send(5, "b", 1 << 20)
        assert await worker.started() == [1, 4, 5]
        worker.attachments.release(2)
        worker.attachments.release(1)
        assert await worker.started() == [1, 3, 4, 5]
        assert worker.attachments.take_released() == [1]

    asyncio.run(run())


def test_an_upload_in_flight_is_released_at_once_and_again_when_it_ends():
    async def run():
        worker = Worker()
        worker.send(1, "a", 0)
        worker.send(2, "a", 0)
        await worker.started()
        worker.attachments.release(1)
        assert worker.attachments.take_released() == [1]
        for call in worker.calls.values():
            call.set()
        await worker.started()
        assert (worker.attachments.take_released(), worker.done) == ([1], [2])

    asyncio.run(run())
