"""An adapter's added tokens are checked against the model's tokenizer as it is added."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import tokenizers

from octavo_api.errors import OctavoError
from octavo_api.v1.worker_pb2 import AdapterCapacity
from scheduler_service.model.added_tokens import extended_backend
from scheduler_service.peft.formats.generation import BaseVocabulary, read_generation
from scheduler_service.peft.formats.stored_file import ImportedAdapter


def test_renaming_a_token_that_a_merge_needs_is_refused(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    backend.add_tokens(["ab"])
    base = BaseVocabulary(3, {2: "ab"}, backend.token_to_id, partial(extended_backend, backend))
    file = tmp_path / "tokenizer.json"
    file.write_text(json.dumps({"added_tokens": [{"id": 2, "content": "<new>"}]}))
    imported = ImportedAdapter({"embedding": SimpleNamespace(vocab_size=3)})
    with pytest.raises(OctavoError, match="needed under its old name"):
        read_generation({file.name: file}, imported, AdapterCapacity(), base)
