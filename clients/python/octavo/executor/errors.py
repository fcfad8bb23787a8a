"""How the Executor refuses."""

from collections.abc import Mapping

import grpc

from octavo_api.errors import OctavoError


class ExecutorError(OctavoError, RuntimeError):
    """It is a RuntimeError too, because that is what scripts for TensorRT-LLM catch."""


def refuse_unbuilt(is_used: Mapping[str, object]) -> None:
    """Raises for the first option, by name, whose value here is true."""
    for name, value in is_used.items():
        if value:
            raise ExecutorError(grpc.StatusCode.UNIMPLEMENTED, f"{name}: not built yet", name)
