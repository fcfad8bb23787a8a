import pytest

from tests.support.http import openai_client
from tests.support.scripted_chat import start_stage


@pytest.fixture(scope="session")
def stage(tmp_path_factory):
    with start_stage(tmp_path_factory.mktemp("stage")) as stage:
        yield stage


@pytest.fixture
def client(stage):
    with openai_client(stage.url) as client:
        yield client


@pytest.fixture
def strict_client(stage):
    with openai_client(stage.strict_url, max_retries=0) as client:
        yield client
