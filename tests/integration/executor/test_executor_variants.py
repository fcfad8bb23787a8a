"""The Executor on the other kinds of decoder, against transformers."""

import pytest
import torch

from octavo import (
    ExecutorError,
    GptModelVariant,
    ModelType,
    MropeConfig,
    MultimodalInput,
    OutputConfig,
    Request,
)
from tests.integration.executor.test_executor import PROMPT, assert_close, logits, result
from tests.support.checkpoints import tiny_model
from tests.support.deepseek import tiny_deepseek
from tests.support.executors import start_executor
from tests.support.experts import TINY_GLM
from tests.support.recurrent import recurrent_model
from tests.support.vision import chat, png, tiny_vision_model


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


def test_placed_embeddings_with_their_rotations_and_hashes(tmp_path):
    reference = tiny_vision_model("qwen2_vl")
    prompt, own = reference.own_inputs(chat("See ", png(50, 40), " and ", png(20, 60, 1), "?"))
    rows = torch.tensor(own["multimodal_embedding"])
    # Flat, with a row for every position, as TensorRT-LLM's callers send it.
    table = torch.cat([torch.tensor(own["mrope_rotary_cos_sin"]).ravel(), torch.zeros(1 << 23)])
    mrope = MropeConfig(table, torch.tensor([[own["mrope_position_deltas"]]]))
    wanted = OutputConfig(return_generation_logits=True, return_perf_metrics=True)

    def request(word, rows=rows):
        hashes = [[word] * 8, [7] * 8]
        items = MultimodalInput(hashes, own["multimodal_positions"], own["multimodal_lengths"])
        placed = {"multimodal_embedding": rows, "multimodal_input": items, "mrope_config": mrope}
        return Request(prompt, 4, output_config=wanted, **placed)

    with start_executor(reference.model, reference.save(tmp_path), kv_blocks=64) as executor:
        first, same, other = (result(executor, request(word)) for word in (-1, -1, 2))
        with pytest.raises(ExecutorError, match="multimodal_embedding: must have the shape"):
            executor.enqueue_request(request(-1, rows.T))
    with torch.inference_mode():
        expected = reference(torch.tensor(first.output_token_ids)[:, :-1], 4).logits
    for ours in (first, same, other):
        assert_close(ours.generation_logits, expected)
    reused = [it.request_perf_metrics.kv_cache_metrics.num_reused_blocks for it in (same, other)]
    # The prompt's last token is always computed.
    assert reused == [(len(prompt) - 1) // 16, 0]
