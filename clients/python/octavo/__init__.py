"""Octavo's Python client, launcher and command line."""

from octavo import executor
from octavo.async_client import AsyncClient
from octavo.audio.segments import Segment
from octavo.audio.transcription import Transcript
from octavo.client import Client
from octavo.completion import Completion, Usage
from octavo.executor import *  # noqa: F403
from octavo.kv_index import KvEventError, KvIndex
from octavo.launcher import LaunchError, LocalServer
from octavo.multiplexer import Multiplexer
from octavo_api.block_hash import prompt_hashes
from octavo_api.channels import Credentials
from octavo_api.errors import LoraCacheFullException, OctavoError, PeftTaskNotCachedException

__all__ = [
    "AsyncClient",
    "Client",
    "Completion",
    "Credentials",
    "KvEventError",
    "KvIndex",
    "LaunchError",
    "LocalServer",
    "LoraCacheFullException",
    "Multiplexer",
    "OctavoError",
    "PeftTaskNotCachedException",
    "Segment",
    "Transcript",
    "Usage",
    "prompt_hashes",
]
__all__ += executor.__all__
