"""What a relay keeps for a client that does not read."""

import pytest

from octavo_api.errors import OctavoError
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.v1.response_pb2 import GenerateResponse
from octavo_api.v1.worker_pb2 import GetInfoResponse
from scheduler_service.model.served_model import ServedModel
from scheduler_service.output.logits import Backlog, LogitsQueue
from scheduler_service.output.relayed import Relayed
from scheduler_service.output.request_state import RequestState


@pytest.fixture
def relayed():
    return Relayed(GenerateRequest(), None, LogitsQueue(Backlog(100), width=10))


def take(relayed, max_bytes=1 << 20):
    relayed.move(response := GenerateResponse(), max_bytes)
    return response


def test_tokens_gather_and_leave_in_bounded_responses(relayed):
    for token in range(3000):
        relayed.put(GenerateResponse(outputs=[{"token_ids": [token], "text": "x" * 1000}]))
    responses = []
    while relayed.has_unsent:
        responses.append(take(relayed))
    assert all(len(it.outputs) == 1 and it.ByteSize() <= 1 << 20 for it in responses)
    assert [token for it in responses for token in it.outputs[0].token_ids] == list(range(3000))
    assert sum(len(it.outputs[0].text) for it in responses) == 3_000_000


def test_only_the_newest_beams_are_kept(relayed):
    for length in range(1, 1000):
        beams = [{"index": n, "token_ids": [999] * length, "beam_score": -1} for n in range(2)]
        relayed.put(GenerateResponse(outputs=beams))
    assert take(relayed, 1 << 30) == GenerateResponse(outputs=beams)


def test_unread_logits_count_against_the_limit(relayed):
    relayed.put(GenerateResponse(logits=[{"data": bytes(80)}]))
    with pytest.raises(OctavoError, match="max_unread_logits_bytes"):
        relayed.put(GenerateResponse(logits=[{"data": bytes(40)}]))


def test_an_unread_encoders_output_counts_against_the_limit():
    info = GetInfoResponse(model_config={"hidden_size": 10, "encoder": {"max_tokens": 8}})
    model, backlog = ServedModel.of(info, None, ()), Backlog(100)
    state = RequestState(GenerateRequest(), model, lambda: None, backlog, 1)
    state.start_relayed(None, 1)
    rows = {"encoder_output": [{"data": bytes(80), "num_rows": 2}], "embedding": bytes(4)}
    state.accept_relayed(GenerateResponse(**rows))
    state.take_response(response := GenerateResponse())
    assert response == GenerateResponse(**rows) and not backlog.num_bytes
    for _ in range(2):
        state.accept_relayed(GenerateResponse(**rows))
    assert "max_unread_logits_bytes" in state.error.message
    state.close()
    assert not backlog.num_bytes
