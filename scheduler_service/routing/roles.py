"""A scheduler's own workers, by what each is for."""

from scheduler_service.engine.driver import EngineDriver
from scheduler_service.engine.exports import Claim
from scheduler_service.routing.router import Target, TargetPool


class RolePools(TargetPool):
    """All own workers, and a pool for each role.

    A worker of role "both" is in each it can serve.
    """

    def __init__(self) -> None:
        super().__init__()
        self.for_context, self.for_generation = TargetPool(), TargetPool()
        # These are the decode workers that have a host pool, and so can fetch KV blocks.
        self.receivers = TargetPool()
        self.num_with_roles = 0

    def add(self, target: Target) -> None:
        assert isinstance(target, EngineDriver)
        super().add(target)
        self.num_with_roles += target.role != "both"
        for pool in self._pools_of(target):
            pool.add(target)

    def remove(self, target: Target) -> None:
        assert isinstance(target, EngineDriver)
        super().remove(target)
        self.num_with_roles -= target.role != "both"
        for pool in self._pools_of(target):
            pool.remove(target)

    def find_claim(self, tenant: str, hold_id: int) -> Claim | None:
        """Finds a hold by its id. Clients never name a worker, so only leased ones are dialled."""
        for target in self.targets:
            if isinstance(target, EngineDriver) and target.exports.has(tenant, hold_id):
                return Claim(target.exports, tenant, hold_id)
        return None

    def _pools_of(self, engine: EngineDriver) -> list[TargetPool]:
        pools = [] if engine.role == "generation" else [self.for_context]
        if engine.role != "context":
            pools += [self.for_generation, *[self.receivers] * engine.has_host_pool]
        return pools
