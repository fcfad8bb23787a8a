"""What the routes need of any request that runs on the model."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from pydantic_core import to_json

from octavo.client.model_kind import ModelKind
from octavo.gateway.backend.exchange import ChoiceDelta, Exchange
from octavo.gateway.backend.scheduler_client import SchedulerClient
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.protocols.schemas import Body, Json
from octavo_api.v1.request_pb2 import GenerateRequest


class Operation(ABC):
    """A subclass is made from a body of its `schema` and the model, and may raise ApiError.

    A large one is made in another process and pickled, so it should keep no parsed JSON.
    """

    schema: ClassVar[type[Body]]
    model_kind: ClassVar[ModelKind]
    id_prefix: ClassVar[str]
    takes_form: ClassVar[bool] = False
    # The field that decides how many gRPC requests there are.
    batch_param: ClassVar[str] = "prompt"

    def __init__(self, body: Any, model: ServedModel) -> None:
        self.id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self.model_name: str = body.model or model.names[0]
        self.n, self.is_streamed, self.content_type = 1, False, "application/json"
        # For errors, as ApiError.from_grpc takes them.
        self.params: dict[str, str] = {}
        # The size of its gRPC requests, where that can be far more than the size of the body.
        self.num_made_bytes = 0
        self.ignored_fields: list[str] = []
        self.tenant = ""
        self.model = model

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the model, whose vocabulary is large. The receiver sets its own."""
        return {name: value for name, value in vars(self).items() if name != "model"}

    @abstractmethod
    async def prepare(self, scheduler: SchedulerClient) -> list[GenerateRequest]:
        """One for each prompt."""

    async def settle(self, requests: list[GenerateRequest], scheduler: SchedulerClient) -> None:
        """The last edits to them, once they have their tenant and are known to fit."""
        return

    async def follow_up(self, exchange: Exchange, scheduler: SchedulerClient) -> None:
        """Runs what more an unstreamed answer needs, once its first requests have ended."""
        return

    def blame(self, index: int) -> None:
        """Learns which of several requests has failed, before `params` is read."""
        return

    @abstractmethod
    def whole(self, pieces: list[ChoiceDelta], exchange: Exchange) -> bytes:
        """The answer, from one piece for each choice, in order, unless `follow_up` took them."""

    def events(self, pieces: list[ChoiceDelta], exchange: Exchange) -> Iterable[Json]:
        return []

    def last_event(self, exchange: Exchange) -> Json | None:
        """Of a stream that has not failed."""
        return None


def encode_with_list(answer: Json, key: str, items: Iterable[Json]) -> bytes:
    """Encodes `answer` with the items as its list `key`.

    Items are encoded one at a time, so that a large answer is never whole in Python objects and
    no single call holds the GIL for long.
    """
    others = to_json({name: value for name, value in answer.items() if name != key})
    return b'%s,"%s":[%s]}' % (others[:-1], key.encode(), b",".join(map(to_json, items)))
