"""Traced models in bfloat16 with graphs on."""

import pytest

from tests.support import parity
from tests.support.causal_types import prompts, tiny_causal_model
from tests.support.gpu import DEVICE, serve
from tests.support.serving import generate_all

pytestmark = pytest.mark.gpu


# Between them these have LayerNorms, traced norms and RoPE, a float32 router, and padded values.
@pytest.mark.parametrize("model_type", ["cohere2", "olmo2", "glm4_moe_lite"])
def test_it_is_as_close_to_float32_as_transformers_is(model_type, tmp_path, capfd):
    # Every token goes to all the experts, so that rounding cannot change its choice.
    experts = {"num_experts_per_tok": 8, "n_group": 1} if "moe" in model_type else {}
    model = tiny_causal_model(model_type, **experts)
    model.save_pretrained(tmp_path)
    sizes = {"kv_blocks": 64, "max_batch_size": 4, "max_batch_tokens": 64}
    with serve(str(tmp_path), capfd, **sizes) as address:
        answers = generate_all(address, prompts(), **parity.OPTIONS | {"max_tokens": 24})
    models = parity.with_bfloat16_copy(model.to(DEVICE))
    parity.assert_within_bound(models, model_type, prompts(), answers)
