"""Beam search gives transformers' sequences and scores, however it is scheduled."""

import copy
from itertools import product
from math import inf
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_outputs import CausalLMOutputWithPast

from octavo import Completion
from tests.support import formulas, parity
from tests.support.checkpoints import GPT2
from tests.support.formulas import assert_beams, assert_close, search, their_beams
from tests.support.option_servers import END_ID, NUM_GPT2_IDS, VOCAB_SIZE, connect
from tests.support.programs import start_local_server
from tests.support.serving import random_prompts, wait_for, wait_until_idle

pytest_plugins = ["tests.support.option_servers"]
pytestmark = pytest.mark.usefixtures("one_thread")

# The beams fork inside a block, and then cross into the next.
PROMPT, LONG_PROMPT = random_prompts([27, 75], VOCAB_SIZE, seed=1)
BASE = {"beam_width": 4, "max_tokens": 10}
ENDING = BASE | {"logit_bias": {END_ID: 2.5}}
STREAM = {"max_tokens": 60, "ignore_eos": True, "metrics": True}


def _tokens(beams):
    return tuple(tuple(output) for output, *_ in beams)


@torch.inference_mode()
def _remembering(model, prompt):
    """A `forward` that computes nothing twice: twelve searches mostly try the same beams."""
    forward, first = model.forward, model(torch.tensor([prompt]), logits_to_keep=1)
    known = {(): first.logits[0]}

    def remembering_forward(input_ids, attention_mask=None, **_):
        outputs = [tuple(row[len(prompt) :]) for row in input_ids.tolist()]
        if new := sorted(set(outputs) - known.keys()):
            cache = copy.deepcopy(first.past_key_values)
            cache.batch_repeat_interleave(len(new))
            # By position: versions of transformers differ on the cache's keyword.
            logits = forward(torch.tensor(new), cache, logits_to_keep=1).logits
            known.update(zip(new, logits, strict=True))
        return CausalLMOutputWithPast(logits=torch.stack([known[output] for output in outputs]))

    return patch.object(model, "forward", remembering_forward)


def test_gpt2_beams_and_scores_are_transformers(gpt2_tokenizer):
    model = AutoModelForCausalLM.from_pretrained(GPT2, dtype="float32")
    prompt = parity.text_prompts(gpt2_tokenizer)[-1][:40]
    cases = [
        {"beam_width": width, "length_penalty": power, "max_tokens": 12, "logit_bias": bias}
        for bias, width, power in product(({}, {NUM_GPT2_IDS - 1: 12.0}), (4, 10), (0.0, 1.0, 2.0))
    ]
    settings = {"kv_blocks": 160, "adapters": False, "max_batch_size": 96, "max_batch_tokens": 96}
    with start_local_server(GPT2, **settings) as server, connect(server.address, model) as served:
        completions = served.generate_each([(prompt, options) for options in cases])
        wait_until_idle(server.address)
    with _remembering(model, prompt):
        expected = [their_beams(model, prompt, options, use_cache=False) for options in cases]
    for completion, beams in zip(completions, expected, strict=True):
        assert_beams(completion, beams)
        for beam in completion.sequences:
            assert beam.text == gpt2_tokenizer.decode(beam.token_ids, skip_special_tokens=True)
    for beams in expected[6:]:
        assert len({len(output) for output, _, reason in beams if reason == "end_id"}) > 1
    assert len({_tokens(beams) for beams in expected[9:]}) > 1


def test_early_stopping_and_length_penalty_are_transformers(roomy):
    cases = [
        ENDING | {"length_penalty": power, "early_stopping": mode}
        for power, mode in product((1.0, 0.0, 2.0, -1.0), (0, 1, 2))
    ]
    expected = [their_beams(roomy.model, PROMPT, options) for options in cases]
    assert len({_tokens(beams) for beams in expected[:3]}) == 3
    completions = roomy.generate_each([(PROMPT, options) for options in cases])
    for completion, beams in zip(completions, expected, strict=True):
        assert_beams(completion, beams)
    wait_until_idle(roomy.address)


LOOPING = BASE | {"logit_bias": dict.fromkeys(PROMPT[:2], 3.0)}
CHANGES = {
    "repetition penalty": (LOOPING, {"repetition_penalty": 3.0}),
    "2-grams": (LOOPING, {"no_repeat_ngram_size": 2}),
    "bad words": (LOOPING, {"bad_words": [PROMPT[:2], PROMPT[:1] * 2, PROMPT[1:2] * 3]}),
    "minimum": (ENDING, {"min_tokens": 6}),
    "end id": (LOOPING, {"end_id": PROMPT[0]}),
    "the end leads every beam": (BASE, {"logit_bias": {END_ID: 30.0}}),
    "one token": (BASE, {"max_tokens": 1}),
    "adapter": (BASE, {"adapter": "layers"}),
    "adapter on the head": (BASE, {"adapter": "head"}),
}


@pytest.mark.parametrize("case", CHANGES)
def test_beams_with_another_option_are_transformers(roomy, option_adapters, case):
    base, change = CHANGES[case]
    without, completion = roomy.generate_each([(PROMPT, base), (PROMPT, base | change)])
    model = option_adapters[change["adapter"]].model if "adapter" in change else roomy.model
    assert_beams(completion, their_beams(model, PROMPT, base | change))
    assert [b.token_ids for b in completion.sequences] != [b.token_ids for b in without.sequences]


def test_the_direct_search_is_transformers(option_model):
    options = ENDING | {"length_penalty": 1.0, "early_stopping": 0, "repetition_penalty": 1.5}
    ours, theirs = search(option_model, PROMPT, options), their_beams(option_model, PROMPT, options)
    assert _tokens(ours) == _tokens(theirs)
    assert_close([score for _, score, _ in ours], [score for _, score, _ in theirs])


@pytest.mark.parametrize(
    "change",
    [
        {"diversity_rate": 0.6},
        {"beam_widths": [1, 2, 6]},
        {"beam_widths": [6, 1, 3], "length_penalty": 1.0},
        {"beam_widths": [4, 2], "logit_bias": {}},
        {"presence_penalty": -1.0, "frequency_penalty": -0.5},
        {"num_sequences": 2},
        {"beam_width": 1, "mode": "beam_search"},
    ],
    ids="-".join,
)
def test_what_transformers_lacks_matches_a_direct_search(roomy, change):
    base = ENDING | {"max_tokens": 7, "min_tokens": 3}
    without, completion = roomy.generate_each([(PROMPT, base), (PROMPT, base | change)])
    assert_beams(completion, search(roomy.model, PROMPT, base | change))
    assert [b.token_ids for b in completion.sequences] != [b.token_ids for b in without.sequences]


def test_stop_words_and_stop_ids_end_single_beams(roomy):
    best, *_, worst = (output for output, *_ in search(roomy.model, PROMPT, BASE))
    options = BASE | {"stop_words": [best[3:5], [PROMPT[-1], worst[0], 5]], "length_penalty": 1.0}
    options |= {"stop_token_ids": [worst[7]]}
    expected = search(roomy.model, PROMPT, options)
    assert {reason for *_, reason in expected} == {"stop", "length"}
    assert_beams(roomy.generate(PROMPT, **options), expected)


def test_a_stop_string_ends_single_beams_and_no_beam_has_a_padding_id(wide, gpt2_tokenizer):
    decode, prompt = gpt2_tokenizer.decode, gpt2_tokenizer.encode("Fold the sheet")
    options = {"beam_width": 3, "max_tokens": 5}
    best = wide.generate(prompt, **options).token_ids
    # It begins inside one token and ends inside the next.
    stop = decode(best[1:2])[-2:] + decode(best[2:3])[:2]
    expected = search(
        wide.model, prompt, options, None, NUM_GPT2_IDS, lambda output: stop in decode(output)
    )
    assert {reason for *_, reason in expected} == {"stop", "length"}
    completion = wide.generate(prompt, **options, stop=stop)
    assert_beams(completion, expected)
    for beam in completion.sequences:
        assert beam.text == decode(beam.token_ids).partition(stop)[0]


def test_a_stream_shows_whole_beams_as_they_stand(roomy):
    with roomy.hold(after_steps=4):
        pending = roomy.start(PROMPT, **BASE, logprobs=True, tenant="streamed")
        while len((response := pending.read()).outputs[0].token_ids) < 4:
            pass
    so_far = search(roomy.model, PROMPT, BASE | {"max_tokens": 4})
    shown = Completion.join(Completion.split(response))
    assert_beams(shown, [(output, score, None) for output, score, _ in so_far])
    completion = pending.result()
    assert_beams(completion, their_beams(roomy.model, PROMPT, BASE))
    assert [r.HasField("usage") for r in pending.responses].count(True) == 1
    assert completion.usage.num_output_tokens == 4 * 10


def test_a_stream_in_bulk_has_only_the_first_beams_and_the_last(roomy):
    pending = roomy.start(PROMPT, **BASE, in_bulk=True)
    assert_beams(pending.result(), their_beams(roomy.model, PROMPT, BASE))
    assert len(pending.responses) <= 2


@pytest.mark.parametrize("server", ["roomy", "tight"])
def test_each_beam_has_its_own_logprobs_and_logits(request, server):
    served = request.getfixturevalue(server)
    options = ENDING | {"length_penalty": 1.0, "repetition_penalty": 1.2, "early_stopping": 0}
    outputs = {"logprobs": True, "top_logprobs": 3, "generation_logits": True}
    outputs |= {"prompt_logprobs": True, "context_logits": True}
    completion = served.generate(PROMPT, **options | outputs)
    assert_beams(completion, their_beams(served.model, PROMPT, options))
    assert len({len(beam.token_ids) for beam in completion.sequences}) > 1
    formulas.assert_prompt_scores(served.model, PROMPT, completion, outputs)
    for beam in completion.sequences:
        logits = formulas.output_logits(served.model, PROMPT, beam.token_ids)
        formulas.assert_logprobs(beam, logits, outputs)


def test_different_widths_share_a_batch_with_plain_requests(roomy):
    searches = [(PROMPT[:n], BASE | {"beam_width": w}) for n, w in ((1, 2), (16, 3), (17, 9))]
    plain = {"max_tokens": 30, "logprobs": True}
    with roomy.recording() as steps:
        # A search runs every other step, so the order of arrival decides which ones meet.
        with roomy.hold():
            pending = [roomy.enqueue(prompt, **own) for prompt, own in [*searches, (PROMPT, plain)]]
        *completions, neighbour = [one.result() for one in pending]
    # More than any one search has, with the plain request.
    assert max(step.num_generation_rows for step in steps) > 9 + 1
    for (prompt, options), completion in zip(searches, completions, strict=True):
        assert_beams(completion, their_beams(roomy.model, prompt, options))
    formulas.assert_follows(roomy.model, PROMPT, neighbour, plain)


def test_beams_share_the_prompts_blocks(roomy):
    with roomy.recording() as steps:
        roomy.generate(LONG_PROMPT, beam_width=8, max_tokens=5, tenant="forked")
    assert sum(step.num_context_tokens for step in steps) == len(LONG_PROMPT)
    # Four full ones, and at most one more for each beam.
    assert 4 + 1 < max(step.kv_cache.used_num_blocks for step in steps) <= 4 + 8


@pytest.mark.parametrize(
    "searches",
    [
        [(PROMPT, BASE | {"beam_width": 7})],
        [(LONG_PROMPT * 2, BASE | {"max_tokens": 14})],
        [(LONG_PROMPT, BASE | {"adapter": "layers"}), (PROMPT, ENDING), (LONG_PROMPT[1:], BASE)],
    ],
    ids=["slots", "blocks", "rivals"],
)
def test_beams_that_do_not_fit_at_once_give_the_same_answer(tight, option_adapters, searches):
    completions = tight.generate_each([(p, o | {"metrics": True}) for p, o in searches])
    for (prompt, options), completion in zip(searches, completions, strict=True):
        model = option_adapters["layers"].model if "adapter" in options else tight.model
        assert_beams(completion, their_beams(model, prompt, options))
    if len(searches) == 1:
        assert completions[0].metrics.num_preemptions
    wait_until_idle(tight.address)


def test_a_search_that_will_widen_keeps_its_slots_from_later_requests(tight):
    options = {"beam_widths": [1, 1, 4], "max_tokens": 6, "metrics": True}
    with tight.hold():
        pending = [tight.enqueue(PROMPT[:5], **options), tight.enqueue([5], **STREAM)]
    searched, plain = (one.result() for one in pending)
    assert_beams(searched, search(tight.model, PROMPT[:5], options))
    assert searched.metrics.last_step < plain.metrics.first_step


def test_beams_take_turns_while_another_request_runs(tight):
    options = BASE | {"max_tokens": 5}
    with tight.hold(after_steps=1):
        pending = [tight.start(PROMPT[:5], **options, metrics=True)]
        wait_for(lambda: tight.worker().num_running == 4, "the beams to take every slot")
        pending.append(tight.enqueue([5], **STREAM, priority=1))
    searched, plain = (one.result() for one in pending)
    assert_beams(searched, their_beams(tight.model, PROMPT[:5], options))
    assert searched.metrics.num_preemptions
    assert searched.metrics.last_step < plain.metrics.last_step


def test_a_cancel_gives_the_beams_as_they_stand(roomy):
    options = BASE | {"length_penalty": 1.0}
    with roomy.hold(after_steps=3):
        pending = roomy.start(PROMPT, **options, generation_logits=True, request_id="search")
        while len(pending.read().outputs[0].token_ids) < 3:
            pass
        assert roomy.client.cancel("search")
        completion = pending.result()
    so_far = search(roomy.model, PROMPT, options | {"max_tokens": 3})
    assert_beams(completion, [(output, score, "cancelled") for output, score, _ in so_far])
    for beam in completion.sequences:
        logits = formulas.output_logits(roomy.model, PROMPT, beam.token_ids)
        assert_close(beam.generation_logits, logits)
    wait_until_idle(roomy.address)


def test_a_search_that_times_out_or_loses_its_client_frees_its_beams(tight):
    options = {"beam_width": 7, "max_tokens": 100, "ignore_eos": True}
    with tight.hold(after_steps=6):
        completion = tight.generate(PROMPT, **options, allotted_time_ms=400)
    assert [beam.finish_reason for beam in completion.sequences] == ["timed_out"] * 7
    # On a busy machine the time may run out before the first token.
    if length := len(completion.token_ids):
        so_far = search(tight.model, PROMPT, options | {"max_tokens": length})
        assert_beams(completion, [(output, score, "timed_out") for output, score, _ in so_far])

    with tight.hold(after_steps=6):
        pending = tight.start(PROMPT, **options)
        wait_for(lambda: tight.num_sequences() == 7, "the beams to fork")
        assert pending.call.cancel()
        wait_for(lambda: not tight.num_sequences(), "the beams to go")
    wait_until_idle(tight.address)


def test_places_that_bans_leave_no_beam_for_are_empty(roomy):
    bias = {token_id: -inf for token_id in range(VOCAB_SIZE) if token_id not in (5, 6)}
    options = BASE | {"logit_bias": bias, "no_repeat_ngram_size": 1}
    beams = roomy.generate([7, 8], **options).sequences
    assert sorted(beam.token_ids for beam in beams[:2]) == [[5, 6], [6, 5]]
    assert [(beam.token_ids, beam.beam_score) for beam in beams[2:]] == [([], -inf)] * 2
    assert [beam.finish_reason for beam in beams] == ["no_token_allowed"] * 4
    wait_until_idle(roomy.address)
