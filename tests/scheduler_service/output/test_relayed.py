"""What a relay keeps for a client that does not read."""

from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.v1.response_pb2 import GenerateResponse
from octavo_api.v1.worker_pb2 import GetInfoResponse
from scheduler_service.model.served_model import ServedModel
from scheduler_service.output.logits import Backlog
from scheduler_service.output.request_state import RequestState


def start(backlog, **model_config):
    model = ServedModel.of(GetInfoResponse(model_config=model_config), None, ())
    state = RequestState(GenerateRequest(), model, lambda: None, backlog)
    return state, state.run_at_peer(None, 1)


def take(relayed, max_bytes=1 << 20):
    relayed.move(response := GenerateResponse(), max_bytes)
    return response


def test_tokens_gather_and_leave_in_bounded_responses():
    _, relayed = start(Backlog(100))
    for token in range(3000):
        relayed.accept(GenerateResponse(outputs=[{"token_ids": [token], "text": "x" * 1000}]))
    responses = []
    while relayed.has_unsent:
        responses.append(take(relayed))
    assert all(len(it.outputs) == 1 and it.ByteSize() <= 1 << 20 for it in responses)
    assert [token for it in responses for token in it.outputs[0].token_ids] == list(range(3000))
    assert sum(len(it.outputs[0].text) for it in responses) == 3_000_000


def test_only_the_newest_beams_are_kept():
    _, relayed = start(Backlog(100))
    for length in range(1, 1000):
        beams = [{"index": n, "token_ids": [999] * length, "beam_score": -1} for n in range(2)]
        relayed.accept(GenerateResponse(outputs=beams))
    assert take(relayed, 1 << 30) == GenerateResponse(outputs=beams)


def test_unread_logits_count_against_the_limit():
    state, relayed = start(Backlog(100), vocab_size_padded=10)
    relayed.accept(GenerateResponse(logits=[{"data": bytes(80)}]))
    assert not state.has_ended
    relayed.accept(GenerateResponse(logits=[{"data": bytes(40)}]))
    assert "max_unread_logits_bytes" in state.error.message


def test_an_unread_encoders_output_counts_against_the_limit():
    state, relayed = start(backlog := Backlog(100), hidden_size=10, encoder={"max_tokens": 8})
    rows = {"encoder_output": [{"data": bytes(80), "num_rows": 2}], "embedding": bytes(4)}
    relayed.accept(GenerateResponse(**rows))
    state.take_response(response := GenerateResponse())
    assert response == GenerateResponse(**rows) and not backlog.num_bytes
    for _ in range(2):
        relayed.accept(GenerateResponse(**rows))
    assert "max_unread_logits_bytes" in state.error.message
    state.close()
    assert not backlog.num_bytes
