"""The services' logs: lines of text, or of JSON. Neither ever holds a prompt or an output.

Run as a program, this module rewrites the lines on its input as JSON log lines.
"""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TextIO

from octavo_api.runtime.terminal import escape_controls

# A process that logs JSON needs these before it imports anything that draws progress bars.
NO_PROGRESS_BARS = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}
_JSON_LINE_START = '{"time": '

_announcements = logging.getLogger(f"{__name__}.announcements")


def start_logging(
    role: str, log_format: str, out: TextIO | None = None, err: TextIO | None = None
) -> None:
    """Sends logs to `err` and announcements to `out`, which default to the standard streams."""
    is_json = log_format == "json"
    handler = logging.StreamHandler(err)
    handler.setFormatter(_JsonLines(role) if is_json else _TextLines(role))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(is_json)
    announcer = logging.StreamHandler(out or sys.stdout)
    announcer.setFormatter(_JsonLines(role) if is_json else None)
    _announcements.handlers, _announcements.propagate = [announcer], False
    _announcements.setLevel(logging.INFO)


def announce(text: str) -> None:
    """Writes a line that a person or a script waits for to standard output."""
    _announcements.info(escape_controls(text))


def log_event(logger: logging.Logger, message: str, fields: Mapping[str, object]) -> None:
    """Logs a message with named fields, leaving out those that are None or empty."""
    given = {name: value for name, value in fields.items() if value not in (None, "")}
    logger.info(message, extra={"fields": given})


def wrap_stray_output(role: str) -> tuple[TextIO, TextIO]:
    """Turns whatever libraries print into JSON log lines, and returns the real output and error.

    gRPC, NCCL and torch write straight to the descriptors. A separate process reads those, since a
    thread would lose the last words of a crash, and would deadlock with a writer holding the GIL.
    """
    out, err = (os.fdopen(os.dup(descriptor), "w", buffering=1) for descriptor in (1, 2))
    reading, writing = os.pipe()
    command = [sys.executable, "-P", "-m", __name__, role]
    # In a session of its own, it outlasts a Ctrl-C and ends when its input does.
    subprocess.Popen(command, stdin=reading, stdout=err, start_new_session=True)
    os.dup2(writing, 1)
    os.dup2(writing, 2)
    os.close(reading)
    os.close(writing)
    return out, err


class _TextLines(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__(f"%(asctime)s {role}: %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        # As JSON, a value that a client chose cannot break the line.
        fields = getattr(record, "fields", {}).items()
        pairs = (f" {name}={json.dumps(value)}" for name, value in fields)
        return super().formatMessage(record) + "".join(pairs)

    def format(self, record: logging.LogRecord) -> str:
        # A message may quote a client. Once indented, its lines cannot pass for entries.
        return escape_controls(super().format(record)).replace("\n", "\n  ")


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


def _rewrite_as_json(role: str) -> None:
    formatter = _JsonLines(role)
    for data in sys.stdin.buffer:
        if not (line := data.decode(errors="backslashreplace").rstrip()):
            continue
        # A worker's other ranks inherit its descriptors, and their lines are JSON already.
        if not line.startswith(_JSON_LINE_START):
            line = formatter.format(logging.makeLogRecord({"msg": line, "levelname": "WARNING"}))
        # One write keeps the line whole among those of other processes.
        os.write(1, f"{line}\n".encode())


if __name__ == "__main__":
    _rewrite_as_json(sys.argv[1])
