"""The audit log. It has a line for every change to a name: who made it, what it did, and when."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from octavo_api.runtime.logs import log_event
from scheduler_service.peft.store.name_record import NameRecord

AUDIT_FILE = "audit.jsonl"
MAX_AUDIT_BYTES = 64 << 20
_FORMAT_VERSION = 1

logger = logging.getLogger(__name__)


class Change(NamedTuple):
    who: str
    action: str
    before: NameRecord
    after: NameRecord

    @property
    def is_visible(self) -> bool:
        """Whether any caller could tell the difference. Adding the same weights again is not."""
        return self.before.is_damaged or _state(self.before) != _state(self.after)

    def fields(self) -> dict[str, Any]:
        return {
            "who": self.who,
            "action": self.action,
            "adapter": self.after.name,
            "before": _state(self.before),
            "after": _state(self.after),
        }

    def log(self) -> None:
        log_event(logger, "adapter changed", self.fields())


@contextmanager
def audited(root: Path, change: Change) -> Iterator[None]:
    """Writes a change's line, and then lets the block make the change. It needs the store's lock.

    In this order no crash can leave a change without its line. If the disk fails the block, the
    line is taken back.
    """
    if not change.is_visible:
        yield
        return
    path, time = root / AUDIT_FILE, datetime.now(UTC).isoformat(timespec="milliseconds")
    line = json.dumps({"version": _FORMAT_VERSION, "time": time, **change.fields()})
    with suppress(FileNotFoundError):
        if path.stat().st_size >= MAX_AUDIT_BYTES:
            path.replace(f"{path}.1")
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            unwritten = line.encode() + b"\n"
            while unwritten:
                unwritten = unwritten[file.write(unwritten) :]
            os.fsync(file.fileno())
            yield
        except OSError:
            file.truncate(size)
            raise
    change.log()


def _state(record: NameRecord) -> dict[str, Any] | None:
    if not record.current:
        return None
    state: dict[str, Any] = {"digest": record.current.digest, "tenants": record.current.tenants}
    if record.canary:
        state |= {"canary_digest": record.canary, "canary_percent": record.canary_percent}
    return state
