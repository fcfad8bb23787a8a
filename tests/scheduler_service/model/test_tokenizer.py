import random
import threading
from concurrent.futures import CancelledError
from functools import cache

import pytest
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from octavo_api.errors import OctavoError
from octavo_api.runtime.process import StartupError
from octavo_api.v1 import request_pb2 as pb
from scheduler_service.model import windowed_encoding
from scheduler_service.model.tokenizer import EncodeOptions, Tokenizer, TooManyTokensError
from tests.scheduler_service.model.tokenizer_pairs import NAMES, T5, Pair, load, ours_from
from tests.support.checkpoints import SMOL

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MESSAGES = [{"role": "user", "content": "Hello 🦊"}]
CHAT = pb.Prompt(chat=pb.Chat(messages=MESSAGES))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("text", ["", " Good  morning,\nmy friend 🦊", "a</s>b<|endoftext|>c"])
def test_text_gets_the_ids_that_transformers_gives(name, text):
    ours, reference = load(name)
    assert ours.encode(text).tolist() == reference.encode(text)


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

    token_ids = ours.encode_prompt(CHAT).tolist()
    expected = reference.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert token_ids == expected
    assert (token_ids[0], token_ids.count(bos)) == (bos, 1)


def test_a_template_that_refuses_the_messages_is_the_clients_error():
    reference = AutoTokenizer.from_pretrained(SMOL)
    reference.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(OctavoError, match="roles must alternate") as caught:
        ours_from(reference).encode_prompt(CHAT)
    assert caught.value.field == "prompt.chat"


def test_truncation_and_padding_saved_with_a_tokenizer_are_ignored():
    reference = AutoTokenizer.from_pretrained(SMOL)
    reference.backend_tokenizer.enable_truncation(4)
    reference.backend_tokenizer.enable_padding(length=64)
    text = "one two three four five six"
    assert ours_from(reference).encode(text).tolist() == load(SMOL).encode(text)


def test_broken_files_stop_start_up_with_a_message():
    with pytest.raises(StartupError, match="cannot load the model's tokenizer"):
        Tokenizer({"tokenizer.json": b'{"model":'})


@pytest.mark.parametrize("name", [*NAMES, MINILM])
def test_a_text_of_many_windows_gets_the_ids_that_transformers_gives(name, monkeypatch):
    monkeypatch.setattr(windowed_encoding, "WINDOW_CHARS", 3000)
    ours, reference = load(name)
    pieces = [*"a1 \n.-é語🦊", "e\u0301", " word", "ab", " n't", "</s>", "<|endoftext|>", "\r\n"]
    generator = random.Random(0)
    for most in (1, 30, 300, 2500):
        text = ""
        while len(text) < 20_000:
            text += generator.choice(pieces) * generator.randint(1, most)
        assert ours.encode(text).tolist() == reference.encode(text, verbose=False)


@pytest.mark.parametrize("name", [NAMES[0], MINILM])
def test_a_growing_text_is_tokenised_only_where_it_is_new(name, monkeypatch):
    monkeypatch.setattr(windowed_encoding, "WINDOW_CHARS", 3000)
    made, window = [], windowed_encoding._Window
    monkeypatch.setattr(windowed_encoding, "_Window", lambda *it: made.append(1) or window(*it))
    ours, reference = load(name)
    generator = random.Random(1)

    def count_windows(text, audience):
        made.clear()
        ids = ours.encode(text, EncodeOptions(audience=audience)).tolist()
        assert ids == reference.encode(text, verbose=False)
        return len(made)

    def words(count):
        return "".join(generator.choices(["a", "1", " ", "\n", " word", "é語", "."], k=count))

    text = words(20_000)
    num_fresh = count_windows(text, b"one")
    assert count_windows(text, b"other") == num_fresh > 12
    for _ in range(5):
        text = text[: -generator.randint(1, 50)] + words(generator.randint(1, 900))
        assert count_windows(text, b"one") <= 4
    assert count_windows(text, b"") == count_windows(text, b"") >= num_fresh


@pytest.mark.parametrize("length", range(6000, 6005))
def test_a_repetitive_word_of_many_windows_is_split_as_a_whole_by_unigram(length, monkeypatch):
    monkeypatch.setattr(windowed_encoding, "WINDOW_CHARS", 3000)
    ours, reference = load(T5)
    text = "so " * 1200 + "." * length + " it goes" * 500
    assert ours.encode(text).tolist() == reference.encode(text, verbose=False)


@cache
def with_distant_effects():
    """It splits as Qwen's does, and has a token that swallows spaces, as RoBERTa's mask does."""
    reference = AutoTokenizer.from_pretrained(SMOL)
    reference.add_tokens([AddedToken("<mask>", lstrip=True, rstrip=True)], special_tokens=True)
    backend = reference.backend_tokenizer
    backend.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(r"\s*\n+|\s+(?!\S)| ?\S+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    reference = PreTrainedTokenizerFast(tokenizer_object=backend)
    return Pair(ours_from(reference), reference)


@pytest.mark.parametrize(
    ("name", "before", "repeated", "after"),
    [
        (None, "a", " ", "<mask> b"),
        (None, "a<mask>", " ", "b"),
        (None, "a\n", " ", "\nb"),
        (None, "a", "\u0301", "\u0323"),
        (MINILM, "walk", "\x01", "ing on"),
        (MINILM, "a" * 60, "\u200b", "a" * 60),
    ],
)
def test_the_end_of_a_long_run_can_change_the_ids_before_it(
    name, before, repeated, after, monkeypatch
):
    monkeypatch.setattr(windowed_encoding, "WINDOW_CHARS", 3000)
    ours, reference = load(name) if name else with_distant_effects()
    for length in (400, 900, 9000):
        for start in (0, 600, 700, 850):
            text = "so " * start + before + repeated * length + after + " it goes" * 500
            expected = reference.encode(text, verbose=False)
            assert ours.encode(text, EncodeOptions(max_tokens=len(expected))).tolist() == expected


def test_a_run_that_no_window_can_hold_is_refused():
    with pytest.raises(OctavoError, match="run of white space"):
        load(SMOL).ours.encode(" " * 2**20)


def test_a_text_that_is_far_too_long_is_not_tokenised_to_its_end():
    ours, text = load(SMOL).ours, " word" * 200_000
    with pytest.raises(TooManyTokensError) as caught:
        ours.encode(text, EncodeOptions(max_tokens=8191))
    assert 8191 < caught.value.num_tokens < 20_000
    assert len(ours.encode(text[:100_000], EncodeOptions(max_tokens=20_000))) == 20_000


def test_a_text_that_is_to_be_truncated_keeps_its_start_and_its_closing_token():
    ours, reference = load(MINILM)
    token_ids = ours.encode(" word" * 200_000, EncodeOptions(max_tokens=8, truncates=True))
    assert len(token_ids) < 20_000
    assert [*token_ids[:7], token_ids[-1]] == reference.encode(" word" * 6)


def test_an_abandoned_text_is_not_tokenised_to_its_end():
    cancelled = threading.Event()
    cancelled.set()
    with pytest.raises(CancelledError):
        load(SMOL).ours.encode(" word" * 200_000, EncodeOptions(cancelled=cancelled))
