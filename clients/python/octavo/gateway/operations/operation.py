"""The interface between the routes and each endpoint that runs the model."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from pydantic_core import to_json

from octavo.client.model_kind import ModelKind
from octavo.gateway.backend.exchange import ChoiceDelta, Exchange
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.context import Services
from octavo.gateway.operations.schemas import Body, Json
from octavo_api.errors import OctavoError
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.v1.usage_pb2 import RateLimits

END_OF_STREAM = b"data: [DONE]\n\n"


class RequestReader:
    """What the gateway makes of one HTTP request's body.

    A subclass is constructed from a body of its `schema` and the model, and may raise ApiError. A
    large request is constructed in another process and pickled, so it should keep no parsed JSON.
    """

    schema: ClassVar[type[Body]]
    # With None, any kind of model will do.
    model_kind: ClassVar[ModelKind | None] = None
    id_prefix: ClassVar[str] = ""
    takes_form: ClassVar[bool] = False

    def __init__(self, body: Any, model: ServedModel) -> None:
        self.id = f"{self.id_prefix}{secrets.token_hex(16)}"
        self.model_name: str = body.model or model.names[0]
        # This maps gRPC fields to this request's own names, for ApiError.from_grpc.
        self.params: dict[str, str] = {}
        # This is the size of the gRPC requests, where that can far exceed the size of the body.
        self.num_made_bytes = 0
        self.ignored_fields: list[str] = []
        self.tenant = ""
        self.model = model
        # The runner sets these three before it calls `fill_in`. The last counts the body and so
        # many more bytes against the tenant's share, and raises ApiError if they do not fit.
        self.services: Services
        self.rate_limits: RateLimits
        self.hold_bytes: Callable[[int], None]

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the model, whose vocabulary is large. The receiver sets its own."""
        return {name: value for name, value in vars(self).items() if name != "model"}

    async def fill_in(self) -> None:
        """Adds what the body alone does not tell. It is called once, when the tenant is known."""


class Operation(RequestReader, ABC):
    """One HTTP request to the model: it builds the gRPC requests and formats their output."""

    # This names the field that decides how many gRPC requests there are.
    batch_param: ClassVar[str] = "prompt"

    def __init__(self, body: Any, model: ServedModel) -> None:
        super().__init__(body, model)
        self.n, self.is_streamed, self.content_type = 1, False, "application/json"
        # A background operation answers at once, and goes on after its HTTP request has ended.
        self.is_background = False

    @abstractmethod
    async def prepare(self) -> list[GenerateRequest]:
        """Returns a gRPC request for each prompt."""

    async def settle(self, requests: list[GenerateRequest]) -> None:
        """Makes the last changes to the requests, once they have a tenant and are known to fit."""
        return

    async def follow_up(self, exchange: Exchange) -> None:
        """Runs any further requests that an unstreamed answer needs, after the first have ended."""
        return

    async def start_in_background(self) -> bytes:
        """Returns the body of a background operation's answer, once its requests are accepted."""
        raise NotImplementedError

    async def finish_in_background(self, exchange: Exchange) -> None:
        """Follows a background operation to its end. Returning early cancels its requests."""
        raise NotImplementedError

    async def fail_in_background(self, error: ApiError) -> None:
        """Records the error that has interrupted `finish_in_background`."""
        raise NotImplementedError

    def recover_from(self, error: OctavoError) -> bool:
        """Returns whether the operation should be prepared and run again after this error."""
        return False

    def blame(self, index: int) -> None:
        """Records which of several requests failed, so that `params` can name it in the error."""
        return

    @abstractmethod
    def whole(self, deltas: list[ChoiceDelta], exchange: Exchange) -> bytes:
        """Returns the body of an unstreamed answer.

        `deltas` has the output of each choice in order, unless `follow_up` took it.
        """

    def events(self, deltas: list[ChoiceDelta], exchange: Exchange) -> Iterable[bytes]:
        """Returns the server-sent events for new output. The first call may have no output."""
        return []

    async def last_events(self, exchange: Exchange) -> bytes:
        """Returns the events that end a stream which has succeeded."""
        return END_OF_STREAM

    def error_events(self, error: ApiError) -> bytes:
        """Returns the events that end a stream which has failed."""
        return encode_event(error.openai_body()) + END_OF_STREAM


def encode_event(value: Json) -> bytes:
    return b"data: %s\n\n" % to_json(value)


def encode_named_event(value: Json) -> bytes:
    """Encodes an event whose name repeats its `type`."""
    return b"event: %s\ndata: %s\n\n" % (value["type"].encode(), to_json(value))


def encode_with_list(answer: Json, key: str, items: Iterable[Json]) -> bytes:
    """Encodes `answer` with the items as its list `key`.

    Items are encoded one at a time, so that a large answer is never whole in Python objects and
    no single call holds the GIL for long.
    """
    others = to_json({name: value for name, value in answer.items() if name != key})
    return b'%s,"%s":[%s]}' % (others[:-1], key.encode(), b",".join(map(to_json, items)))
