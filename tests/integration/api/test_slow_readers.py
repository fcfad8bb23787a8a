"""A reader that falls behind loses nothing and holds up nobody."""

from contextlib import ExitStack

import grpc

from octavo import Completion
from octavo.client.request import build_request
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from tests.support.neighbour import assert_same_output
from tests.support.serving import generate_all, wait_for, wait_until_idle

PROMPT = [11, 12, 13]
# Drafts would make fewer and larger responses, of which more tokens fit a window.
OPTIONS = {"max_tokens": 1000, "ignore_eos": True, "logprobs": True, "max_draft_tokens": 0}
# With the usual window, gRPC itself would buffer the whole output for the reader.
SMALL_WINDOW = [
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 256),
    ("grpc.enable_http_proxy", 0),
]


def test_a_paused_reader_gets_every_token_and_the_others_finish(plain_server, plain_client):
    address, request = plain_server.address, build_request(PROMPT, OPTIONS, "")
    with ExitStack() as stack:
        stub = ExecutorStub(stack.enter_context(grpc.insecure_channel(address, SMALL_WINDOW)))
        paused, never_read = stub.GenerateStream(request), stub.GenerateStream(request)
        first = next(paused)

        others = generate_all(address, [PROMPT] * 18, **OPTIONS)
        for completion in others:
            assert len(completion.token_ids) == 1000
            assert_same_output(completion, others[0])

        def holds_no_block():
            worker = plain_client.status().workers[0]
            return worker.num_free_blocks == worker.num_blocks

        wait_for(holds_no_block, "the unread requests to give up their blocks")
        wait_for(lambda: plain_client.status().num_open_requests == 2, "two unread requests")

        pieces = [piece for response in (first, *paused) for piece in Completion.split(response)]
        assert_same_output(Completion.join(pieces), others[0])
        # What waited was kept as one response, and not as a queue of them.
        assert max(len(piece.token_ids) for piece in pieces) > 900
        assert never_read.cancel()
        wait_until_idle(address)
