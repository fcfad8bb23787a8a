"""The model that this scheduler serves, and what all of its workers can take."""

import asyncio
from collections import defaultdict
from typing import TYPE_CHECKING

from octavo_api.block_hash import root_hash
from octavo_api.rpc.transport import WORKER_PROTOCOL_VERSION
from octavo_api.settings.core import SchedulerSettings
from octavo_api.v1 import worker_pb2
from octavo_api.v1.speculation_pb2 import SpeculationInfo
from scheduler_service.model.chat_renderer import read_template
from scheduler_service.model.public_prefixes import PublicPrefixes
from scheduler_service.model.served_model import RequestLimits, ServedModel
from scheduler_service.model.tokenizer import Tokenizer
from scheduler_service.model.traits import chat_traits, mismatch, traits_of

if TYPE_CHECKING:
    from octavo_api.v1.worker_pb2_grpc import WorkerAsyncStub

_READ_TIMEOUT_SECONDS = 120


class MismatchError(Exception):
    """The worker cannot serve this scheduler's requests."""


class ModelInfo:
    """The first worker to answer fixes the model, and the others must match it."""

    def __init__(self, settings: SchedulerSettings) -> None:
        self.model: ServedModel | None = None
        self.traits: dict[str, str] = {}
        self.peer_traits: dict[str, str] = {}
        self.root_hash = b""
        self.tokens_per_block = 0
        self.public_prefixes = PublicPrefixes(settings.public_prefix)
        # These describe the latest workers, even once they are gone. Every request reads them, so
        # they are worked out ahead.
        self.infos: list[worker_pb2.GetInfoResponse] = []
        self.limits: RequestLimits
        self.adapter_capacity = worker_pb2.AdapterCapacity()
        self._settings = settings
        self._chat_template = settings.chat_template and read_template(settings.chat_template)
        self._lock = asyncio.Lock()

    async def check(self, info: worker_pb2.GetInfoResponse, stub: "WorkerAsyncStub") -> ServedModel:
        if info.protocol_version != WORKER_PROTOCOL_VERSION:
            theirs, ours = traits_of(info), {"protocol version": str(WORKER_PROTOCOL_VERSION)}
            raise MismatchError(mismatch(theirs, ours))
        async with self._lock:
            if self.model is None:
                tokenizer = await self._fetch_tokenizer(stub)
                await asyncio.to_thread(self.public_prefixes.tokenize, tokenizer)
                self.model = ServedModel.of(info, tokenizer, self._settings.served_model_name)
                self.traits, self.tokens_per_block = traits_of(info), info.tokens_per_block
                self.peer_traits = self.traits | chat_traits(
                    self._chat_template, self._settings.trust_chat_text
                )
                self.peer_traits["--truncate-inputs"] = str(self._settings.truncate_inputs)
                self.root_hash = root_hash(
                    info.model_digest, info.dtype, info.tokens_per_block, info.cache_groups
                )
        if problem := mismatch(traits_of(info), self.traits):
            raise MismatchError(f"{problem} (it has {info.model})")
        return self.model

    async def _fetch_tokenizer(self, stub: "WorkerAsyncStub") -> Tokenizer | None:
        files: defaultdict[str, bytes] = defaultdict(bytes)
        request = worker_pb2.ReadTokenizerRequest()
        async for chunk in stub.ReadTokenizer(request, timeout=_READ_TIMEOUT_SECONDS):
            files[chunk.name] += chunk.data
        if not files:
            return None
        tokenizer = await asyncio.to_thread(
            Tokenizer, files, self._chat_template, self._settings.trust_chat_text
        )
        await asyncio.to_thread(tokenizer.chat.warm_up)
        return tokenizer

    def measure(self, infos: list[worker_pb2.GetInfoResponse]) -> None:
        if not infos:
            return
        self.infos, settings = infos, self._settings
        max_model_len = min(info.max_model_len for info in infos)
        max_prompt_tokens = max_model_len - 1
        if settings.chunking_policy == "none":
            max_prompt_tokens = min(max_prompt_tokens, *(info.max_batch_tokens for info in infos))
        max_encoder_tokens = min(info.model_config.encoder.max_tokens for info in infos)
        own_limit = infos[0].model_config.pooling.max_tokens or max_prompt_tokens
        self.limits = RequestLimits(
            max_model_len,
            max_prompt_tokens,
            settings.max_beam_width,
            settings.max_pin_seconds,
            settings.block_reuse,
            _speculation([info.speculation for info in infos]),
            max_encoder_tokens,
            min(info.max_batch_tokens for info in infos),
            max_encoder_tokens or min(max_prompt_tokens, own_limit),
            settings.truncate_inputs,
        )
        least = worker_pb2.AdapterCapacity()
        least.CopyFrom(infos[0].adapters)
        for name in ("num_host_pages", "num_device_pages", "max_rank"):
            setattr(least, name, min(getattr(info.adapters, name) for info in infos))
        self.adapter_capacity = least


def _speculation(infos: list[SpeculationInfo]) -> SpeculationInfo:
    """Workers may draft in different ways, or not at all, since no answer depends on it."""
    merged = SpeculationInfo()
    merged.CopyFrom(max(infos, key=lambda info: (bool(info.method), info.max_draft_tokens)))
    merged.max_external_drafts = min(info.max_external_drafts for info in infos)
    return merged
