"""The exception that the Executor raises."""

from octavo_api.errors import OctavoError


class ExecutorError(OctavoError, RuntimeError):
    """An OctavoError that is also a RuntimeError, which scripts for TensorRT-LLM catch."""
