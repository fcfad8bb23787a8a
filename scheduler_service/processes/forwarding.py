"""The main process's side of a request that an engine process runs."""

from functools import partial
from typing import Protocol

import grpc

from octavo_api.errors import OctavoError
from octavo_api.runtime.link import Link
from octavo_api.v1 import executor_pb2
from octavo_api.v1 import response_pb2 as pb
from octavo_api.wire.multiplex import read_columns
from octavo_api.wire.resume import has_logits
from scheduler_service.admission.engine_request import EngineRequest
from scheduler_service.engine.interface import ChooseSuccessor
from scheduler_service.output.forwarded import ClientStream
from scheduler_service.output.request_state import RequestState
from scheduler_service.processes.messages import Ending, Report

# Each engine that runs a request numbers its logits callbacks within a range of this size.
_CALLBACK_IDS = 1 << 32


class Owner(Protocol):
    """The engine that a forwarded request was given to."""

    def note_departure(self, request: "ForwardedRequest", hold_id: int) -> None: ...

    def hand_over(self, request: "ForwardedRequest", hold_id: int) -> None: ...


class Inbox:
    """Passes on one engine process's messages for one client's stream.

    It also keeps those that came after the last checkpoint. They are read only if a request loses
    its engine or its client, to learn exactly what the client was sent.
    """

    def __init__(self, stream: ClientStream, link: Link, inboxes: dict[int, "Inbox"]) -> None:
        """The inbox is in `inboxes` for as long as it has requests."""
        self.stream = stream
        self.link = link
        self.requests: dict[int, ForwardedRequest] = {}
        self.num_messages = 0
        self._unread: list[bytes] = []
        self._inboxes = inboxes
        inboxes[stream.number] = self
        stream.num_sources += 1

    def take(
        self, messages: list[bytes], reports: list[Report], is_checkpoint: bool, wants_receipt: bool
    ) -> None:
        for message in messages:
            self.stream.put(self, message)
        if wants_receipt:
            self.stream.when_taken(partial(self.link.notify, "take_receipt", self.stream.number))
        self.num_messages += len(messages)
        if is_checkpoint:
            self._unread.clear()
        else:
            self._unread += messages
        for report in reports:
            if request := self.requests.get(report.tag):
                request.take_report(report)

    def catch_up(self) -> None:
        """Brings each request's record of what was sent up to the newest message."""
        unread, self._unread = self._unread, []
        for number, data in enumerate(unread, self.num_messages - len(unread)):
            message = executor_pb2.MultiplexResponse.FromString(data)
            behind = {
                tag: it.sent for tag, it in self.requests.items() if it.num_recorded <= number
            }
            for tagged in message.responses:
                if tagged.tag in behind and tagged.HasField("response"):
                    behind[tagged.tag].note(tagged.response)
            for tag, row in read_columns(message.token_columns):
                if tag in behind:
                    behind[tag].note_tokens(*row)

    def remove(self, tag: int) -> None:
        del self.requests[tag]
        if not self.requests:
            del self._inboxes[self.stream.number]
            self.stream.num_sources -= 1


class ForwardedRequest:
    """The request state's `OutputSource`. It has no output, which goes by the client's stream."""

    has_started = has_unsent = False

    def __init__(
        self,
        state: RequestState,
        engine_request: EngineRequest,
        choose_successor: ChooseSuccessor | None,
        inbox: Inbox,
        owner: Owner,
    ) -> None:
        self.state = state
        self.engine_request = engine_request
        self.choose_successor = choose_successor
        self.sent = state.keep_resume_state()
        self.key = inbox.stream.number, state.tag
        # The record of what was sent covers this many of the inbox's messages.
        self.num_recorded = inbox.num_messages
        self.num_output_tokens = self.num_generated = 0
        self.finish_reason = pb.FINISH_REASON_UNSPECIFIED
        self._inbox: Inbox | None = inbox  # This is None once the request has left its engine.
        self._owner = owner
        self._wanted_ending = pb.FINISH_REASON_UNSPECIFIED
        self._count_sent()
        inbox.requests[state.tag] = self

    def take_report(self, report: Report) -> None:
        assert self._inbox
        state, had_tokens = self.state, self.state.timeline.num_yields
        report.history.restore(state)
        self.num_recorded, state.num_forwarded_tokens = (
            self._inbox.num_messages,
            self.sent.num_tokens,
        )
        self.num_output_tokens, self.num_generated = report.num_output_tokens, report.num_generated
        if state.timeline.num_yields and not had_tokens:
            state.on_first_token(state)
        if not (ending := report.ending):
            return None
        if ending.usage is None and ending.error is None:
            return self._leave(ending)
        self._detach(ending)
        if ending.error is not None:
            return state.fail(OctavoError.from_proto(ending.error))
        self.finish_reason = ending.finish_reason
        return state.end_with(ending.usage)

    def lose_engine(self) -> None:
        """Notes that nothing more will come. The request ends, or is ready for another engine."""
        assert self._inbox
        self._inbox.catch_up()
        self._leave(None)

    def move(self, response: pb.GenerateResponse, max_bytes: int) -> int:
        return 0

    def on_logits_sent(self) -> None:
        """Does nothing, because the stream's receipts tell the engine process."""

    def write_totals(self, response: pb.GenerateResponse) -> None:
        """Does nothing, because the engine process writes the last response."""

    def answer(self, result: executor_pb2.LogitsCallbackResult) -> None:
        if self._inbox:
            self._inbox.link.notify("answer", *self.key, result)

    def finish(self, reason: pb.FinishReason.ValueType) -> None:
        self._wanted_ending = self._wanted_ending or reason
        if self._inbox:
            self._inbox.link.notify("finish", *self.key, reason)
        else:
            self.state.rewind()
            self.state.finish(self._wanted_ending)

    def abandon(self) -> None:
        if inbox := self._inbox:
            inbox.catch_up()
            self._count_sent()
            inbox.link.notify("drop", *self.key)
            self._detach(None)

    def close(self) -> None:
        if not self.state.has_ended:
            self.abandon()
            self.finish_reason = pb.FINISH_REASON_CANCELLED
            self.state.end_with(None)
        # With this cycle broken, a large prompt is freed without waiting for the collector.
        del self.state

    def _leave(self, ending: Ending | None) -> None:
        assert self._inbox
        state = self.state
        self._inbox.stream.seal()
        self._count_sent()
        state.last_stale_callback += _CALLBACK_IDS
        state.must_stay_here = has_logits(state.request)
        if not self.sent.can_continue(self.engine_request.first):
            message = "the request lost its engine while its logits were being sent"
            state.fail(OctavoError(grpc.StatusCode.UNAVAILABLE, message))
            return
        self._detach(ending)
        if self._wanted_ending:
            self.finish(self._wanted_ending)
        elif ending:
            self._owner.hand_over(self, ending.hold_id)

    def _detach(self, ending: Ending | None) -> None:
        assert self._inbox
        self._inbox.remove(self.state.tag)
        self._inbox = None
        self._owner.note_departure(self, ending.hold_id if ending else 0)

    def _count_sent(self) -> None:
        lengths = [len(sequence.token_ids) for sequence in self.sent.sequences]
        self.state.num_forwarded_tokens = sum(lengths)
        self.num_output_tokens = max(self.num_output_tokens, sum(lengths))
        self.num_generated = max([self.num_generated, *lengths])
