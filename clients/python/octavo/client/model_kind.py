"""Tells from a server's model info which kind of request its model answers."""

from enum import Enum

from octavo_api.v1.executor_pb2 import GetModelInfoResponse


class ModelKind(Enum):
    """Each value finishes a sentence, begun by the model's name, that refuses another kind."""

    TEXT = "generates text from text; use /v1/completions or /v1/chat/completions"
    EMBEDDINGS = "gives embeddings, and generates nothing; use /v1/embeddings, or Client.embed"
    SCORES = "gives scores, and generates nothing; use /v1/rerank, /v1/score or /classify"
    SPEECH = "takes audio; use /v1/audio/transcriptions, or Client.transcribe"

    @classmethod
    def of(cls, info: GetModelInfoResponse) -> "ModelKind":
        config = info.model_config
        if config.pooling.is_pooling_only:
            return cls.EMBEDDINGS if config.pooling.embedding_size else cls.SCORES
        return cls.SPEECH if config.encoder.feature_size else cls.TEXT
