"""How an output ends and what its text is, on a model whose output the tests dictate."""

import grpc
import pytest
from transformers import AutoTokenizer

from octavo import Client, Completion, OctavoError
from tests.support.checkpoints import GPT2
from tests.support.programs import start_local_server
from tests.support.scripted import scripted_model
from tests.support.serving import generate_all

NUM_VALID_IDS = 50257
PADDED_VOCAB_SIZE = 50432
# Each output follows a prompt that is one token.
OUTPUTS = {"A": "a🦊語!", "B": "red green blue", "C": " one two", "D": " up down", "E": " in out"}
CONFIG_END, GENERATION_ENDS, TOKENIZER_END = 30000, [30001, 30002], 50256
ENDINGS = {"B": CONFIG_END, "C": GENERATION_ENDS[0], "D": GENERATION_ENDS[1], "E": TOKENIZER_END}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(GPT2)


@pytest.fixture(scope="module")
def server(tmp_path_factory, tokenizer):
    scripts = [
        tokenizer.encode(prompt) + tokenizer.encode(output) + [ENDINGS.get(prompt, CONFIG_END)]
        for prompt, output in OUTPUTS.items()
    ]
    scripts += [[end_id, *tokenizer.encode(" after")] for end_id in ENDINGS.values()]
    model = scripted_model(
        scripts, NUM_VALID_IDS, vocab_size=PADDED_VOCAB_SIZE, eos_token_id=CONFIG_END
    )
    model.generation_config.eos_token_id = GENERATION_ENDS
    folder = tmp_path_factory.mktemp("scripted")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with start_local_server(folder, kv_blocks=64) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client


@pytest.fixture
def generate(server, client):
    """Also checks that streaming changes nothing."""

    def generate(prompt, **options):
        whole = client.generate(prompt, **options)
        assert Completion.join(list(client.stream(prompt, **options))) == whole
        assert generate_all(server.address, [prompt], **options) == [whole]
        return whole

    return generate


def test_model_info_lists_every_end_id_and_no_padding(client):
    info = client.model_info()
    assert info.end_token_ids == sorted(ENDINGS.values())
    assert info.vocab_size == NUM_VALID_IDS


@pytest.mark.parametrize("prompt", ENDINGS)
def test_every_declared_end_id_ends_the_output(generate, tokenizer, prompt):
    completion = generate(prompt, max_tokens=10)
    assert (completion.text, completion.finish_reason) == (OUTPUTS[prompt], "end_id")
    assert completion.token_ids == [*tokenizer.encode(OUTPUTS[prompt]), ENDINGS[prompt]]
    assert completion.usage.num_output_tokens == len(completion.token_ids)


@pytest.mark.parametrize("prompt", ENDINGS)
def test_ignore_eos_goes_past_every_end_id(generate, tokenizer, prompt):
    expected = [*tokenizer.encode(OUTPUTS[prompt]), ENDINGS[prompt], *tokenizer.encode(" after")]
    completion = generate(prompt, max_tokens=len(expected), ignore_eos=True)
    assert (completion.token_ids, completion.finish_reason) == (expected, "length")


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_a_stop_token_id_ends_the_output_and_leaves_no_text(generate, tokenizer, ignore_eos):
    completion = generate("B", stop_token_ids=tokenizer.encode(" green"), ignore_eos=ignore_eos)
    assert (completion.text, completion.finish_reason) == ("red", "stop")
    assert completion.token_ids == tokenizer.encode("red green")


def test_characters_that_span_tokens_are_streamed_whole(generate):
    assert generate("A").text == OUTPUTS["A"]


def test_a_character_that_max_tokens_cuts_is_replaced_once(generate, tokenizer):
    token_ids = tokenizer.encode(OUTPUTS["A"])
    texts = [generate("A", max_tokens=n).text for n in range(1, len(token_ids) + 1)]
    assert texts == [tokenizer.decode(token_ids[:n]) for n in range(1, len(token_ids) + 1)]
    assert "a\ufffd" in texts


@pytest.mark.parametrize(
    ("prompt", "stop", "max_tokens", "text", "reason"),
    [
        ("B", "een bl", 9, "red gr", "stop"),
        ("B", "blues", 3, "red green blue", "length"),
        ("B", "blues", 9, "red green blue", "end_id"),
        ("B", "blue", 3, "red green ", "stop"),
        ("B", ["blue", "d green b"], 9, "re", "stop"),
        ("B", "red", 9, "", "stop"),
        ("B", "Bred", 9, "red green blue", "end_id"),
        ("A", "🦊語", 20, "a", "stop"),
    ],
)
def test_no_part_of_a_stop_string_is_sent(generate, prompt, stop, max_tokens, text, reason):
    completion = generate(prompt, stop=stop, max_tokens=max_tokens)
    assert (completion.text, completion.finish_reason) == (text, reason)


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 1}, {"temperature": 1000}, {"top_k": 5}, {"top_p": 0.5}]
)
def test_padding_is_never_picked_though_its_logits_are_largest(client, sampling):
    completion = client.generate("Z", max_tokens=16, ignore_eos=True, seed=0, **sampling)
    assert len(completion.token_ids) == 16
    assert max(completion.token_ids) < NUM_VALID_IDS


def test_a_padding_id_is_refused_in_a_prompt(client):
    with pytest.raises(OctavoError, match=f"prompt: ids must be from 0 to {NUM_VALID_IDS - 1}"):
        client.generate([NUM_VALID_IDS])


def test_empty_text_is_refused_where_the_tokenizer_adds_no_bos(client):
    with pytest.raises(OctavoError, match="prompt: must have 1 to") as caught:
        client.generate("")
    assert caught.value.code == grpc.StatusCode.INVALID_ARGUMENT
    assert client.generate("B").text == OUTPUTS["B"]


def test_a_chat_is_refused_where_there_is_no_template(client):
    with pytest.raises(OctavoError, match="no chat template") as caught:
        client.generate([{"role": "user", "content": "Hello"}])
    assert caught.value.field == "prompt.chat"
