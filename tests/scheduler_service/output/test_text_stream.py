from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo_api.v1 import response_pb2 as pb
from octavo_api.v1.request_pb2 import GenerateRequest
from scheduler_service.model.served_model import ServedModel
from scheduler_service.output.sequence_output import Output
from scheduler_service.output.text_stream import Detokenizer, TextStream
from tests.scheduler_service.model.tokenizer_pairs import BYTE_FALLBACK, NAMES, T5, load
from tests.support.checkpoints import GPT2, SMOL

BROKEN = "\ufffd"
FRAGMENTS = [*"ab .,'\n\t", " red", " green", "  ", " n't", "é", "🦊", "語", "한", "\u200d", BROKEN]
SPECIALS = ["</s>", "<|endoftext|>"]

seeded = settings(max_examples=100, derandomize=True, database=None, deadline=None)
texts = st.lists(st.sampled_from(FRAGMENTS + SPECIALS) | st.characters(codec="utf-8"), max_size=20)
texts = texts.map("".join)


def pieces(pair, token_ids, stops=(), preceding=()):
    """The text that each token gives, up to any stop, and then what the end gives."""
    stream, sent = TextStream(Detokenizer(pair.ours, preceding), stops), []
    for token_id in token_ids:
        sent.append(stream.push(token_id))
        if stream.matched_stop:
            break
    return [*sent, stream.flush()]


def respond(name, text, *, max_tokens=100, stops=(), prompt="Say:", is_chat=False, **fields):
    """Forces a request to write the text. Checks that streaming or not makes no difference."""
    pair = load(name)
    ours, prompt_ids = pair.ours, array("i", pair.ours.encode(prompt))
    model = ServedModel(name, (), "", b"", "", ours.num_ids, frozenset([ours.eos_token_id]), ours)
    prompt = {"chat": {}} if is_chat else {"text": prompt}
    request = GenerateRequest(stop=stops, prompt=prompt, **fields)
    streamed, whole = (Output(request, model, prompt_ids, max_tokens) for _ in range(2))

    token_ids, chunks = [*pair.encode(text), ours.eos_token_id], []
    while not streamed.finish_reason:
        for output in (streamed, whole):
            output.push(token_ids[len(chunks)], 0.0, None)
        # As a beam would be.
        whole = whole.copy()
        chunks.append(pb.SequenceOutput())
        streamed.move(chunks[-1], max_tokens)
    response = pb.SequenceOutput()
    whole.move(response, max_tokens)
    assert "".join(chunk.text for chunk in chunks) == response.text
    assert chunks[-1].finish_reason == response.finish_reason
    return [chunk.text for chunk in chunks], response.finish_reason


@pytest.mark.parametrize("name", NAMES)
def test_words_keep_their_spaces(name):
    pair, text = load(name), "translate English to German: Good morning, my friend."
    sent = pieces(pair, pair.encode(text))
    assert "".join(sent) == text
    assert sent[-1] == ""


@pytest.mark.parametrize("name", [GPT2, SMOL, BYTE_FALLBACK])
def test_a_character_is_sent_whole_with_its_last_byte(name):
    sent, reason = respond(name, "a🦊語", is_chat=True)
    assert len(sent) > 5
    assert [text for text in sent if text] == ["a", "🦊", "語"]
    assert (sent[-2], reason) == ("語", pb.FINISH_REASON_END_ID)


def test_a_character_cut_by_the_length_limit_is_replaced_once_at_the_end():
    assert respond(GPT2, "a🦊語", max_tokens=3) == (["a", "", BROKEN], pb.FINISH_REASON_LENGTH)


def test_a_cut_character_does_not_spoil_the_whole_one_before_it():
    # A whole-sequence decode replaces every byte of the run, which a stream cannot take back.
    pair = load(BYTE_FALLBACK)
    assert "".join(pieces(pair, pair.encode("a語🦊")[:-2])) == "a語" + 2 * BROKEN


@pytest.mark.parametrize("name", [T5, BYTE_FALLBACK])
def test_a_completion_keeps_its_leading_space_and_a_chat_reply_has_none(name):
    assert "".join(respond(name, "red green")[0]) == " red green"
    assert "".join(respond(name, "red green", is_chat=True)[0]) == "red green"


@pytest.mark.parametrize("prompt", ["語", "🦊🦊🦊", "a" + BROKEN, "a</s>", "a" + "</s>" * 20])
def test_a_completion_keeps_its_leading_space_whatever_ends_the_prompt(prompt):
    assert "".join(respond(BYTE_FALLBACK, "red", prompt=prompt)[0]) == " red"


@pytest.mark.parametrize("name", NAMES)
@seeded
@given(text=texts)
def test_joined_pieces_equal_the_whole_decode(name, text):
    pair = load(name)
    token_ids = pair.encode(text)
    assert "".join(pieces(pair, token_ids)) == pair.whole_text(token_ids)


@pytest.mark.parametrize("name", NAMES)
@seeded
@given(prompt=texts, text=texts)
def test_a_completion_continues_the_decode_of_its_prompt(name, prompt, text):
    pair = load(name)
    preceding, token_ids = pair.encode(prompt), pair.encode(text)
    # The clean-up of spaces cannot reach back into the prompt, so it comes after the cut.
    before, after = (
        pair.reference.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for ids in (preceding, preceding + token_ids)
    )
    expected = after[len(before) :]
    if name == T5:
        expected = pair.reference.clean_up_tokenization(expected)
    assert "".join(pieces(pair, token_ids, preceding=preceding)) == expected


@pytest.mark.parametrize("name", [GPT2, SMOL, T5])
@seeded
@given(data=st.data())
def test_any_tokens_at_all_join_to_the_whole_decode(name, data):
    pair = load(name)
    # The low ids are single bytes and special tokens.
    ids = st.integers(0, 300) | st.integers(0, pair.ours.num_ids - 1)
    token_ids = data.draw(st.lists(ids, max_size=30))
    assert "".join(pieces(pair, token_ids)) == pair.whole_text(token_ids)


@pytest.mark.parametrize(("name", "stray"), [(GPT2, "Ĭ"), (BYTE_FALLBACK, BROKEN)])
def test_a_long_run_of_broken_characters_does_not_break_the_one_after_it(name, stray):
    pair = load(name)
    stray_id, fox = pair.reference.convert_tokens_to_ids(stray), pair.encode("🦊")[-4:]
    for count in range(56, 130):
        assert "".join(pieces(pair, [stray_id] * count + fox)) == BROKEN * count + "🦊"


@pytest.mark.parametrize("name", NAMES)
def test_spaces_before_punctuation_go_only_where_transformers_removes_them(name):
    pair = load(name)
    text = "a . b ? c ! d , e ' f do n't I 'm it 's we 've we 're ' ' n"
    joined = "".join(pieces(pair, pair.encode(text)))
    assert joined == pair.whole_text(pair.encode(text))
    assert (joined == text) == (name != T5)


def test_text_whose_every_token_ends_inside_a_character_stays_whole():
    pair = load(GPT2)
    # The character is E9 86 9A, and the third token is 9A E9.
    first, middle, straddling, last = pair.reference.convert_tokens_to_ids(["é", "Ĩ", "ļé", "ļ"])
    token_ids = [first, *[middle, straddling] * 200, middle, last]
    assert "".join(pieces(pair, token_ids)) == pair.whole_text(token_ids) == "醚" * 201


@pytest.mark.parametrize("name", [GPT2, BYTE_FALLBACK])
def test_a_run_of_stray_bytes_is_decoded_in_bounded_windows(name, monkeypatch):
    pair, lengths = load(name), []
    decode = pair.ours.decode
    monkeypatch.setattr(pair.ours, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    assert "".join(pieces(pair, pair.encode("🦊")[-1:] * 1000)) == BROKEN * 1000
    assert max(lengths) < 200


def test_a_stop_string_may_begin_and_end_inside_tokens():
    sent, reason = respond(GPT2, "red green blue", stops=["een bl"])
    assert (sent, reason) == (["red", " gr", ""], pb.FINISH_REASON_STOP)


def test_held_text_is_sent_when_the_length_limit_comes_first():
    sent, reason = respond(GPT2, "red green blue", stops=["blues"], max_tokens=3)
    assert (sent, reason) == (["red", " green", " blue"], pb.FINISH_REASON_LENGTH)


def test_held_text_is_sent_when_an_end_id_comes_first():
    sent, reason = respond(GPT2, "red green blue", stops=["blues"])
    assert (sent, reason) == (["red", " green", " ", "blue"], pb.FINISH_REASON_END_ID)


def test_a_stop_on_the_last_allowed_token_is_a_stop():
    sent, reason = respond(GPT2, "red green blue", stops=["blue"], max_tokens=3)
    assert (sent, reason) == (["red", " green", " "], pb.FINISH_REASON_STOP)


def test_a_stop_string_does_not_match_in_the_prompt():
    sent, reason = respond(GPT2, " green", stops=["red", "d g"], prompt="red")
    assert ("".join(sent), reason) == (" green", pb.FINISH_REASON_END_ID)


@pytest.mark.parametrize("name", NAMES)
@seeded
@given(data=st.data())
def test_text_is_held_exactly_while_it_could_begin_a_stop_string(name, data):
    pair, letters = load(name), "ab 🦊"
    token_ids = pair.encode(data.draw(st.text(letters, min_size=4, max_size=30)))
    stops = data.draw(st.lists(st.text(letters, min_size=2, max_size=5), min_size=1, max_size=3))
    sent, unstopped = pieces(pair, token_ids, stops), pieces(pair, token_ids)
    for count in range(1, len(unstopped) + 1):
        known = "".join(unstopped[:count])
        if starts := [known.index(stop) for stop in stops if stop in known]:
            assert "".join(sent) == known[: min(starts)]
            assert len(sent) == min(count + 1, len(unstopped))
            return
        cut = next(i for i in range(len(known) + 1) if any(s.startswith(known[i:]) for s in stops))
        assert "".join(sent[:count]) == (known[:cut] if count < len(unstopped) else known)
    assert "".join(sent) == pair.whole_text(token_ids)


@pytest.mark.parametrize(
    ("stop", "shown_ids", "text", "reason"),
    [
        ("<|im_start|>", [], "a", pb.FINISH_REASON_STOP),
        ("<|im_start|>", [1], "a", pb.FINISH_REASON_STOP),
        ("<|im_start|>user", [], "a bot b", pb.FINISH_REASON_STOP),
        ("<|im_start|>user", [1], "a<|im_start|> bot b", pb.FINISH_REASON_STOP),
        ("<|im_start|>system", [], "a bot buser c", pb.FINISH_REASON_END_ID),
        ("im_start", [], "a bot buser c", pb.FINISH_REASON_END_ID),
    ],
)
def test_a_stop_string_may_spell_a_special_token(stop, shown_ids, text, reason):
    written = "a<|im_start|> bot b<|im_start|>user c<|im_start|>"
    chunks, found = respond(SMOL, written, stops=[stop], output={"shown_token_ids": shown_ids})
    assert ("".join(chunks), found) == (text, reason)


@pytest.mark.parametrize(
    ("min_tokens", "stop", "text"),
    [
        (0, ",", ""),
        (7, ",", ", 4, 5, 6, 7"),
        (8, ",", ", 4, 5, 6, 7"),
        (9, ",", ", 4, 5, 6, 7, 8"),
        (8, "7,", ", 4, 5, 6, "),
        (8, " 7", ", 4, 5, 6, 7, 8, 9"),
    ],
)
def test_no_stop_string_ends_an_output_before_its_minimum(min_tokens, stop, text):
    sampling = {"min_tokens": min_tokens}
    chunks, _ = respond(GPT2, ", 4, 5, 6, 7, 8, 9", stops=[stop], sampling=sampling)
    assert "".join(chunks) == text


def test_no_stop_word_ends_an_output_before_its_minimum():
    fields = {"stop_words": [{"ids": load(GPT2).encode(",")}], "sampling": {"min_tokens": 3}}
    chunks, reason = respond(GPT2, ", 4, 5, 6, 7", **fields)
    assert ("".join(chunks), reason) == (", 4, 5,", pb.FINISH_REASON_STOP)
