"""The Gemma and Qwen families with images, through the real planner and runner, in float32."""

import pytest

from tests.support.in_process import Engine
from tests.support.vision import OPTIONS, chat, png, tiny_vision_model

BIDIRECTIONAL = ["gemma3", "gemma4", "gemma4_moe"]
FAMILIES = [*BIDIRECTIONAL, "gemma4_small", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]
CHATS = [
    chat("What is this?", png(70, 50, 1)),
    chat("No picture at all, but more tokens than the window holds."),
    chat("Compare ", png(9, 9, 3), png(300, 40, 4), " with ", png(33, 64, 5), ", please."),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Returns a function from a family's name to its reference and its folder."""
    made = {}

    def save(name):
        if name not in made:
            reference = tiny_vision_model(name)
            made[name] = reference, reference.save(tmp_path_factory.mktemp(name))
        return made[name]

    return save


def start(folder, **settings):
    return Engine(folder, has_tokenizer=True, **{"tokens_per_block": 16} | settings)


def assert_all_match(reference, engine, chats=CHATS, after_launch=lambda step: None, **options):
    completions = engine.generate_all([(it, OPTIONS | options) for it in chats], after_launch)
    for messages, completion in zip(chats, completions, strict=True):
        reference.assert_match(messages, completion)
    return completions


@pytest.mark.parametrize("name", FAMILIES)
def test_batched_and_chunked_with_every_tensor_used(saved, name, caplog):
    reference, folder = saved(name)
    assert_all_match(reference, start(folder, max_batch_tokens=90))
    assert "no use for" not in caplog.text
