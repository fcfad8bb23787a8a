"""The addresses of interchangeable schedulers, and when to retry a request on another."""

import secrets
import time
from collections.abc import Sequence

import grpc

from octavo.client.transport.errors import USE_GRPC_ADDRESS
from octavo_api.errors import OctavoError
from octavo_api.rpc.channels import Credentials
from octavo_api.runtime.backoff import Backoff
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.v1.response_pb2 import GenerateResponse
from octavo_api.wire.resume import STREAM_ID_BYTES, ResumeState

DEFAULT_RESUME_SECONDS = 30.0
_RETRY_SECONDS = (0.1, 0.5)


class Servers:
    """A client's schedulers. Calls go to `current` until it fails, and then to the next."""

    def __init__(
        self,
        addresses: str | Sequence[str],
        credentials: Credentials | None,
        resume_seconds: float | None,
    ) -> None:
        if isinstance(addresses, str):
            # gRPC's own lists have commas too.
            is_one = addresses.startswith(("ipv4:", "ipv6:"))
            addresses = [addresses] if is_one else addresses.split(",")
        self.addresses = list(dict.fromkeys(address.strip() for address in addresses))
        if not (self.addresses and all(self.addresses)):
            raise OctavoError.invalid("server", "needs one or more addresses, none of them empty")
        for address in self.addresses:
            if address.startswith(("http://", "https://")):
                raise OctavoError.invalid("server", f"{address} is a URL. {USE_GRPC_ADDRESS}")
        self.credentials = credentials or Credentials.from_environment()
        if resume_seconds is None:
            resume_seconds = DEFAULT_RESUME_SECONDS * (len(self.addresses) > 1)
        self.resume_seconds = resume_seconds
        self.current = self.addresses[0]

    def fail_over(self, address: str) -> None:
        """Moves on to the next scheduler, unless another call has already left `address`."""
        if address == self.current:
            self.current = self.addresses[(self.addresses.index(address) + 1) % len(self.addresses)]

    def failover_order(self) -> list[str]:
        """Returns every address, starting with the current one."""
        first = self.addresses.index(self.current)
        return self.addresses[first:] + self.addresses[:first]

    def fail_over_if_lost(self, address: str, error: OctavoError) -> bool:
        """Fails over if the error means that the scheduler is lost, and returns whether it is."""
        if is_lost := error.code == grpc.StatusCode.UNAVAILABLE:
            self.fail_over(address)
        return is_lost


class RetryState:
    """Decides when to retry one request, and what to send so that it resumes.

    Pass every response to `note`, and every row of token columns to `note_tokens`.
    """

    def __init__(
        self, request: GenerateRequest, resume_seconds: float, timeout: float | None = None
    ) -> None:
        request.stream_id = secrets.token_bytes(STREAM_ID_BYTES)
        # This is the request to send on the next try.
        self.request = request
        self._seconds = resume_seconds
        self._resume_state = ResumeState(request) if resume_seconds else None
        self._tried_at = time.monotonic()
        self._deadline = None if timeout is None else self._tried_at + timeout
        self._give_up_at = 0.0
        self._was_answered = False
        self._backoff = Backoff(*_RETRY_SECONDS)

    @property
    def timeout(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def note(self, response: GenerateResponse) -> None:
        if self._resume_state:
            self._resume_state.note(response)
            self._was_answered = True
            # Beams do not count as progress, because a resumed beam search starts from the
            # beginning.
            if self._give_up_at and any(not it.HasField("beam_score") for it in response.outputs):
                self._give_up_at = 0.0

    def note_tokens(self, token_ids: list[int], text: str) -> None:
        if self._resume_state:
            self._resume_state.note_tokens(token_ids, text)

    def pause_after(self, error: OctavoError) -> float:
        """Returns the seconds to wait before the next try, or raises `error` to give up."""
        if not (self._resume_state and self._resume_state.can_resume(error)):
            raise error
        now = time.monotonic()
        # If the last try was answered and outlasted the time limit, this failure is a new outage,
        # and gets a new limit.
        if not self._give_up_at or (self._was_answered and now > self._tried_at + self._seconds):
            self._give_up_at, pause = now + self._seconds, 0.0
        elif now > self._give_up_at:
            raise error
        else:
            pause = self._backoff.next_pause()
        self._was_answered = False
        self.request, self._tried_at = self._resume_state.request(), now + pause
        return pause
