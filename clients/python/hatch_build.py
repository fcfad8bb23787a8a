"""Adds octavo_api, which the client shares with the services, to the client's wheel or sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class SharedPackageHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        is_in_sdist = (root / "PKG-INFO").exists()
        source = (root if is_in_sdist else root.parents[1] / "protos") / "octavo_api"
        target = "octavo_api" if self.target_name == "sdist" else "_octavo_client/octavo_api"
        build_data["force_include"][str(source)] = target
