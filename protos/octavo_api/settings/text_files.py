"""Text files as people save them."""

from pathlib import Path

MAX_TEXT_FILE_BYTES = 16 << 20


def read_text(path: str | Path) -> str:
    """Reads UTF-8 or UTF-16, drops a byte-order mark, and turns CRLF into LF.

    Raises OSError or ValueError if the file cannot be read.
    """
    with Path(path).expanduser().open("rb") as file:
        data = file.read(MAX_TEXT_FILE_BYTES + 1)
    if len(data) > MAX_TEXT_FILE_BYTES:
        raise ValueError(f"it exceeds {MAX_TEXT_FILE_BYTES} bytes")
    is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeError as error:
        raise ValueError(f"{error}; save it as UTF-8") from None
