"""Writes a batch's output file, which also records what a resumed batch can skip."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from octavo.batch.rows import BatchError, Row

_START = b'{"id": "batch_req_'
_MAX_LISTED = 20


class Results:
    """The open output file. `done_ids` are the rows that an earlier run answered."""

    def __init__(self, file: BinaryIO, done_ids: set[str]) -> None:
        self.done_ids = done_ids
        self.num_failed = 0
        self._file = file

    def add(self, row: Row, response: dict[str, Any] | None, error: dict[str, Any] | None) -> None:
        if error:
            error["line"] = row.line
            self.num_failed += 1
        entry = {"id": row.id, "custom_id": row.custom_id, "response": response, "error": error}
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._file.flush()


@contextmanager
def open_results(path: Path, rows: list[Row]) -> Iterator[Results]:
    """Opens and locks the output file.

    Answers from an earlier run are kept. Its errors are dropped, so that their rows are tried
    again.
    """
    try:
        with ExitStack() as stack:
            if path.exists() and not path.is_file():
                raise BatchError(f"--output {path} must be a plain file, which a resume can read")
            old = stack.enter_context(path.open("a+b"))
            _lock(old, path)
            target = path.resolve()
            handle, name = tempfile.mkstemp(".tmp", f"{target.name}.", target.parent)
            new = stack.enter_context(os.fdopen(handle, "wb"))
            try:
                _lock(new, path)
                done_ids = _copy_answers(old, new, path, {row.id for row in rows})
                shutil.copymode(target, name)
                os.replace(name, target)
            finally:
                Path(name).unlink(missing_ok=True)
            yield Results(new, done_ids)
    except OSError as error:
        raise BatchError(f"cannot write {path}: {error.strerror}") from None


def _lock(file: BinaryIO, path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise BatchError(f"another batch is writing {path}") from None


def _copy_answers(old: BinaryIO, new: BinaryIO, path: Path, ids: set[str]) -> set[str]:
    """Copies the successful answers, and returns their ids. Refuses another batch's output."""
    done_ids, strays = set(), []
    old.seek(0)
    for number, line in enumerate(old, 1):
        if not (text := line.removeprefix(b"\xef\xbb\xbf").strip()):
            continue
        try:
            entry = json.loads(text)
            is_error, is_known = bool(entry["error"]), entry["id"] in ids
        except (ValueError, LookupError, TypeError, RecursionError):
            # An interruption may have cut the last line short.
            if not line.endswith(b"\n") and _START.startswith(text[: len(_START)]):
                continue
            is_error = is_known = False
        if not (is_known or (is_error and text.startswith(_START))):
            strays.append(number)
        elif not is_error:
            done_ids.add(entry["id"])
            new.write(text + b"\n")
    if strays:
        listing = ", ".join(map(str, strays[:_MAX_LISTED])) + ", ..." * (len(strays) > _MAX_LISTED)
        raise BatchError(
            f"{path} has lines that answer no row of the input as it now is: {listing}. "
            "Remove them, or choose another --output."
        )
    new.flush()
    os.fsync(new.fileno())
    return done_ids
