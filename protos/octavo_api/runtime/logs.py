"""The services' logs: lines of text, or of JSON. Neither ever holds a prompt or an output."""

import json
import logging
from collections.abc import Mapping
from datetime import UTC, datetime


def start_logging(role: str, log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines(role) if log_format == "json" else _TextLines(role))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(log_format == "json")


def log_event(logger: logging.Logger, message: str, fields: Mapping[str, object]) -> None:
    """Fields that are None or empty are left out."""
    given = {name: value for name, value in fields.items() if value not in (None, "")}
    logger.info(message, extra={"fields": given})


class _TextLines(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__(f"%(asctime)s {role}: %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        # As JSON, a value that a client chose cannot break the line.
        fields = getattr(record, "fields", {}).items()
        pairs = (f" {name}={json.dumps(value)}" for name, value in fields)
        return super().formatMessage(record) + "".join(pairs)


class _JsonLines(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat("T", "milliseconds"),
            "level": record.levelname.lower(),
            "service": self._role,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)
