"""Sends each request to the worker that the router picks, and again if that worker is lost."""

import time
from collections.abc import Callable
from weakref import WeakSet

import grpc

from octavo_api.errors import OctavoError
from octavo_api.settings.core import SchedulerSettings
from octavo_api.v1.executor_pb2 import ERROR_REASON_WORKER_LOST_IN_STEP
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.wire.multiplex import MAX_REQUEST_BYTES
from octavo_api.wire.resume import has_logits
from scheduler_service.admission.engine_request import EngineRequest, make_engine_request
from scheduler_service.engine.driver import EngineDriver
from scheduler_service.engine.exports import Claim
from scheduler_service.engine.interface import Displaced, Engine
from scheduler_service.model.model_info import ModelInfo
from scheduler_service.output.request_state import RequestState
from scheduler_service.routing.disaggregation import Disaggregator, RolePools
from scheduler_service.routing.failover import Failover
from scheduler_service.routing.router import Router, Target, TargetPool

# These refusals may not apply here: the peer may be full, or lack an adapter that is stored here.
_PEERS_OWN_REFUSALS = (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.NOT_FOUND)


class Dispatcher:
    def __init__(
        self,
        model_info: ModelInfo,
        settings: SchedulerSettings,
        routing: str,
        unavailable: Callable[[], OctavoError],
    ) -> None:
        self.own = own = RolePools()
        self.router = Router(routing, own)
        self.disaggregator = Disaggregator(
            own, lambda engine_request, among: self._choose(engine_request, False, among)
        )
        self.failover = Failover(
            self.submit,
            lambda: own.is_live,
            lambda state: self.router.remote.is_live and self._may_relay(state),
            settings.worker_wait_seconds,
        )
        self._model_info = model_info
        self._settings = settings
        self._unavailable = unavailable
        self._refused: WeakSet[RequestState] = WeakSet()  # A peer has refused these.

    @property
    def is_live(self) -> bool:
        return self.router.own.is_live or self.router.remote.is_live

    def submit(self, state: RequestState, engine_request: EngineRequest) -> None:
        adapter = engine_request.first.adapter
        if adapter and not engine_request.adapter_fits(self._model_info.adapter_capacity):
            message = f"lora: the adapter's {adapter.num_pages} pages do not fit every worker"
            raise OctavoError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, "lora")
        if self._settings.redis and not state.request.is_relayed:
            state.keep_resume_state()
        among = None
        if self.disaggregator.applies_to(state):
            among = self.disaggregator.pool_for(
                state, engine_request, self._model_info.tokens_per_block
            )
        target = self._choose(engine_request, self._may_relay(state), among)
        if target is None:
            raise self._unavailable()
        if state.ran_elsewhere or (state.has_started and not isinstance(target, EngineDriver)):
            state.rewind()
            engine_request = self._renew(engine_request, state.request)
        if not isinstance(target, Engine):
            return target.submit(state, engine_request)
        prefix = None if state.has_started else self._find_prefix(target, engine_request, among)
        if among:
            self.disaggregator.submit(target, state, engine_request, prefix)
        else:
            target.submit(state, engine_request, prefix)

    def displace(self, requests: list[Displaced], reason: str) -> None:
        """Takes the requests of a lost worker."""
        if not self.router.own.is_live:
            # The scheduler that relayed a request has other workers to try, and counts its losses.
            for state, _, is_suspect in requests:
                if state.request.is_relayed:
                    error = OctavoError(grpc.StatusCode.UNAVAILABLE, reason)
                    if is_suspect:
                        error.reason = ERROR_REASON_WORKER_LOST_IN_STEP
                    state.fail(error)
        self.failover.take([it for it in requests if not it.state.has_ended], reason)

    def take_back(
        self, state: RequestState, engine_request: EngineRequest, error: OctavoError
    ) -> None:
        """Takes a request that a peer did not finish."""
        if not state.can_rewind:
            state.fail(error)
        elif error.code == grpc.StatusCode.UNAVAILABLE:
            is_suspect = error.reason == ERROR_REASON_WORKER_LOST_IN_STEP
            self.failover.take([Displaced(state, engine_request, is_suspect)], error.message)
        elif error.code in _PEERS_OWN_REFUSALS and self.router.own.is_live:
            self._refused.add(state)
            self.failover.take([Displaced(state, engine_request, False)], error.message)
        else:
            state.fail(error)

    def _may_relay(self, state: RequestState) -> bool:
        request = state.request
        if request.is_relayed or not (self.router.remote.targets and state.can_rewind):
            return False
        if request.ByteSize() > MAX_REQUEST_BYTES:
            return False
        # A relay cannot hold a sequence for a slow reader of logits, and a client unpins its blocks
        # here.
        is_better_here = has_logits(request) or request.kv_cache.pin_ms or request.lora.files
        # Only the scheduler that made a hold can claim it.
        is_tied_here = request.request_type or state.has_started or state in self._refused
        return not ((is_better_here or is_tied_here) and self.router.own.is_live)

    def _renew(self, engine_request: EngineRequest, request: GenerateRequest) -> EngineRequest:
        """Rebuilds the engine request of one that restarts from what its client has received."""
        first, model, has_reuse = (
            engine_request.first,
            self._model_info.model,
            self._settings.block_reuse,
        )
        assert model
        prompt, num_public = (
            first.token_ids[: first.num_prompt_tokens],
            engine_request.num_public_tokens,
        )
        new = make_engine_request(
            request,
            prompt,
            first.max_len,
            first.adapter,
            model,
            has_reuse,
            num_public,
            first.request_encodings,
            engine_request.media,
        )
        new.first.share, new.first.later_prompts = first.share, first.later_prompts
        return new

    def _choose(
        self, engine_request: EngineRequest, may_relay: bool, among: TargetPool | None
    ) -> Target | None:
        if target := self.router.obvious_choice(may_relay, among):
            return target
        size, adapter = (
            self._model_info.tokens_per_block,
            engine_request.first.blocks.adapter_digest,
        )
        return self.router.choose(self._hashes(engine_request), size, adapter, may_relay, among)

    def _find_prefix(
        self, engine: Engine, engine_request: EngineRequest, among: TargetPool | None
    ) -> Claim | None:
        """Finds a worker with so much more of the prompt that fetching it beats computing it."""
        first, least = engine_request.first, self._settings.kv_fetch_min_tokens
        transport, remote = engine.info.kv_transport, self.router.remote
        if not (transport and 0 < least < first.num_prompt_tokens and first.num_scored is None):
            return None
        # A request that fetches from a worker would not ask its own worker's connector.
        if engine.info.has_connector or len(self.own.targets) + len(remote.targets) < 2:
            return None
        hashes = self._hashes(engine_request)
        least += engine.cached_tokens(hashes)
        if least >= first.num_prompt_tokens:
            return None
        # Only a peer knows its workers' transports, and it lends nothing if they differ.
        cached = {
            other: other.cached_tokens(hashes)
            for pool in (among or self.own, remote)
            for other in pool.candidates(hashes, "", time.monotonic())
            if not isinstance(other, Engine) or other.info.kv_transport == transport
        }
        best = max(cached, key=cached.__getitem__, default=None)
        return Claim(best.exports, "", 0) if best and cached[best] >= least else None

    def _hashes(self, engine_request: EngineRequest) -> list[bytes]:
        first, size = engine_request.first, self._model_info.tokens_per_block
        # The sequence keeps these hashes, so the planner need not compute them again.
        blocks, count = first.blocks, (first.num_prompt_tokens - 1) // size
        blocks.num_public_blocks = engine_request.num_public_tokens // size
        blocks.extend_hashes(self._model_info.root_hash, first.token_ids, count, size)
        return blocks.hashes[:count]
