"""A tokenizer whose files name a class that does not describe it."""

import json

from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer, LlamaConfig

from scheduler_service.model.tokenizer import Tokenizer
from tests.support.checkpoints import SMOL


def test_a_byte_level_tokenizer_labelled_as_llamas_keeps_its_spaces(tmp_path):
    """DeepSeek-R1-Distill-Llama is saved so."""
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(tmp_path)
    LlamaConfig().save_pretrained(tmp_path)
    path = tmp_path / "tokenizer_config.json"
    labels = {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}
    path.write_text(json.dumps(json.loads(path.read_text()) | labels))
    ours = Tokenizer({file.name: file.read_bytes() for file in tmp_path.iterdir()})

    text = "Good morning,  my\nfriend"
    token_ids = list(ours.encode(text, add_special_tokens=False))
    assert token_ids == Backend.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
    assert ours.decode(token_ids) == text
