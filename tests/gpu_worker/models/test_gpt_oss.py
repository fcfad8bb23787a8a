"""gpt-oss's files and config. tests/integration/models/test_families.py serves it in every way."""

import pytest
import torch
from transformers import AutoModelForCausalLM, GptOssConfig, Mxfp4Config
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from gpu_worker.distributed.shard import Shard
from gpu_worker.loading.config import Config
from gpu_worker.models.registry import read_spec
from gpu_worker.quantization import fusing
from tests.support import parity
from tests.support.gpt_oss import save_mxfp4, tiny_gpt_oss
from tests.support.in_process import Engine
from tests.support.quantized import load_modules, open_model
from tests.support.serving import random_prompts

(PROMPT,) = random_prompts([70], 300)
OPTIONS = parity.OPTIONS | {"max_tokens": 4}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    model, folder = tiny_gpt_oss(), tmp_path_factory.mktemp("gpt-oss")
    save_mxfp4(model, folder)
    return model, folder


def test_transformers_reads_the_tests_mxfp4_files_as_the_same_model(tiny):
    model, folder = tiny
    theirs = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=Mxfp4Config(dequantize=True), dtype=torch.float32
    )
    for name, weight in model.named_parameters():
        assert torch.equal(theirs.get_parameter(name).float(), weight), name


def test_dequantised_files_give_transformers_tokens(tiny, tmp_path):
    model, _ = tiny
    model.save_pretrained(tmp_path)
    completion = Engine(tmp_path, dtype="float32").generate(PROMPT, **OPTIONS)
    parity.assert_greedy_match(model, PROMPT, completion)


@pytest.mark.parametrize("chunk_values", [1, 2 * 192 * 64, 1 << 26])
def test_experts_stay_packed_however_many_are_read_at_a_time(tiny, monkeypatch, chunk_values):
    model, folder = tiny
    monkeypatch.setattr(fusing, "_CHUNK_VALUES", chunk_values)
    assert open_model(folder)[1].quantization == "MXFP4"
    for name, target in load_modules(folder).items():
        if target.layer.num_experts:
            stored, weight = target.layer.stored, model.get_parameter(name)
            assert stored.values.nbytes == weight.numel() // 2
            assert torch.equal(stored.dense(), weight.mT.flatten(0, 1))


def test_ranks_share_the_experts_channels_in_whole_groups(tiny):
    model, folder = tiny
    spec, _, weights = open_model(folder)
    downs = [spec.load(weights, Shard(2, 1, rank)).linears()[4].matrix() for rank in (0, 1)]
    assert [it.shape[1] for it in downs] == [32, 64]
    whole = model.model.layers[0].mlp.experts.down_proj
    assert torch.equal(torch.cat(downs, 1), whole.mT.flatten(0, 1))


def test_a_config_that_omits_everything_has_transformers_defaults():
    theirs, (_, spec) = GptOssConfig(), read_spec(Config({"model_type": "gpt_oss"}))
    assert spec.layer_windows == tuple(
        theirs.sliding_window * (kind == "sliding_attention") for kind in theirs.layer_types
    )
    frequencies, amplitude = ROPE_INIT_FUNCTIONS["yarn"](theirs, "cpu")
    torch.testing.assert_close(spec.layer_ropes[0].frequencies, frequencies, atol=0, rtol=1e-5)
    assert spec.layer_ropes[0].amplitude == pytest.approx(amplitude)
    assert spec.activation[1:] == (theirs.swiglu_alpha, theirs.swiglu_limit)
    assert (spec.num_experts, spec.experts_per_token) == (128, theirs.num_experts_per_tok)
