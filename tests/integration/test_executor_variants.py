"""The Executor on the other kinds of decoder, against transformers."""

import pytest

from octavo import GptModelVariant, ModelType, OutputConfig, Request
from tests.integration.test_executor import PROMPT, assert_close, logits, result
from tests.support.checkpoints import tiny_model
from tests.support.deepseek import tiny_deepseek
from tests.support.executors import start_executor
from tests.support.experts import TINY_GLM
from tests.support.recurrent import recurrent_model


@pytest.mark.parametrize(
    ("make", "variant", "layers", "cache"),
    [
        (lambda: recurrent_model("mamba"), "MAMBA", (0, 2), (False, 0)),
        (lambda: recurrent_model("recurrent_gemma"), "RECURRENTGEMMA", (1, 3), (False, 0)),
        (lambda: tiny_model("glm4", **TINY_GLM), "GLM", (2, 0), (False, 0)),
        (lambda: tiny_deepseek("v3.2"), "GPT", (3, 0), (True, 18)),
    ],
    ids=["mamba", "recurrent_gemma", "glm", "deepseek"],
)
def test_the_config_describes_the_model_that_answers(tmp_path, make, variant, layers, cache):
    model = make()
    with start_executor(model, tmp_path, ModelType.DECODER_ONLY, kv_blocks=16) as executor:
        wanted = OutputConfig(return_generation_logits=True)
        ours = result(executor, Request(PROMPT, 4, output_config=wanted))
        config = executor.model_config
    expected = logits(model, ours.output_token_ids[0][:-1])[-4:]
    assert_close(ours.generation_logits[0], expected)
    assert config.model_variant is GptModelVariant[variant]
    assert (config.num_attention_layers(), config.num_rnn_layers()) == layers
    assert (config.has_key_only_cache, config.indexer_head_size) == cache
