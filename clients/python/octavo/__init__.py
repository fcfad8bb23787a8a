"""Octavo's Python client, launcher and command line."""

from octavo import executor
from octavo.audio.segments import Segment
from octavo.client.async_client import AsyncClient
from octavo.client.completion import Completion, Usage
from octavo.client.multiplexer import Multiplexer
from octavo.client.scoring import Classification, RankedDocument
from octavo.client.sync_client import Client
from octavo.client.transcription import Transcript
from octavo.executor import *  # noqa: F403
from octavo.launcher import LaunchError, LocalServer
from octavo.llm import LLM, CompletionOutput, LoRARequest, RequestOutput, SamplingParams
from octavo_api.block_hash import prompt_hashes
from octavo_api.discovery.kv_index import KvEventError, KvIndex
from octavo_api.errors import LoraCacheFullException, OctavoError, PeftTaskNotCachedException
from octavo_api.rpc.channels import Credentials

__all__ = [
    "LLM",
    "AsyncClient",
    "Classification",
    "Client",
    "Completion",
    "CompletionOutput",
    "Credentials",
    "KvEventError",
    "KvIndex",
    "LaunchError",
    "LoRARequest",
    "LocalServer",
    "LoraCacheFullException",
    "Multiplexer",
    "OctavoError",
    "PeftTaskNotCachedException",
    "RankedDocument",
    "RequestOutput",
    "SamplingParams",
    "Segment",
    "Transcript",
    "Usage",
    "prompt_hashes",
]
__all__ += executor.__all__
