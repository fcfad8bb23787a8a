"""Tells the whole of Octavo from octavo-client, the distribution that can only call a server."""

from importlib.util import find_spec

HAS_SERVER = find_spec("scheduler_service") is not None
HOW_TO_GET_SERVER = (
    "only octavo-client is installed. Run `pip install .` at the root of Octavo's repository"
)
