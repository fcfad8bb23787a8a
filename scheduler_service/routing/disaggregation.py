"""Disaggregated serving: a request's prefill runs on one worker, and its decode on another.

The settings and the API use TensorRT-LLM's names for these phases, "context" and "generation".
"""

from collections.abc import Callable
from functools import partial

from octavo_api.v1 import request_pb2 as pb
from octavo_api.wire.options import RequestFeature, allows
from scheduler_service.admission.engine_request import EngineRequest
from scheduler_service.engine.exports import BlockSource, Claim
from scheduler_service.engine.interface import Engine
from scheduler_service.output.request_state import RequestState
from scheduler_service.routing.router import Target, TargetPool


class RolePools(TargetPool):
    """All own workers, and a pool for each role.

    A worker of role "both" is in each it can serve.
    """

    def __init__(self) -> None:
        super().__init__()
        self.for_prefill, self.for_decode = TargetPool(), TargetPool()
        # These are the decode workers that have a host pool, and so can fetch KV blocks.
        self.receivers = TargetPool()
        self.num_with_roles = 0

    def add(self, target: Target) -> None:
        assert isinstance(target, Engine)
        super().add(target)
        self.num_with_roles += target.role != "both"
        for pool in self._pools_of(target):
            pool.add(target)

    def remove(self, target: Target) -> None:
        assert isinstance(target, Engine)
        super().remove(target)
        self.num_with_roles -= target.role != "both"
        for pool in self._pools_of(target):
            pool.remove(target)

    def find_claim(self, tenant: str, hold_id: int) -> Claim | None:
        """Finds a hold by its id. Clients never name a worker, so only leased ones are dialled."""
        for target in self.targets:
            if isinstance(target, Engine) and target.exports.has(tenant, hold_id):
                return Claim(target.exports, tenant, hold_id)
        return None

    def find_direct(self, address: str, transport: str) -> BlockSource | None:
        """Returns a worker's blocks, if that transport can read them on its device."""
        for target in self.targets:
            if isinstance(target, Engine) and target.address == address:
                is_readable = transport and transport == target.info.kv_transport
                return target.exports if is_readable else None
        return None

    def _pools_of(self, engine: Engine) -> list[TargetPool]:
        pools = [] if engine.role == "generation" else [self.for_prefill]
        if engine.role != "context":
            pools += [self.for_decode, *[self.receivers] * engine.has_host_pool]
        return pools


class Disaggregator:
    """Decides which requests to split, and moves each to a decode worker after its first token."""

    def __init__(
        self, pools: RolePools, choose: Callable[[EngineRequest, TargetPool], Target | None]
    ) -> None:
        self._pools = pools
        self._choose = choose
        # A scheduler with peers sets this. It takes a tenant and a hold's id.
        self.find_peers_hold: Callable[[str, int], BlockSource | None] = lambda *_: None

    def applies_to(self, state: RequestState) -> bool:
        return bool(self._pools.num_with_roles or state.request.request_type)

    def pool_for(
        self, state: RequestState, engine_request: EngineRequest, tokens_per_block: int
    ) -> TargetPool:
        """Returns the workers that suit the request's next phase, or all if none is live."""
        pools, kind = self._pools, state.request.request_type
        if not pools.num_with_roles:
            return pools
        if kind == pb.REQUEST_TYPE_CONTEXT_ONLY:
            wanted = [pools.for_prefill]
        elif kind == pb.REQUEST_TYPE_GENERATION_ONLY:
            wanted = [pools.receivers, pools.for_decode]
        elif self._should_split(state, engine_request, tokens_per_block):
            wanted = [pools.for_prefill]
        else:
            wanted = [pools.for_decode]
        return next((pool for pool in wanted if pool.is_live), pools)

    def submit(
        self,
        engine: Engine,
        state: RequestState,
        engine_request: EngineRequest,
        prefix: Claim | None,
    ) -> None:
        """`prefix` is what the engine should fetch if no hold has the prompt."""
        request = state.request
        claim = choose_decoder = None
        if request.request_type == pb.REQUEST_TYPE_GENERATION_ONLY:
            hold = request.tenant, request.context_phase_params.hold_id
            claim = self._pools.find_claim(*hold)
            if not claim and hold[1] and (source := self.find_peers_hold(*hold)):
                claim = Claim(source, *hold)
            if claim and (claim.source is engine.exports or not engine.has_host_pool):
                claim.release()
                claim = None
        elif (
            engine.role != "generation"
            and engine.has_host_pool
            and self._should_split(state, engine_request, engine.info.tokens_per_block)
        ):
            choose_decoder = partial(self._choose_decoder, engine, engine_request)
        engine.submit(state, engine_request, claim or prefix, choose_decoder)

    def _should_split(
        self, state: RequestState, engine_request: EngineRequest, tokens_per_block: int
    ) -> bool:
        request = state.request
        if request.request_type or state.num_generated or request.resume.sequences:
            return False
        # Only full blocks are transferred.
        has_blocks = engine_request.first.num_prompt_tokens >= tokens_per_block
        can_transfer = has_blocks and self._pools.receivers.is_live
        return can_transfer and allows(request, RequestFeature.DISAGGREGATION)

    def _choose_decoder(self, source: Engine, engine_request: EngineRequest) -> Engine | None:
        target = self._choose(engine_request, self._pools.receivers)
        if isinstance(target, Engine) and target is not source and _fits(engine_request, target):
            return target
        return None


def _fits(engine_request: EngineRequest, engine: Engine) -> bool:
    """Checks a request against a worker, since a smaller one may have joined after validation."""
    info = engine.info
    return (
        engine_request.adapter_fits(info.adapters)
        and engine_request.first.max_len <= info.max_model_len
    )
