"""TensorRT-LLM's enumerations, with its numbering."""

from dataclasses import dataclass
from enum import Enum
from typing import Self


class ModelType(Enum):
    DECODER_ONLY = 0
    ENCODER_ONLY = 1
    ENCODER_DECODER = 2


class GptModelVariant(Enum):
    GPT = 0
    GLM = 1
    MAMBA = 2
    RECURRENTGEMMA = 3


class BatchingType(Enum):
    STATIC = 0
    INFLIGHT = 1


class CapacitySchedulerPolicy(Enum):
    MAX_UTILIZATION = 0
    GUARANTEED_NO_EVICT = 1
    STATIC_BATCH = 2


class ContextChunkingPolicy(Enum):
    FIRST_COME_FIRST_SERVED = 0
    EQUAL_PROGRESS = 1


class CommunicationType(Enum):
    MPI = 0


class CommunicationMode(Enum):
    LEADER = 0
    ORCHESTRATOR = 1


class RequestType(Enum):
    REQUEST_TYPE_CONTEXT_AND_GENERATION = 0
    REQUEST_TYPE_CONTEXT_ONLY = 1
    REQUEST_TYPE_GENERATION_ONLY = 2


class RequestStage(Enum):
    QUEUED = 0
    # Stats never show this stage. They are taken after a step, and the encoder finishes within a
    # request's first step.
    ENCODER_IN_PROGRESS = 1
    CONTEXT_IN_PROGRESS = 2
    GENERATION_IN_PROGRESS = 3
    GENERATION_COMPLETE = 4


class FinishReason(Enum):
    NOT_FINISHED = 0
    END_ID = 1
    STOP_WORDS = 2
    LENGTH = 3
    TIMED_OUT = 4
    CANCELLED = 5
    # TensorRT-LLM lacks this reason. The banned words, the structured output and the post-processor
    # together allow no next token.
    NO_TOKEN_ALLOWED = 6


class GuideType(Enum):
    JSON = 0
    JSON_SCHEMA = 1
    REGEX = 2
    EBNF_GRAMMAR = 3
    STRUCTURAL_TAG = 4


class DataType(Enum):
    """The types that a model can run in, and those of a quantised KV cache."""

    FLOAT = 0
    HALF = 1
    INT8 = 2
    FP8 = 6
    BF16 = 7


@dataclass(frozen=True, slots=True)
class DecodingMode:
    """The ways of choosing tokens that requests may use. Make one with a method such as `Auto`."""

    name: str

    @classmethod
    def Auto(cls) -> Self:
        return cls("auto")

    @classmethod
    def TopK(cls) -> Self:
        return cls("top_k")

    @classmethod
    def TopP(cls) -> Self:
        return cls("top_p")

    @classmethod
    def TopKTopP(cls) -> Self:
        return cls("top_k_top_p")

    @classmethod
    def BeamSearch(cls) -> Self:
        return cls("beam_search")

    @classmethod
    def Medusa(cls) -> Self:
        return cls("medusa")

    @classmethod
    def Lookahead(cls) -> Self:
        return cls("lookahead")

    def isAuto(self) -> bool:
        return self.name == "auto"

    def isTopK(self) -> bool:
        return self.name in ("top_k", "top_k_top_p")

    def isTopP(self) -> bool:
        return self.name in ("top_p", "top_k_top_p")

    def isTopKorTopP(self) -> bool:
        return self.isTopK() or self.isTopP()

    def isTopKandTopP(self) -> bool:
        return self.isTopK() and self.isTopP()

    def isBeamSearch(self) -> bool:
        return self.name == "beam_search"

    def isMedusa(self) -> bool:
        return self.name == "medusa"

    def isLookahead(self) -> bool:
        return self.name == "lookahead"
