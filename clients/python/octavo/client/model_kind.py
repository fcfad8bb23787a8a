"""Tells from a server's model info which kind of request its model answers."""

from enum import Enum

from octavo_api.v1.executor_pb2 import GetModelInfoResponse


class ModelKind(Enum):
    """Each value finishes a sentence, begun by the model's name, that refuses another kind."""

    TEXT = "generates text from text; use /v1/completions or /v1/chat/completions"
    EMBEDDINGS = "gives embeddings, and generates nothing; use /v1/embeddings, or Client.embed"
    SPEECH = "takes audio; use /v1/audio/transcriptions, or Client.transcribe"

    @classmethod
    def of(cls, info: GetModelInfoResponse) -> "ModelKind":
        config = info.model_config
        if config.HasField("encoder") and not config.encoder.has_decoder:
            return cls.EMBEDDINGS
        return cls.SPEECH if config.encoder.feature_size else cls.TEXT
