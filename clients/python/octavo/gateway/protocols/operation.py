"""What the routes need of any request that runs on the model."""

import secrets
from abc import ABC, abstractmethod
from typing import ClassVar

from octavo.gateway.backend.exchange import Exchange, Piece
from octavo.gateway.backend.link import Link
from octavo.gateway.backend.served_model import ServedModel, Skill
from octavo.gateway.protocols.schemas import Json
from octavo_api.v1.request_pb2 import GenerateRequest


class Operation(ABC):
    """A subclass is made from a body's values and the model, and raises ApiError for bad ones."""

    skill: ClassVar[Skill]
    id_prefix: ClassVar[str]
    takes_form: ClassVar[bool] = False
    # The field that decides how many gRPC requests there are.
    batch_param: ClassVar[str] = "prompt"

    def __init__(self, model_name: str, model: ServedModel) -> None:
        self.id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self.model_name = model_name or model.names[0]
        self.n, self.is_streamed, self.content_type = 1, False, "application/json"
        # For errors, as ApiError.from_grpc takes them.
        self.params: dict[str, str] = {}
        # Of its requests, where the size of the body is no guide to it.
        self.num_made_bytes = 0
        self._model = model

    @abstractmethod
    async def prepare(self, link: Link) -> list[GenerateRequest]:
        """One for each prompt."""

    async def settle(self, requests: list[GenerateRequest], link: Link) -> None:
        """The last edits to them, once they have their tenant and are known to fit."""
        return

    async def follow_up(self, exchange: Exchange, link: Link) -> None:
        """Runs what more an unstreamed answer needs, once its first requests have ended."""
        return

    def blame(self, index: int) -> None:
        """Learns which of several requests has failed, before `params` is read."""
        return

    @abstractmethod
    def whole(self, pieces: list[Piece], exchange: Exchange) -> bytes:
        """The answer, from one piece for each choice, in order, unless `follow_up` took them."""

    def events(self, pieces: list[Piece], exchange: Exchange) -> list[Json]:
        return []

    def last_event(self, exchange: Exchange) -> Json | None:
        """Of a stream that has not failed."""
        return None
