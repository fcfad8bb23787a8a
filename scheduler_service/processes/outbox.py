"""An engine process's end of one client's stream."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from octavo_api.runtime.quota import TenantQuota
from octavo_api.v1.executor_pb2 import MultiplexResponse
from scheduler_service.output.multiplexed import MultiplexedOutput
from scheduler_service.output.request_state import RequestState
from scheduler_service.processes.messages import Delivery, Ending, History, Report

# A multiplexed stream asks for a receipt after about this many bytes, and may be owed two.
_RECEIPT_BYTES = 32 << 10
_DELIVERY_OVERHEAD_BYTES = 1 << 10
# A delivery takes all that is due, so that tokens and their logits stay together, up to this size.
_MAX_DELIVERY_BYTES = 32 << 20
# The main process keeps a stream's messages until a checkpoint, which follows this many of them or
# of their bytes.
_CHECKPOINT_MESSAGES = 256
_CHECKPOINT_BYTES = 4 << 20
# A stream with this many requests has output at nearly every step.
_BUSY_REQUESTS = 16


class Outbox:
    """Writes the messages of a stream's requests. While its client is behind, output gathers."""

    def __init__(
        self,
        stream: int,
        is_multiplexed: bool,
        unread_logits: TenantQuota,
        on_due: Callable[["Outbox"], None],
    ) -> None:
        self.stream = stream
        self.output = MultiplexedOutput(lambda: on_due(self), self._report_end)
        # This maps each open request's tag to the address of its worker.
        self.addresses: dict[int, str] = {}
        self._is_multiplexed = is_multiplexed
        self._unread_logits = unread_logits
        self._on_due = on_due
        self._reports: list[Report] = []
        self._tags_to_report: set[int] = set()
        self._quiet_tags: list[int] = []
        self._num_receipts_owed = self._num_bytes_since_receipt = 0
        self._num_messages_since_checkpoint = self._num_bytes_since_checkpoint = 0

    def add(self, tag: int, state: RequestState, address: str) -> None:
        self.output.open[tag], self.addresses[tag] = state, address
        state.on_output = partial(self.output.note if self._is_multiplexed else self._note, tag)
        state.on_first_token = lambda _: self._tags_to_report.add(tag)

    @contextmanager
    def starting(self, tag: int) -> Iterator[None]:
        """On a busy stream, lets a request's acknowledgement wait for the next delivery."""
        state = self.output.open[tag]
        on_output = state.on_output
        if len(self.output.open) >= _BUSY_REQUESTS:
            state.on_output = partial(self._quiet_tags.append, tag)
        yield
        state.on_output = on_output
        if state.has_ended:
            on_output()

    def count_tokens(self) -> dict[int, tuple[int, int]]:
        """Returns, by tag, how many tokens each request has been sent and has generated."""
        return {
            tag: (state.keep_resume_state().num_tokens, state.num_output_tokens)
            for tag, state in self.output.open.items()
        }

    @property
    def has_quiet_output(self) -> bool:
        return bool(self._quiet_tags)

    def take_receipt(self) -> None:
        self._num_receipts_owed = max(self._num_receipts_owed - 1, 0)
        self._on_due(self)

    def drop(self, tag: int) -> None:
        """Stops a request, and sends nothing more for it."""
        if state := self.output.open.pop(tag, None):
            del self.addresses[tag]
            self.output.tags_with_output.pop(tag, None)
            state.on_output = lambda: None
            state.close()

    def hand_back(self, tag: int, hold_id: int) -> Delivery:
        """Sends all that is due, and returns a request to the main process to run elsewhere."""
        delivery = self.take(must_empty=True)
        delivery.reports.append(_report(tag, self.output.open[tag], Ending(hold_id=hold_id)))
        self.drop(tag)
        return delivery

    def take(self, *, is_checkpoint: bool = False, must_empty: bool = False) -> Delivery:
        """Takes what the client is ready for, or with `must_empty` all that there is."""
        output, messages, num_bytes = self.output, [], 0
        is_ready = self._is_client_ready()
        unread_before = self._unread_logits.by_tenant() if self._unread_logits.total else None
        output.tags_with_output.update(dict.fromkeys(output.open.keys() & self._quiet_tags))
        self._quiet_tags.clear()
        while output.tags_with_output and (
            must_empty or (is_ready and num_bytes < _MAX_DELIVERY_BYTES)
        ):
            output.fill(message := MultiplexResponse())
            if data := message.SerializeToString():
                messages.append(data)
                num_bytes += len(data)
        logits_bytes = self._keep_counting(unread_before) if unread_before else {}
        self._num_messages_since_checkpoint += len(messages)
        self._num_bytes_since_checkpoint += num_bytes
        is_checkpoint |= self._num_messages_since_checkpoint >= _CHECKPOINT_MESSAGES
        is_checkpoint |= self._num_bytes_since_checkpoint >= _CHECKPOINT_BYTES
        if is_checkpoint:
            self._num_messages_since_checkpoint = self._num_bytes_since_checkpoint = 0
        tags = output.open.keys() if is_checkpoint else self._tags_to_report & output.open.keys()
        reports = [*self._reports, *(_report(tag, output.open[tag], None) for tag in tags)]
        self._reports, self._tags_to_report = [], set()
        wants_receipt = bool(messages) and self._count(num_bytes)
        if is_ready and output.tags_with_output:
            self._on_due(self)
        return Delivery(self.stream, logits_bytes, messages, reports, is_checkpoint, wants_receipt)

    def _keep_counting(self, unread_before: Counter[str]) -> dict[str, int]:
        """Counts the logits just taken as unread again, since they wait in the main process."""
        taken = dict(unread_before - self._unread_logits.by_tenant())
        for tenant, num_bytes in taken.items():
            self._unread_logits.add(tenant, num_bytes)
        return taken

    def _note(self, tag: int) -> None:
        """Notes the output of a call's single request, whose end may need no receipt."""
        self.output.note(tag)
        if self.output.open[tag].has_ended:
            self._on_due(self)

    def _is_client_ready(self) -> bool:
        if self._is_multiplexed:
            return self._num_receipts_owed < 2
        # A unary call takes nothing until its request has ended.
        return not self._num_receipts_owed or all(
            state.has_ended and not state.logits.chunks for state in self.output.open.values()
        )

    def _count(self, num_bytes: int) -> bool:
        """Counts a delivery, and says whether it needs a receipt."""
        self._num_bytes_since_receipt += num_bytes + _DELIVERY_OVERHEAD_BYTES
        if self._is_multiplexed and self._num_bytes_since_receipt < _RECEIPT_BYTES:
            return False
        self._num_bytes_since_receipt = 0
        self._num_receipts_owed += 1
        return True

    def _report_end(self, tag: int, state: RequestState, _: MultiplexResponse) -> None:
        if state.error:
            ending = Ending(error=state.error.to_proto())
        else:
            params = state.local.context_phase_params
            ending = Ending(
                state.sent_usage, state.finish_reason, None, params.hold_id if params else 0
            )
        self._reports.append(_report(tag, state, ending))
        del self.addresses[tag]
        state.close()


def _report(tag: int, state: RequestState, ending: Ending | None) -> Report:
    # A beam's tokens are not yet output, and show that the request advances all the same.
    lengths = (len(it.token_ids) - it.num_prompt_tokens for it in state.local.sequences)
    num_generated = max([state.num_generated, *lengths])
    return Report(tag, History.of(state), state.num_output_tokens, num_generated, ending)
