import asyncio

from octavo.client.transport.multiplex_call import MultiplexCall
from octavo_api.v1.request_pb2 import GenerateRequest, Prompt


class SlowCall:
    """A gRPC call that answers nothing, and whose writes wait until they are read."""

    def __init__(self):
        self.written = asyncio.Queue()

    async def write(self, message):
        self.written.put_nowait(message)
        await self.written.join()

    async def __aiter__(self):
        yield await asyncio.Future()

    def cancel(self):
        pass


def test_requests_that_end_before_their_turn_are_never_sent():
    async def run():
        call = MultiplexCall(wire := SlowCall())
        request = GenerateRequest(prompt=Prompt(text="a" * (1 << 20)))
        *abandoned, last = (call.start(request, lambda outcome: None) for _ in range(10))
        first = await wire.written.get()
        for tag in abandoned:
            call.end(tag, cancels=True)
        wire.written.task_done()
        second = await wire.written.get()
        wire.written.task_done()
        third = await wire.written.get()
        await call.close()
        assert [it.tag for it in (*first.starts, *second.starts)] == [abandoned[0], last]
        assert abandoned[0] in third.cancel_tags and not third.starts

    asyncio.run(run())
