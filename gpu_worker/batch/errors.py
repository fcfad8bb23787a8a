"""Apart from the ledger, so that the service can name this without importing torch."""


class BadStepError(Exception):
    """The step breaks the protocol. The device is untouched, and the lease must end."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise BadStepError(problem)
