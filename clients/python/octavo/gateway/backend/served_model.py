"""What the gateway knows about the model: its names, its vocabulary and its reply format."""

import copy
from collections.abc import Iterable

from octavo.client.model_kind import ModelKind
from octavo.gateway.backend.defaults import RequestDefaults
from octavo.gateway.errors import ApiError
from octavo.gateway.parsers.reply_format import ReplyFormat
from octavo_api.settings.core import GatewaySettings
from octavo_api.v1 import executor_pb2 as pb

_MAX_REMEMBERED_ADAPTERS = 1 << 14


class ServedModel:
    def __init__(
        self,
        info: pb.GetModelInfoResponse,
        pages: list[pb.GetVocabularyResponse],
        settings: GatewaySettings,
    ) -> None:
        self.info = info
        self.names = list(dict.fromkeys([*info.served_names, info.model]))
        self.has_encoder = info.model_config.HasField("encoder")
        self._kind = ModelKind.of(info)
        self._tokens = [token for page in pages for token in page.tokens]
        self._special_ids = {self._tokens[i]: i for page in pages for i in page.special_ids}
        self.special_tokens = frozenset(it.decode(errors="replace") for it in self._special_ids)
        self._added_tokens: dict[int, bytes] = {}
        self._settings = settings
        self.defaults = RequestDefaults.of(settings, info.generation_config)
        self.reply_format = self._read_reply_format(info)
        # The keys are a tenant and its name for an adapter. An entry is out of date once the
        # adapter is replaced, which its template_sha256 shows.
        self.adapter_formats: dict[tuple[str, str], ReplyFormat] = {}

    def with_added_tokens(self, info: pb.GetModelInfoResponse) -> "ServedModel":
        """Returns the model as one version of an adapter sees it, given that version's info."""
        if not info.added_tokens:
            return self
        own = copy.copy(self)
        own._added_tokens = {i: text.encode() for i, text in info.added_tokens.items()}
        kept = {text: i for text, i in self._special_ids.items() if i not in own._added_tokens}
        own._special_ids = kept | {own._added_tokens[i]: i for i in info.added_special_ids}
        own.special_tokens = frozenset(it.decode(errors="replace") for it in own._special_ids)
        return own

    def learn_adapter_format(
        self, tenant: str, adapter: str, info: pb.GetModelInfoResponse
    ) -> ReplyFormat:
        if len(self.adapter_formats) >= _MAX_REMEMBERED_ADAPTERS:
            self.adapter_formats.clear()
        reply_format = self._read_reply_format(info)
        # The template's hash would not show that a later version has other added tokens.
        if not info.added_tokens:
            self.adapter_formats[tenant, adapter] = reply_format
        return reply_format

    def _read_reply_format(self, info: pb.GetModelInfoResponse) -> ReplyFormat:
        """Goes by the chat template, unless the operator has named a format."""
        settings, template = self._settings, info.chat_template
        calls = (
            info.tool_call_format
            if settings.tool_call_format == "auto"
            else settings.tool_call_format
        )
        # The response template does not describe an adapter's own chat template.
        declared = info.response_template if template == self.info.chat_template else ""
        return ReplyFormat.of(template, calls, settings.reasoning_format, declared)

    def require(self, kind: ModelKind) -> None:
        """Refuses a request for another kind of model, and names the route to use."""
        # With --pooling, a model that generates gives embeddings too.
        embeds = kind is ModelKind.EMBEDDINGS and self.info.model_config.pooling.embedding_size
        if not (kind is self._kind or embeds):
            raise ApiError.invalid("model", f"{self.names[0]} {self._kind.value}")

    def adapter(self, name: str) -> str | None:
        """Returns the adapter that a request's `model` names, or None for the base model."""
        return name if name and name not in self.names else None

    def token_bytes(self, token_id: int) -> bytes:
        if not self._tokens:
            return b"token_id:%d" % token_id
        return self._added_tokens.get(token_id) or self._tokens[token_id]

    def token_text(self, token_id: int) -> str:
        """Returns a token as text. An incomplete character is spelt in bytes, as OpenAI does."""
        data = self.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def text_bytes(self, token_id: int) -> bytes:
        """Returns the bytes that a token adds to the output text. A special token adds none."""
        data = self.token_bytes(token_id) if self._tokens else b""
        return b"" if self._special_ids.get(data) == token_id else data

    def text(self, token_ids: Iterable[int]) -> str:
        return b"".join(map(self.text_bytes, token_ids)).decode(errors="replace")

    def special_ids(self, markers: Iterable[str]) -> list[int]:
        found = (self._special_ids.get(marker.encode()) for marker in markers)
        return [token_id for token_id in found if token_id is not None]
