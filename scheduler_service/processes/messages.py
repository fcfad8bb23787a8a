"""What the scheduler's main process and an engine process tell each other."""

from dataclasses import fields
from operator import attrgetter
from typing import Any, NamedTuple

from octavo_api.rpc.channels import Credentials
from octavo_api.settings.core import SchedulerSettings
from octavo_api.v1.executor_pb2 import RequestError, WorkerStatus
from octavo_api.v1.kv_pb2 import KvEventBatch
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.v1.response_pb2 import FinishReason, Usage
from octavo_api.v1.usage_pb2 import RateLimits
from scheduler_service.admission.engine_request import EngineRequest
from scheduler_service.batching.sequence import RequestStats
from scheduler_service.model.served_model import ServedModel
from scheduler_service.output.request_state import RequestState
from scheduler_service.output.sent import Exported
from scheduler_service.output.timeline import Timeline

# An engine process sends news of its engines this often, which also shows that it is alive.
NEWS_SECONDS = 0.25

_stats_values = attrgetter(*(it.name for it in fields(RequestStats)))
_timeline_values = attrgetter(*(it.name for it in fields(Timeline)))


class Setup(NamedTuple):
    settings: SchedulerSettings
    credentials: Credentials
    model: ServedModel  # without its tokenizer
    tokenizer: bytes  # from `Tokenizer.export`, or empty


class History(NamedTuple):
    """A request's past. Plain values cross a link several times faster than their classes."""

    stats: tuple[Any, ...]
    timeline: tuple[Any, ...]
    sent: Exported

    @classmethod
    def of(cls, state: RequestState) -> "History":
        sent = state.keep_resume_state().export()
        return cls(_stats_values(state.stats), _timeline_values(state.timeline), sent)

    def restore(self, state: RequestState) -> None:
        state.stats = state.local.stats = RequestStats(*self.stats)
        state.timeline = Timeline(*self.timeline)
        state.keep_resume_state().restore(self.sent)


class Start(NamedTuple):
    """A request for an engine to run. Its stream's number and its tag identify it."""

    address: str  # of the engine's worker
    stream: int
    tag: int
    is_multiplexed: bool
    accepts_columns: bool
    request: GenerateRequest
    engine_request: EngineRequest
    history: History
    stream_id: bytes
    rate_limits: RateLimits | None
    traceparent: str
    last_stale_callback: int
    # This names another worker that holds the prompt's blocks, and the id of its hold.
    claim: tuple[str, int] | None
    leaves_after_prefill: bool


class Ending(NamedTuple):
    """How a request's time at an engine ended. With neither usage nor error, it must move on."""

    usage: Usage | None = None
    finish_reason: FinishReason.ValueType = FinishReason.ValueType(0)
    error: RequestError | None = None
    # The engine's worker holds the prompt's blocks under this id.
    hold_id: int = 0


class Report(NamedTuple):
    """A request's state, as of the messages that have been delivered."""

    tag: int
    history: History
    num_output_tokens: int
    num_generated: int
    ending: Ending | None


class Delivery(NamedTuple):
    """Output for one client's stream."""

    stream: int
    # By tenant, these bytes of logits count as unread until the main process releases them.
    logits_bytes: dict[str, int]
    messages: list[bytes]  # Each is a serialised MultiplexResponse.
    reports: list[Report]
    # A checkpoint has a report for every open request, so earlier messages can be forgotten.
    is_checkpoint: bool
    # The engine process will not get far ahead until it hears that the client has taken this.
    wants_receipt: bool


class CacheNews(NamedTuple):
    """The changes to one worker's prefix cache. A block is named by its group and its hash."""

    stored: list[tuple[int, bytes]]
    removed: list[tuple[int, bytes]]
    events: list[KvEventBatch]  # These are encoded only while somebody reads them.


class EngineNews(NamedTuple):
    status: WorkerStatus
    device_adapters: list[str] | None  # This is None if they have not changed.
