"""The Node and C++ examples, which `make clients` builds."""

import subprocess
from pathlib import Path

from tests.support.programs import skip_outside_ci

CLIENTS = Path(__file__).parents[2] / "clients"
LANGUAGES = ("node", "cpp")


def run_example(language, *arguments):
    built, command = {
        "node": (CLIENTS / "node/node_modules", ["node", CLIENTS / "node/stream.js"]),
        "cpp": (CLIENTS / "cpp/build/stream", [CLIENTS / "cpp/build/stream"]),
    }[language]
    if not built.exists():
        skip_outside_ci("needs `make clients`")
    return subprocess.run([*command, *arguments], capture_output=True, timeout=60)
