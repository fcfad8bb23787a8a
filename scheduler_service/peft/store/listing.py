"""Describes names to the callers who list or change them, and counts each version's requests."""

import time
from collections.abc import Mapping

from octavo_api.v1.adapter_pb2 import AdapterInfo
from scheduler_service.peft.refusals import damaged_name
from scheduler_service.peft.store.name_record import NameRecord
from scheduler_service.peft.store.names import managing_tenant, short_name
from scheduler_service.peft.store.store import AdapterStore, Match
from scheduler_service.peft.store.verdicts import Verdict


class Listing:
    """A tenant of None stands for an administrator. Any other is shown no other tenant's name."""

    def __init__(self, store: AdapterStore) -> None:
        self._store = store
        # The number of requests and the time of the latest, by stored name and digest.
        self._use: dict[tuple[str, str], tuple[int, float]] = {}

    def count_request(self, match: Match) -> None:
        """Call this only on the event loop, so that no count is lost."""
        key = match.record.name, match.digest
        self._use[key] = self._use.get(key, (0, 0.0))[0] + 1, time.time()

    def forget_deleted(self) -> None:
        for name, digest in self._use.copy():
            if not (self._store.space.is_stored(digest) and self._store.read(name).current):
                self._use.pop((name, digest), None)

    def describe(
        self,
        record: NameRecord,
        verdict: Verdict,
        tenant: str | None,
        sizes: Mapping[str, int] | None,
    ) -> AdapterInfo:
        """Describes a name and the judged version. With the stored `sizes`, it adds the history."""
        adapter, manager = verdict.adapter, managing_tenant(record.name)
        info = AdapterInfo(
            name=record.name if tenant is None else short_name(record.name),
            digest=adapter.digest,
            tenants=_shown(record.last_tenants or (), tenant),
            num_bytes=adapter.num_bytes,
            max_rank=adapter.max_rank,
            num_pages=adapter.num_pages,
            problem=verdict.problem,
            canary_digest=record.canary,
            canary_percent=record.canary_percent,
            managing_tenant=manager,
        )
        if sizes is None:
            return info
        serving = record.serving
        for version in record.versions_for(tenant):
            if version.digest in sizes or version.digest in serving:
                entry = info.versions.add(
                    digest=version.digest,
                    num_bytes=sizes.get(version.digest, 0),
                    tenants=_shown(version.tenants, tenant),
                    added_time=version.added_at,
                    percent=serving.get(version.digest, 0),
                )
                if tenant is None or (manager and tenant == manager):
                    use = self._use.get((record.name, version.digest), (0, 0.0))
                    entry.added_by = version.added_by
                    entry.num_requests, entry.last_request_time = use
        return info


def describe_damaged(name: str) -> AdapterInfo:
    return AdapterInfo(name=name, problem=damaged_name(name).message)


def _shown(tenants: tuple[str, ...], viewer: str | None) -> list[str]:
    return [tenant for tenant in tenants if viewer in (None, tenant)]
