"""An adapter's own chat template, from the files that transformers saves to the store."""

import json

import pytest
from grpc import StatusCode
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.scheduler_service.peft.shelf import failure

PLAIN = "{% for m in messages %}é {{ m.content }}{{ eos_token }}\n{% endfor %}"
NAMED = {"default": PLAIN, "tool_use": "{{ tools | tojson }}{{ bos_token }}"}


def save_tokenizer(folder, template, **options):
    words = Tokenizer(models.WordLevel({"<s>": 0, "<end>": 1, "?": 2}, unk_token="?"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="<end>", unk_token="?"
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder, **options)


def save_in_config(folder, template):
    """Writes what `save_jinja_files=False` does, which newer transformers no longer offer."""
    save_tokenizer(folder, None)
    if isinstance(template, dict):
        template = [{"name": name, "template": source} for name, source in template.items()]
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": template}))


@pytest.mark.parametrize("save", [save_tokenizer, save_in_config])
@pytest.mark.parametrize(
    "template", [PLAIN, NAMED, {"rag": PLAIN}], ids=["one", "named", "no default"]
)
def test_the_templates_are_those_that_transformers_loads(save, template, open_shelf, sample):
    save(sample, template)
    loaded = AutoTokenizer.from_pretrained(sample).chat_template
    adapter = open_shelf().upload(sample)
    assert adapter.chat_templates == (loaded if isinstance(loaded, dict) else {"default": loaded})
    assert adapter.special_tokens["eos_token"] == "<end>"
    assert open_shelf().acquire("a") == adapter
    other = open_shelf(state=None)
    other.add_folder(sample.parent)
    assert other.acquire("sample").digest == adapter.digest


@pytest.mark.parametrize("file_name", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_comes_before_the_tokenizers(file_name, shelf, sample):
    save_in_config(sample, "the tokenizer's")
    (sample / file_name).write_text(json.dumps({"chat_template": PLAIN}))
    assert shelf.upload(sample).chat_templates == {"default": PLAIN}
    (sample / "chat_template.jinja").write_text("the file's")
    assert shelf.upload(sample).chat_templates == {"default": "the file's"}


def test_a_template_is_part_of_the_version_however_it_was_saved(shelf, sample):
    bare = shelf.upload(sample)
    save_tokenizer(sample, None)
    assert shelf.upload(sample) == bare
    assert (bare.chat_templates, bare.special_tokens) == ({}, {})
    save_in_config(sample, PLAIN)
    first = shelf.upload(sample)
    (sample / "chat_template.jinja").write_text(PLAIN, "utf-8-sig", newline="\r\n")
    assert shelf.upload(sample) == first
    save_tokenizer(sample, PLAIN + "!")
    assert len({bare.digest, first.digest, shelf.upload(sample).digest}) == 3
    assert shelf.acquire("a", "", first.digest).chat_templates == {"default": PLAIN}


def test_special_tokens_are_read_in_each_form_that_they_are_saved_in(shelf, sample):
    config = {
        "chat_template": "{{ bos_token }}{{ eos_token }}{{ add_bos_token }}",
        "add_bos_token": True,
        "bos_token": None,
        "eos_token": {"__type": "AddedToken", "content": "</s>"},
        "pad_token": "<unread>",
    }
    (sample / "tokenizer_config.json").write_text(json.dumps(config))
    assert shelf.upload(sample).special_tokens == {"bos_token": "", "eos_token": "</s>"}


@pytest.mark.parametrize(
    ("file_name", "data", "problem"),
    [
        ("chat_template.jinja", b"\xc3(", "chat_template.jinja: cannot be read"),
        ("chat_template.jinja", b"x" * (257 << 10), "over the limit"),
        ("tokenizer_config.json", b"{", "tokenizer_config.json: is not valid JSON"),
        ("tokenizer_config.json", b"[]", "JSON object"),
        ("tokenizer_config.json", b'{"chat_template": [1]}', "must be a string"),
        ("tokenizer_config.json", b'{"chat_template": "\\ud800"}', "surrogate"),
        (
            "chat_template.json",
            json.dumps({"chat_template": dict.fromkeys(range(33), "x")}).encode(),
            "over the limit 32",
        ),
    ],
    ids=lambda value: f"{value!s:.20}",
)
def test_a_template_that_cannot_be_kept_is_refused(file_name, data, problem, shelf, sample):
    (sample / file_name).write_bytes(data)
    error = failure(shelf.upload, sample)
    assert (error.code, problem in error.message) == (StatusCode.INVALID_ARGUMENT, True)
    assert shelf.names() == []
