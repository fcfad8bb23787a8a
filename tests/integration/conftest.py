import os

import grpc
import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from octavo import Client
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from tests.support.checkpoints import SMOL, save_tiny
from tests.support.interpreter import TRIM_IN_WORKERS
from tests.support.programs import start_local_server

# So long that a request with no max_tokens ends only when a test ends it.
LONG_CONTEXT = {"max_position_embeddings": 65536}


@pytest.fixture(scope="session")
def plain_model(tmp_path_factory):
    """It has no tokenizer, so it starts and runs the fastest."""
    return save_tiny(tmp_path_factory.mktemp("plain"), **LONG_CONTEXT)


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """Its tokenizer adds a BOS, and its chat template writes one too."""
    folder = save_tiny(tmp_path_factory.mktemp("chat"), tokenizer=SMOL, **LONG_CONTEXT)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=f"{tokenizer.bos_token} $A",
        special_tokens=[(tokenizer.bos_token, tokenizer.bos_token_id)],
    )
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def chat_server(chat_model):
    settings = {"kv_blocks": 4096, "served_model_name": ["tiny", "little"], "gateway": True}
    with start_local_server(chat_model, **settings) as server:
        yield server


@pytest.fixture(scope="session")
def plain_server(plain_model):
    with start_local_server(plain_model, kv_blocks=4096) as server:
        yield server


@pytest.fixture
def interpreting_workers(monkeypatch, tmp_path_factory):
    """Workers that the test starts run the Triton kernels, in Triton's interpreter."""
    pytest.importorskip("triton", minversion="3.9")  # older interpreters fail on new NumPy
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(TRIM_IN_WORKERS)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture
def chat_client(chat_server):
    with Client(chat_server.address) as client:
        yield client


@pytest.fixture
def plain_client(plain_server):
    with Client(plain_server.address) as client:
        yield client


@pytest.fixture
def plain_stub(plain_server):
    """With gRPC's default options, as a client in another language would have."""
    with grpc.insecure_channel(plain_server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield ExecutorStub(channel)
