"""What a request asks to be told of its encoder's output."""

from octavo_api.v1 import response_pb2 as pb
from octavo_api.v1 import worker_pb2
from scheduler_service.batching.sequence import Sequence
from scheduler_service.output.decoding import stop_returning_encodings
from scheduler_service.output.logits import Backlog, LogitsQueue


class EncoderResults:
    def __init__(self, backlog: Backlog, hidden_size: int) -> None:
        self._rows = LogitsQueue(backlog, hidden_size, "encoder_output")
        self._embedding = b""

    def __bool__(self) -> bool:
        """Whether any are unsent."""
        return bool(self._rows or self._embedding)

    def accept(self, sequence: Sequence, row: worker_pb2.RowOutput) -> None:
        self._rows.reserve(len(row.encoder_output))
        self._rows.put(None, row.encoder_output)
        self._embedding = row.embedding
        stop_returning_encodings(sequence)

    def take_relayed(self, response: pb.GenerateResponse) -> None:
        """Takes the rows out of a peer's response. Raises if they do not fit."""
        for chunk in response.encoder_output:
            self._rows.reserve(len(chunk.data))
            self._rows.put(None, chunk.data)
        response.ClearField("encoder_output")

    def move(self, response: pb.GenerateResponse, max_bytes: int) -> int:
        if self._embedding:
            response.embedding, self._embedding = self._embedding, b""
        return len(response.embedding) + self._rows.move(response, max_bytes)

    def close(self) -> None:
        self._rows.close()
