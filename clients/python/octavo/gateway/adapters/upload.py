"""Reads an adapter from a multipart form as it arrives, so that no upload is held in memory."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from pathlib import PurePosixPath
from typing import TypeVar
from urllib.parse import unquote

from aiohttp import BodyPartReader, MultipartReader, web
from aiohttp.http import HttpProcessingError

from octavo.gateway.errors import ApiError
from octavo.gateway.operations.context import Call
from octavo_api import adapter_folder as layout
from octavo_api.v1.adapter_pb2 import AdapterFile, AddAdapterRequest

_CHUNK_BYTES = 1 << 20
_MAX_PARTS = 4096
_MAX_FIELDS, _MAX_FIELD_BYTES = 128, 4096
_FIELDS = ("name", "tenant", "public", "canary_percent")
_TRUTH = {"true": True, "1": True, "on": True, "false": False, "0": False, "off": False}
_WEIGHTS = {layout.PEFT_WEIGHTS, layout.TRTLLM_WEIGHTS}
_WANTED = {
    *_WEIGHTS,
    *(layout.PEFT_CONFIG, layout.TRTLLM_CONFIG, layout.OWNERS_FILE),
    *layout.SIDE_FILES,
}
_UNUSABLE_WEIGHTS = {layout.PEFT_PICKLE, *layout.MLX_WEIGHTS}

_T = TypeVar("_T")


class Upload:
    """A form with a few text fields and then a folder's files, of which most may be unwanted."""

    def __init__(self, call: Call) -> None:
        request = call.request
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise ApiError(415, "Content-Encoding: the body must not be compressed")
        if request.content_type != "multipart/form-data":
            raise ApiError(415, "Content-Type: must be multipart/form-data, with the files in it")
        try:
            self._reader = MultipartReader(request.headers, request.content)
        except ValueError as error:
            raise ApiError(400, f"Content-Type: {error}") from None
        call.ticket.hold(3 * _CHUNK_BYTES)
        self._request = request
        self._stall_seconds = call.services.settings.http_stall_seconds
        self._num_parts = 0
        self._part: BodyPartReader | None = None

    async def read_options(self) -> AddAdapterRequest:
        """Returns the upload's first message, from the URL and the fields before the first file."""
        fields = [*self._request.match_info.items(), *self._request.query.items()]
        while (part := await self._next_part()) and part.filename is None:
            if len(fields) >= _MAX_FIELDS:
                raise ApiError(400, f"the form may have at most {_MAX_FIELDS} text fields")
            fields.append((part.name or "", await self._read_text(part)))
        return _first_message(fields)

    async def pieces(self) -> AsyncIterator[AdapterFile]:
        """Yields the adapter's files. A trainer's other files and subfolders are passed over."""
        folders: dict[str, str] = {}
        unusable = ""
        while part := self._part:
            if part.filename is None and await self._read_text(part):
                raise ApiError(400, f"the field {part.name!r} must come before the files")
            folder, name = _locate(part.filename or "")
            is_wanted = name in _WANTED or _is_template(name)
            if is_wanted and name in folders:
                raise ApiError.invalid("files", f"{name} is given twice; send one adapter's folder")
            if is_wanted:
                folders[name] = folder
                if len(set(folders.values())) > 1:
                    problem = f"they are from more than one folder: {sorted(set(folders.values()))}"
                    raise ApiError.invalid("files", problem)
            unusable = name if name in _UNUSABLE_WEIGHTS else unusable
            async for data in self._chunks(part):
                if is_wanted:
                    yield AdapterFile(name=name, data=data)
            await self._next_part()
        if not _WEIGHTS & folders.keys():
            if unusable:
                # The scheduler refuses this file by its name, and says how to convert it.
                yield AdapterFile(name=unusable)
                return
            problem = f"{layout.EXPECTED_FILES}, in the folder itself and not in a subfolder"
            raise ApiError.invalid("files", f"the form has no weights; {problem}")

    async def _next_part(self) -> BodyPartReader | None:
        self._num_parts += 1
        if self._num_parts > _MAX_PARTS:
            raise ApiError(400, f"the form must have fewer than {_MAX_PARTS} parts")
        part = await self._read(self._reader.next())
        if isinstance(part, MultipartReader):
            raise ApiError(400, "the form must not have a multipart inside it")
        self._part = part
        return part

    async def _read_text(self, part: BodyPartReader) -> str:
        data = await anext(self._chunks(part))
        if len(data) > _MAX_FIELD_BYTES:
            raise ApiError(
                400, f"the part {part.name!r} is too long for a field, and has no filename"
            )
        try:
            return data.decode()
        except UnicodeError:
            raise ApiError(400, f"the field {part.name!r} must be UTF-8 text") from None

    async def _chunks(self, part: BodyPartReader) -> AsyncIterator[bytes]:
        """Joins what arrives into large chunks, since the scheduler pays a write for each."""
        pending = bytearray()
        while not part.at_eof():
            pending += await self._read(part.read_chunk(_CHUNK_BYTES))
            if len(pending) >= _CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
        yield bytes(pending)

    async def _read(self, reading: Awaitable[_T]) -> _T:
        try:
            async with asyncio.timeout(self._stall_seconds):
                return await reading
        except TimeoutError:
            raise ApiError(408, f"no more of the body came for {self._stall_seconds:g} s") from None
        except (
            ValueError,
            RuntimeError,
            AssertionError,
            HttpProcessingError,
            web.RequestPayloadError,
        ):
            raise ApiError(400, "the form is malformed or cut short") from None


def _locate(filename: str) -> tuple[str, str]:
    """Splits a file's name into the folder that a browser puts first, and its path in there."""
    path = PurePosixPath(unquote(filename).replace("\\", "/"))
    if len(path.parts) < 2 or _is_template(str(path)):
        return "", str(path)
    return path.parts[0], "/".join(path.parts[1:])


def _is_template(name: str) -> bool:
    folder, _, file = name.partition("/")
    is_visible = file.isprintable() and "/" not in file and not file.startswith("._")
    return folder == layout.TEMPLATE_FOLDER and file.endswith(".jinja") and is_visible


def _first_message(fields: list[tuple[str, str]]) -> AddAdapterRequest:
    message, single = AddAdapterRequest(has_more=True), dict[str, str]()
    for label, value in fields:
        name = {"tenants": "tenant"}.get(name := label.removesuffix("[]"), name)
        if name not in _FIELDS:
            raise ApiError(400, f"the field {label!r} is unknown; use {', '.join(_FIELDS)}")
        # A blank tenant or percentage is refused, since passing over it would reach more users.
        if not ((value := value.strip()) and value.isprintable()):
            raise ApiError.invalid(name, "must be printable text, and not blank")
        if name == "tenant":
            message.tenants.append(value)
        elif single.setdefault(name, value) != value:
            raise ApiError.invalid(name, "is given twice")
    if "name" not in single:
        raise ApiError.invalid("name", "is required, in the URL or in a field before the files")
    if (is_public := _TRUTH.get(single.get("public", "false").lower())) is None:
        raise ApiError.invalid("public", "must be true or false")
    message.name, message.is_public = single["name"], is_public
    if "canary_percent" in single:
        try:
            message.canary_percent = float(single["canary_percent"].removesuffix("%"))
        except ValueError:
            raise ApiError.invalid("canary_percent", "must be a number from 0 to 100") from None
    return message
