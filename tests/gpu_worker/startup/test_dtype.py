import pytest
import torch

from gpu_worker.loading.config import Config
from gpu_worker.startup.dtype import choose_dtype
from octavo_kernels.runtime import hardware

T4, A100 = 75, 80


@pytest.fixture
def choose(monkeypatch):
    def choose(model_type, capability, stored, setting="auto"):
        monkeypatch.setattr(hardware, "card_of", lambda device: hardware.Card(capability, 1))
        config = Config({"model_type": model_type, "torch_dtype": stored})
        return choose_dtype(setting, config, torch.device("cuda"))

    return choose


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text", "glm4", "t5"])
@pytest.mark.parametrize("stored", ["float16", "bfloat16", "float32", None])
def test_a_model_that_overflows_in_float16_never_gets_it_by_default(choose, model_type, stored):
    assert choose(model_type, A100, stored) == "bfloat16"
    assert choose(model_type, T4, stored) == "float32"


def test_other_models_get_float16_from_their_config_or_on_a_t4(choose):
    assert choose("llama", A100, "float16") == choose("llama", T4, "bfloat16") == "float16"
    assert choose("llama", A100, "bfloat16") == choose("llama", A100, "float32") == "bfloat16"


def test_float16_can_still_be_asked_for_and_gets_a_warning(choose, caplog):
    assert choose("llama", T4, None, "float16") == "float16" and not caplog.text
    assert choose("gemma2", T4, None, "float16") == "float16" and "overflow" in caplog.text
