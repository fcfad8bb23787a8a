"""The error for a bad step. It has its own module, so that the service needs no torch for it."""


class BadStepError(Exception):
    """The step breaks the protocol. The device is untouched, and the lease must end."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise BadStepError(problem)
