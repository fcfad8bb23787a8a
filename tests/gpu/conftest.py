import pytest
import torch


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu_check: stands for its kind of model in make gpu-check")


@pytest.fixture(autouse=True)
def without_cudnn_attention():
    """In the reference models, cuDNN would compile again for every sequence length."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    yield
    torch.backends.cuda.enable_cudnn_sdp(was_enabled)
