"""Models from the hub. Its client reads its variables on import, so each case is a process."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.checkpoints import GPT2

GPT2_COMMIT = "607a30d783dfa663caf39e06633721c8d4cfcd7e"
REPO, OLD, NEW = "owner/model", "a" * 40, "b" * 40

_FETCH = """
import sys
from gpu_worker.loading.files import ModelFiles
from octavo_api.runtime.process import StartupError

model, revision, what = sys.argv[1:]
try:
    files = ModelFiles(model, revision or None)
    print(files.weight_paths()[0] if what == "weights" else files.folder)
except StartupError as error:
    print("refused:", error)
"""


def fetch(home, model, revision="", what="weights", **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "HF_HUB_CACHE"}
    return subprocess.run(
        [sys.executable, "-c", _FETCH, model, revision, what],
        env=inherited | {"HF_HOME": str(home)} | variables,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout.strip()


@pytest.fixture
def snapshots(tmp_path):
    """A cache with two commits of one model."""
    repo = tmp_path / "hub" / "models--owner--model"
    (repo / "refs").mkdir(parents=True)
    for ref, commit in (("v1", OLD), ("main", NEW)):
        (repo / "refs" / ref).write_text(commit)
        folder = repo / "snapshots" / commit
        folder.mkdir(parents=True)
        (folder / "config.json").write_text("{}")
        (folder / "model.safetensors").write_text("weights")
    return repo / "snapshots"


@pytest.mark.parametrize(("revision", "commit"), [("", NEW), ("v1", OLD), (OLD, OLD)])
def test_offline_the_revision_comes_from_the_cache(tmp_path, snapshots, revision, commit):
    found = fetch(tmp_path, REPO, revision, HF_HUB_OFFLINE="1")
    assert found == str(snapshots / commit / "model.safetensors")


def test_offline_what_the_cache_lacks_is_named(tmp_path, snapshots):
    (snapshots / NEW / "model.safetensors").unlink()
    assert fetch(tmp_path, REPO, HF_HUB_OFFLINE="1").startswith(
        f"refused: {REPO} has none of model.safetensors"
    )
    answer = fetch(tmp_path, REPO, "v2", HF_HUB_OFFLINE="1")
    assert answer.startswith(f"refused: {REPO} is not a folder, HF_HUB_OFFLINE is set")
    assert answer.endswith("at revision v2")


def test_a_pinned_commit_goes_to_hf_home_and_then_works_offline(tmp_path):
    folder = tmp_path / "hub" / "models--openai-community--gpt2" / "snapshots" / GPT2_COMMIT
    assert fetch(tmp_path, GPT2, GPT2_COMMIT, "config", HF_HUB_OFFLINE="0") == str(folder)
    assert json.loads((folder / "config.json").read_text())["model_type"] == "gpt2"
    assert not list(folder.glob("*.safetensors"))

    # transformers has no need of this file, so a cache that it filled may lack it.
    (folder / "merges.txt").unlink()
    assert fetch(tmp_path, GPT2, GPT2_COMMIT, "config", HF_HUB_OFFLINE="1") == str(folder)


def test_the_token_is_sent_and_a_refusal_is_explained(tmp_path):
    tokens = []

    class GatedHub(BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.append(self.headers["Authorization"])
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        variables = {"HF_ENDPOINT": endpoint, "no_proxy": "127.0.0.1", "HF_HUB_OFFLINE": "0"}
        answer = fetch(tmp_path, REPO, HF_TOKEN="made-up", **variables)
        hub.shutdown()
    assert "Bearer made-up" in tokens
    assert answer.startswith(f"refused: {REPO}")
    assert "HF_TOKEN" in answer
