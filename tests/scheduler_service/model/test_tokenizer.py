import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from octavo_api.errors import OctavoError
from octavo_api.runtime.process import StartupError
from octavo_api.v1 import request_pb2 as pb
from scheduler_service.model.tokenizer import Tokenizer
from tests.scheduler_service.model.tokenizer_pairs import NAMES, load, ours_from
from tests.support.checkpoints import SMOL

MESSAGES = [{"role": "user", "content": "Hello 🦊"}]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("text", ["", " Good  morning,\nmy friend 🦊", "a</s>b<|endoftext|>c"])
def test_text_gets_the_ids_that_transformers_gives(name, text):
    ours, reference = load(name)
    assert ours.encode(text) == reference.encode(text)


def test_a_chat_has_one_bos_when_both_the_template_and_the_tokenizer_add_it():
    reference = AutoTokenizer.from_pretrained(SMOL)
    reference.bos_token = "<repo_name>"
    bos = reference.bos_token_id
    reference.backend_tokenizer.post_processor = TemplateProcessing(
        "<repo_name> $A", special_tokens=[("<repo_name>", bos)]
    )
    reference.chat_template = "{{ bos_token }}" + reference.chat_template
    ours = ours_from(reference)
    assert ours.encode("Hello")[0] == bos

    token_ids = ours.encode_chat(pb.Chat(messages=MESSAGES))
    expected = reference.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert token_ids == expected
    assert (token_ids[0], token_ids.count(bos)) == (bos, 1)


def test_a_template_that_refuses_the_messages_is_the_clients_error():
    reference = AutoTokenizer.from_pretrained(SMOL)
    reference.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(OctavoError, match="roles must alternate") as caught:
        ours_from(reference).encode_chat(pb.Chat(messages=MESSAGES))
    assert caught.value.field == "prompt.chat"


def test_truncation_and_padding_saved_with_a_tokenizer_are_ignored():
    reference = AutoTokenizer.from_pretrained(SMOL)
    reference.backend_tokenizer.enable_truncation(4)
    reference.backend_tokenizer.enable_padding(length=64)
    text = "one two three four five six"
    assert ours_from(reference).encode(text) == load(SMOL).encode(text)


def test_broken_files_stop_start_up_with_a_message():
    with pytest.raises(StartupError, match="cannot load the model's tokenizer"):
        Tokenizer({"tokenizer.json": b'{"model":'})
