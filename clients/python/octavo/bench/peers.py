"""Reads a peer file, which holds the rates that other servers reach on the workloads."""

import tomllib
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from octavo.bench.replay import AGENTS
from octavo.bench.workloads import WORKLOADS, BenchError
from octavo_api.settings.text_files import read_text
from octavo_api.traces import describe_first_error

STANDARD_PEERS = Path(__file__).with_name("peers.toml")
_VERSION = 1


class Setup(NamedTuple):
    """Two rates are compared only if all of these are equal."""

    device: str
    num_devices: int
    model: str
    dtype: str
    quantization: str
    kv_dtype: str


class PeerResult(BaseModel, extra="forbid", strict=True, defer_build=True):
    peer: str
    note: str = ""
    device: str
    num_devices: int = 1
    model: str
    dtype: str = "bfloat16"
    quantization: str = ""
    kv_dtype: str = ""
    rates: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]]

    @property
    def setup(self) -> Setup:
        return Setup(*(getattr(self, name) for name in Setup._fields))


class _PeerFile(BaseModel, extra="forbid", strict=True, defer_build=True):
    results: list[PeerResult]


def read_peers(path: Path) -> list[PeerResult]:
    try:
        table = tomllib.loads(read_text(path))
        if (version := table.pop("version", None)) != _VERSION:
            found = "no version" if version is None else f"version {version!r}"
            raise ValueError(f"it has {found}, and this release reads version {_VERSION}")
        results = _PeerFile.model_validate(table).results
        _check_workloads(results)
    except ValidationError as error:
        raise BenchError(f"cannot read {path}: {describe_first_error(error)}") from None
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BenchError(f"cannot read {path}: {error}") from None
    return results


def _check_workloads(results: list[PeerResult]) -> None:
    seen = set()
    for result in results:
        for name in result.rates:
            if name not in WORKLOADS and name != AGENTS:
                raise ValueError(f"{name!r} is not a workload")
            if (key := (result.peer, result.setup, name)) in seen:
                raise ValueError(f"{result.peer} has two rates for {name} on {result.model}")
            seen.add(key)
