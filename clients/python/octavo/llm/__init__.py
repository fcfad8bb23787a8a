"""TensorRT-LLM's LLM API. docs/migrating.md lists the differences."""

from octavo.executor.config import KvCacheConfig, LookaheadDecodingConfig
from octavo.llm.llm import LLM
from octavo.llm.outputs import CompletionOutput, Logprob, RequestOutput
from octavo.llm.params import GuidedDecodingParams, LoRARequest, SamplingParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "LoRARequest",
    "Logprob",
    "LookaheadDecodingConfig",
    "RequestOutput",
    "SamplingParams",
]
