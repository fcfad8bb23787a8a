"""The client distribution works with only its own files and the dependencies that it declares."""

import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from transformers import AutoModelForCausalLM

from tests.support.programs import assert_clear_error, clean_environment
from tests.support.served_adapters import listed, make_sample

ROOT = Path(__file__).parents[3]
CLIENT, WHOLE = (
    tomllib.loads((folder / "pyproject.toml").read_text())
    for folder in (ROOT / "clients" / "python", ROOT)
)
_ASYNC_PROGRAM = """
import asyncio, sys
from octavo import AsyncClient

async def main():
    async with AsyncClient(sys.argv[1]) as client:
        await client.generate("Hello", adapter="light", max_tokens=2)
        await client.remove_adapter("light")

asyncio.run(main())
"""


def installed_paths(requirements):
    """The top-level files and folders of these distributions, and of all that they require."""
    paths, seen, pending = set(), set(), list(requirements)
    while pending:
        wanted = Requirement(pending.pop())
        if wanted.name not in seen and (not wanted.marker or wanted.marker.evaluate({"extra": ""})):
            seen.add(wanted.name)
            found = distribution(wanted.name)
            pending += found.requires or []
            names = {file.parts[0] for file in found.files} - {"..", "__pycache__"}
            paths |= {found.locate_file(name) for name in names}
    return paths


@pytest.fixture(scope="module")
def client_python(tmp_path_factory):
    """Runs a Python that can import only the standard library and what the client installs."""
    site = tmp_path_factory.mktemp("client")
    for path in {ROOT / "protos/octavo_api", *installed_paths(CLIENT["project"]["dependencies"])}:
        (site / path.name).symlink_to(path)
    (site / "octavo").mkdir()
    for path in (ROOT / "clients/python/octavo").iterdir():
        if f"/octavo/{path.name}" not in CLIENT["tool"]["hatch"]["build"]["exclude"]:
            (site / "octavo" / path.name).symlink_to(path)

    def run(*arguments):
        command = [sys.executable, "-S", *map(str, arguments)]
        environment = clean_environment(PYTHONPATH=str(site))
        options = {"capture_output": True, "text": True, "timeout": 180}
        return subprocess.run(command, cwd=site, env=environment, **options)

    return run


def test_both_distributions_agree_on_versions():
    assert set(CLIENT["project"]["dependencies"]) < set(WHOLE["project"]["dependencies"])
    for field in ("version", "requires-python", "scripts"):
        assert CLIENT["project"][field] == WHOLE["project"][field]


def test_the_client_calls_a_server(client_python, chat_model, chat_server, chat_client, tmp_path):
    def run(*arguments):
        result = client_python(*arguments)
        assert result.returncode == 0, result.stderr

    model = AutoModelForCausalLM.from_pretrained(chat_model)
    make_sample(tmp_path, model, target_modules=["q_proj"])
    run("-m", "octavo", "adapter", "add", "light", tmp_path, "--server", chat_server.url)
    assert "light" in listed(chat_client)
    run("-m", "octavo", "generate", "Hello", "--max-tokens", 2, "--server", chat_server.address)
    run("-c", _ASYNC_PROGRAM, chat_server.address)
    assert "light" not in listed(chat_client)


def test_what_the_client_cannot_do_says_what_to_install(client_python, tmp_path):
    for arguments in (("serve", "a-model", "--tp", 2), ("generate", "Hi", "--model", "a-model")):
        assert_clear_error(client_python("-m", "octavo", *arguments), "`pip install .`")
    (tmp_path / "adapter_config.json").write_text("{}")
    torch.save({}, tmp_path / "adapter_model.bin")
    result = client_python(
        "-m", "octavo", "adapter", "add", "pickled", tmp_path, "--server", "unix:none"
    )
    assert_clear_error(result, "pip install torch")
