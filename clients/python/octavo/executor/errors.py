"""How the Executor refuses."""

from octavo_api.errors import OctavoError


class ExecutorError(OctavoError, RuntimeError):
    """It is a RuntimeError too, because that is what scripts for TensorRT-LLM catch."""
