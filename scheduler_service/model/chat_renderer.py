"""Chooses the chat template and the limits for a chat, and has a renderer process run it."""

import copy
import hashlib
import threading
from collections.abc import Mapping
from contextlib import suppress

import grpc

from octavo_api.errors import OctavoError
from octavo_api.runtime.process import StartupError
from octavo_api.settings.text_files import read_text
from octavo_api.v1 import request_pb2 as pb
from scheduler_service.adapter import Adapter
from scheduler_service.model.control_tokens import MarkedText
from scheduler_service.model.renderer_pool import RendererPool
from scheduler_service.model.renderer_protocol import RendererSetup, RenderJob

MAX_CPU_SECONDS = 10
MAX_ADAPTER_CPU_SECONDS = 2
# A template may write this many characters, and two more for each byte of the chat.
MAX_ADDED_CHARS = 2 << 20
# Larger chats have processes of their own, so that they cannot leave a short one without any.
MAX_SHORT_CHAT_BYTES = 32 << 10
_MAX_KNOWN_FORMATS = 1 << 14

# transformers uses a template of any other name only when a caller asks for it.
_USED_NAMES = ("tool_use", "default")


def read_template(path: str) -> str:
    try:
        if not (source := read_text(path)).strip():
            raise ValueError("it is empty")
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot use --chat-template {path}: {error}") from None
    return source


class ChatRenderer:
    """Any number of threads may use it at once."""

    def __init__(
        self, setup: RendererSetup, saved: str | Mapping[str, str] | None, override: str | None
    ) -> None:
        """`saved` is the model's template, or its named ones. `override` is the operator's."""
        self._short_pool, self._long_pool = RendererPool(setup), RendererPool(setup)
        self._saved = _used(saved if isinstance(saved, Mapping) else {"default": saved or ""})
        self._templates = {"default": override} if override else self._saved
        self._call_formats: dict[bytes, str] = {}
        self._special: list[str] | None = None
        self._markup: list[str] | None = None
        if override:
            try:
                self.render(pb.Chat(), None, threading.Event())
            except OctavoError as error:
                problem = error.message.removeprefix(f"{error.field}: ")
                raise StartupError(f"cannot use --chat-template: {problem}") from None

    def with_control_tokens(self, special: list[str], markup: list[str]) -> "ChatRenderer":
        """Returns a renderer for an adapter's vocabulary, which shares this one's processes."""
        own = copy.copy(self)
        own._special, own._markup = special, markup
        return own

    def warm_up(self) -> None:
        """Starts a process and compiles the model's templates, so that the first chat is quick."""
        with suppress(OctavoError):
            self.call_format()

    def call_format(self, adapter: Adapter | None = None) -> str:
        """Names the format of tool calls under `source`, or returns "" if that is unknown."""
        if (name := self.known_call_format(adapter)) is None:
            try:
                name = self.render(pb.Chat(), adapter, threading.Event()).text
            except OctavoError as error:
                if error.code != grpc.StatusCode.INVALID_ARGUMENT:
                    raise
                name = ""  # A model whose template is broken can still serve texts.
            if len(self._call_formats) >= _MAX_KNOWN_FORMATS:
                self._call_formats.clear()
            self._call_formats[self._digest(adapter)] = name
        return name

    def known_call_format(self, adapter: Adapter | None) -> str | None:
        """Returns what `call_format` has found before, and never blocks."""
        return self._call_formats.get(self._digest(adapter))

    def source(self, adapter: Adapter | None = None) -> str:
        """Returns the template that a chat with tools gets, or "" if chats cannot be rendered."""
        return next(iter(self._templates_of(adapter).values()), "")

    def render(
        self,
        chat: pb.Chat,
        adapter: Adapter | None,
        cancelled: threading.Event,
        image_token: str = "",
    ) -> MarkedText:
        """`image_token` is what the template writes for an image, if the chat has any."""
        if not (templates := self._templates_of(adapter)):
            raise OctavoError.invalid("prompt.chat", "the model has no chat template; send text")
        expected = chat.template_sha256
        # Added tokens can change how a reply is read, and the hash does not cover them.
        has_own_tokens = adapter and adapter.generation.added_tokens
        if expected and (has_own_tokens or expected != self._digest(adapter)):
            field = "prompt.chat.template_sha256"
            message = f"{field}: the chat template is another one now"
            raise OctavoError(grpc.StatusCode.FAILED_PRECONDITION, message, field)
        data = (_without_image_files(chat) if image_token else chat).SerializeToString()
        job = RenderJob(
            templates,
            dict(adapter.special_tokens) if adapter else {},
            image_token,
            MAX_ADDED_CHARS + 2 * len(data),
            MAX_CPU_SECONDS if templates is self._templates else MAX_ADAPTER_CPU_SECONDS,
            self._special,
            self._markup,
        )
        pool = self._short_pool if len(data) <= MAX_SHORT_CHAT_BYTES else self._long_pool
        return pool.render(job, data, cancelled)

    def _digest(self, adapter: Adapter | None) -> bytes:
        return hashlib.sha256(self.source(adapter).encode()).digest()

    def _templates_of(self, adapter: Adapter | None) -> dict[str, str]:
        own = _used(adapter.chat_templates) if adapter else {}
        # Trainers save a copy of the model's template, which the operator's override replaces too.
        return own if own and own != self._saved else self._templates


def _used(templates: Mapping[str, str]) -> dict[str, str]:
    return {name: templates[name] for name in _USED_NAMES if templates.get(name)}


def _without_image_files(chat: pb.Chat) -> pb.Chat:
    bare = pb.Chat()
    bare.CopyFrom(chat)
    for message in bare.messages:
        for part in message.parts:
            if part.HasField("image"):
                part.image = b""
    return bare
