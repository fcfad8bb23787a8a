"""Virtual tokens, explicit positions, and code that edits the logits."""

import copy
import queue
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import torch
from peft import PromptTuningConfig, get_peft_model

from gpu_worker.sampling.processors import Processors
from octavo import Completion, OctavoError
from octavo.client.request import build_request
from octavo_api.runtime.process import StartupError
from octavo_api.v1 import executor_pb2 as pb
from tests.support import formulas, processors
from tests.support.formulas import assert_beams, assert_follows, assert_prompt_scores, search
from tests.support.neighbour import assert_same_output, healthy_neighbour
from tests.support.option_servers import NUM_GPT2_IDS, PADDED_VOCAB_SIZE, VOCAB_SIZE
from tests.support.programs import run_octavo
from tests.support.serving import random_prompts, wait_for, wait_until_idle

pytest_plugins = ["tests.support.option_servers"]
pytestmark = pytest.mark.usefixtures("one_thread")

PROMPT, LONG_PROMPT = random_prompts([14, 50], VOCAB_SIZE, seed=4)
BASE = {"max_tokens": 6, "logprobs": True, "ignore_eos": True}
TABLE = np.random.default_rng(0).normal(0, 0.3, (20, 48)).astype(np.float32)
# They jump inside a chunk and at its edge, repeat, and end below their places.
POSITIONS = [*range(10), *range(90, 96), *[7] * 18, *range(20, 36)]


def _with_virtual_tokens(first_id):
    """Puts virtual tokens, out of order, in the first and third blocks and at the prompt's end."""
    prompt = LONG_PROMPT[:]
    for place, row in {0: 3, 15: 0, 33: 19, 34: 3, 49: 7}.items():
        prompt[place] = first_id + row
    return prompt


TUNED = _with_virtual_tokens(VOCAB_SIZE)


def test_prompt_tuning_is_pefts(roomy):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=len(TABLE))
    tuned = get_peft_model(copy.deepcopy(roomy.model), config).eval()
    tuned.prompt_encoder["default"].embedding.weight.data = torch.tensor(TABLE)
    prompt = [*range(VOCAB_SIZE, VOCAB_SIZE + len(TABLE)), *PROMPT]
    logits = {"context_logits": True, "generation_logits": True}
    completion = roomy.generate(prompt, **BASE | logits, embedding_table=TABLE)
    with torch.inference_mode():
        expected = tuned(input_ids=torch.tensor([PROMPT + completion.token_ids[:-1]])).logits[0]
    formulas.assert_close(completion.context_logits, expected[: len(prompt)])
    formulas.assert_logprobs(completion, expected[len(prompt) - 1 :], BASE | logits)
    assert completion.token_ids == expected[len(prompt) - 1 :].argmax(1).tolist()
    assert completion.token_ids != roomy.generate(PROMPT, **BASE).token_ids


def test_each_request_in_a_batch_has_its_own_table_and_positions(roomy, option_adapters):
    edits = {"repetition_penalty": 0.5, "frequency_penalty": 1.0, "no_repeat_ngram_size": 1}
    requests = [
        (PROMPT, BASE),
        (TUNED, BASE | {"embedding_table": TABLE} | edits),
        (TUNED, BASE | {"embedding_table": -TABLE, "position_ids": POSITIONS}),
        (LONG_PROMPT, BASE | {"position_ids": POSITIONS, "prompt_logprobs": True}),
        (PROMPT, BASE | {"position_ids": list(range(0, 1400, 100))}),
        (TUNED, BASE | {"embedding_table": TABLE, "adapter": "head"}),
    ]
    completions = roomy.generate_each(requests)
    for (prompt, options), completion in zip(requests, completions, strict=True):
        model = option_adapters["head"].model if "adapter" in options else roomy.model
        assert_follows(model, prompt, completion, options)
        assert_prompt_scores(model, prompt, completion, options)
    assert len({tuple(completion.token_ids) for completion in completions}) == len(requests)


def test_gpt2_takes_virtual_tokens_and_positions(wide):
    requests = [
        (LONG_PROMPT, BASE),
        (LONG_PROMPT, BASE | {"position_ids": POSITIONS, "prompt_logprobs": True}),
        (_with_virtual_tokens(PADDED_VOCAB_SIZE), BASE | {"embedding_table": TABLE}),
    ]
    completions = wide.generate_each(requests)
    for (prompt, options), completion in zip(requests, completions, strict=True):
        assert_follows(wide.model, prompt, completion, options, None, NUM_GPT2_IDS)
        assert_prompt_scores(wide.model, prompt, completion, options)
    assert len({round(completion.cumulative_logprob, 2) for completion in completions}) == 3


def test_an_output_stops_at_the_last_position(wide):
    options = {"logprobs": True, "position_ids": [0, 1, 1020]}
    completion = wide.generate(PROMPT[:3], **options)
    options["max_tokens"] = 4
    assert_follows(wide.model, PROMPT[:3], completion, options, None, NUM_GPT2_IDS)


@pytest.mark.parametrize("num_steps", [1, 7], ids=["in the prompt", "in the output"])
def test_tables_and_positions_survive_chunks_and_a_pause(tight, num_steps):
    options = BASE | {"embedding_table": TABLE, "position_ids": POSITIONS, "max_tokens": 12}
    before = tight.worker().num_steps
    with tight.hold(num_steps):
        pending = tight.enqueue(TUNED, **options, metrics=True, cache_salt=f"tuned {num_steps}")
        wait_for(lambda: tight.worker().num_steps == before + num_steps, "the first steps")
        urgent = tight.enqueue([num_steps] * 180, max_tokens=1, priority=1)
    completion = pending.result()
    assert urgent.result().finish_reason
    assert completion.metrics.num_preemptions == 1
    assert_follows(tight.model, TUNED, completion, options)


def test_beams_take_tables_and_positions(tight):
    options = {"beam_width": 5, "max_tokens": 4, "embedding_table": TABLE}
    options["position_ids"] = POSITIONS
    assert_beams(tight.generate(TUNED, **options), search(tight.model, TUNED, options))


def _changed_row(row):
    table = TABLE.copy()
    table[row] += 0.5
    return table


def _assert_reuse(served, prompt, cases, tenant):
    for change, num_cached in cases:
        completion = served.generate(prompt, **BASE | change, tenant=tenant)
        assert completion.usage.num_cached_tokens == num_cached
        assert_follows(served.model, prompt, completion, BASE | change)


def test_blocks_are_reused_only_for_equal_rows_and_extra_ids(roomy):
    table = {"embedding_table": TABLE}
    extra_ids = [int(token_id >= VOCAB_SIZE) for token_id in TUNED]
    cases = [
        (table, 0),
        (table, 48),
        ({"embedding_table": _changed_row(5)}, 48),  # The prompt does not read it.
        ({"embedding_table": _changed_row(19)}, 32),
        ({"embedding_table": _changed_row(0)}, 0),
        (table | {"extra_ids": [0] * 50}, 48),
        (table | {"extra_ids": extra_ids}, 0),
        (table | {"extra_ids": extra_ids}, 48),
        (table | {"extra_ids": [*extra_ids[:20], 2**64 - 1, *extra_ids[21:]]}, 16),
        ({"embedding_table": _changed_row(3), "extra_ids": extra_ids}, 0),
    ]
    _assert_reuse(roomy, TUNED, cases, "tables")


def test_blocks_are_reused_only_for_equal_positions(roomy):
    cases = [
        ({}, 0),
        ({"position_ids": list(range(50))}, 49),
        ({"position_ids": list(range(1, 51))}, 0),
        ({"position_ids": [*range(32), *range(40, 58)]}, 32),
        ({"position_ids": [*range(31), *range(39, 58)]}, 16),
        ({"position_ids": POSITIONS}, 0),
        ({"position_ids": POSITIONS}, 49),
        ({}, 49),
    ]
    _assert_reuse(roomy, LONG_PROMPT, cases, "positions")


def _as(function, client_id=None):
    return lambda logits, tokens: function(0, logits[None, None], [tokens], None, client_id)


@pytest.mark.parametrize("server", ["roomy", "tight"])
def test_processors_see_their_own_tokens_and_client_ids(request, server):
    served = request.getfixturevalue(server)
    names = ["force", "installed", "batched", "batched", "batched", None]
    requests = [
        (LONG_PROMPT[i : i + 14], BASE | {"logits_processor_name": name, "client_id": i or None})
        for i, name in enumerate(names)
    ]
    requests = [(prompt, options | {"max_tokens": 45}) for prompt, options in requests]
    before = served.worker().num_preemptions
    completions = served.generate_each(requests)
    assert (served.worker().num_preemptions > before) == (server == "tight")
    for (prompt, options), completion in zip(requests, completions, strict=True):
        process = options["logits_processor_name"] and _as(processors.force, options["client_id"])
        assert_follows(served.model, prompt, completion, options, process)


def test_a_batched_processor_gets_its_rows_in_one_call(roomy):
    options = BASE | {"logits_processor_name": "count_requests", "max_tokens": 30}
    *completions, _ = roomy.generate_together([(PROMPT, options)] * 3 + [(PROMPT, BASE)])
    assert [max(completion.token_ids) for completion in completions] == [103] * 3


def test_a_processor_comes_before_the_other_edits_and_works_on_beams(roomy):
    options = BASE | {"logits_processor_name": "nudge", "logit_bias": {9: 4.0}}
    options |= {"repetition_penalty": 1.5}
    drawn = options | {"temperature": 1.5, "seed": 5, "normalize_logprobs": True}
    beams = options | {"beam_width": 3}
    sampled, searched = roomy.generate_each([(PROMPT, drawn), (PROMPT, beams)])
    assert_follows(roomy.model, PROMPT, sampled, drawn, _as(processors.nudge))
    assert_beams(searched, search(roomy.model, PROMPT, beams, _as(processors.nudge)))


def test_nan_from_a_processor_bans_a_token(roomy):
    options = BASE | {"logits_processor_name": "spoil", "top_p": 0.9}
    one, none = roomy.generate_each([(PROMPT, options | {"client_id": i}) for i in (9, VOCAB_SIZE)])
    assert one.token_ids == [9] * 6
    assert (none.token_ids, none.finish_reason) == ([], "no_token_allowed")


def test_a_processor_that_raises_fails_only_its_request(roomy):
    options = BASE | {"logits_processor_name": "fail"}
    requests = [(PROMPT[:5], options | {"client_id": kind}) for kind in range(3)]
    requests += [(PROMPT[:5], options | {"client_id": 0, "beam_width": 3})]
    # This one ends before the processor would raise.
    spared, unknown = options | {"max_tokens": 5}, BASE | {"logits_processor_name": "os:system"}
    with healthy_neighbour(roomy.address):
        *errors, completion, refusal = roomy.generate_each(
            [*requests, (PROMPT[:3], spared), (PROMPT, unknown)]
        )
    for error in errors:
        assert error.code == grpc.StatusCode.ABORTED
        assert "logits processor fail raised" in error.message and "no luck" in error.message
    assert_follows(roomy.model, PROMPT[:3], completion, spared)
    assert (refusal.code, refusal.field) == (grpc.StatusCode.NOT_FOUND, "logits_processor_name")


def test_a_worker_does_not_start_with_a_processor_that_it_cannot_load(tmp_path):
    flags = ("--device", "cpu", "--port", 0, "--logits-processor", "mine=no_such_module:edit")
    result = run_octavo("worker", tmp_path, *flags)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "error: cannot load logits processor mine from no_such_module:edit" in result.stderr


@pytest.mark.parametrize(
    "setting", ["mine", "mine=", "=mine:edit", "mine=math:edit", "mine=math:pi", "mine=a b"]
)
def test_a_bad_processor_setting_is_named(setting):
    with pytest.raises(StartupError, match="mine"):
        Processors([setting])


class Session:
    """A Multiplex call, spoken as a client in another language would."""

    def __init__(self, stub):
        self.outbox = queue.Queue()
        self.call = stub.Multiplex(iter(self.outbox.get, None), timeout=60)
        self.callbacks = []
        self._news = (tagged for message in self.call for tagged in message.responses)
        self._pieces, self._outcomes = {}, {}

    def start(self, tag, prompt, options, has_callback=True):
        request = build_request(prompt, options, "")
        if has_callback:
            request.logits_callback = True
        self._pieces[tag] = []
        self.outbox.put(pb.MultiplexRequest(starts=[pb.TaggedRequest(tag=tag, request=request)]))

    def answer(self, tag, **result):
        self.outbox.put(pb.MultiplexRequest(callback_results=[{"tag": tag, **result}]))

    def result(self, tag, respond=lambda callback: None):
        """`respond` gives the fields of an answer to any callback, or None to give no answer."""
        while tag not in self._outcomes:
            tagged = next(self._news)
            if tagged.HasField("callback"):
                self.callbacks.append(tagged)
                if result := respond(tagged.callback):
                    self.answer(tagged.tag, **{"callback_id": tagged.callback.callback_id} | result)
            elif tagged.HasField("error"):
                self._outcomes[tagged.tag] = OctavoError.from_proto(tagged.error)
            else:
                self._pieces[tagged.tag] += Completion.split(tagged.response)
                if tagged.response.HasField("usage"):
                    self._outcomes[tagged.tag] = Completion.join(self._pieces[tagged.tag])
        return self._outcomes[tag]


@contextmanager
def _session(served):
    session = Session(served.stub)
    try:
        yield session
    finally:
        session.outbox.put(None)
        session.call.cancel()
    wait_until_idle(served.address)


def _nudged(callback):
    logits = torch.tensor(np.frombuffer(callback.logits, "<f4"))
    _as(processors.nudge)(logits, list(callback.token_ids))
    return {"logits": logits.numpy().tobytes()}


@pytest.mark.parametrize("server", ["roomy", "tight"])
def test_a_callback_edits_as_a_processor_does(request, server):
    served = request.getfixturevalue(server)
    drawn = BASE | {"temperature": 1.5, "seed": 5, "num_sequences": 5, "frequency_penalty": 1.0}
    drawn |= {"generation_logits": True, "prompt_logprobs": True, "top_logprobs": 2}
    beams = BASE | {"beam_width": 5, "repetition_penalty": 1.5}
    with _session(served) as session:
        session.start(1, PROMPT, drawn)
        session.start(2, PROMPT, beams)
        sampled, searched = session.result(1, _nudged), session.result(2, _nudged)
    assert_beams(searched, search(served.model, PROMPT, beams, _as(processors.nudge)))
    assert_prompt_scores(served.model, PROMPT, sampled, drawn)
    named = served.generate(PROMPT, **drawn, logits_processor_name="nudge")
    callbacks = [tagged.callback for tagged in session.callbacks if tagged.tag == 1]
    for sequence, expected in zip(sampled.sequences, named.sequences, strict=True):
        assert_same_output(sequence, expected)
        assert_follows(served.model, PROMPT, sequence, drawn, _as(processors.nudge))
        own = [callback for callback in callbacks if callback.index == sequence.index]
        assert [c.token_ids for c in own] == [PROMPT + sequence.token_ids[:i] for i in range(6)]
        shown = np.stack([np.frombuffer(callback.logits, "<f4") for callback in own])
        formulas.assert_close(shown, sequence.generation_logits)


def test_a_callback_may_ban_everything(roomy):
    nothing = {"logits": np.full(VOCAB_SIZE, np.nan, "<f4").tobytes()}
    with _session(roomy) as session:
        session.start(1, PROMPT, BASE)
        completion = session.result(1, lambda c: nothing if len(c.token_ids) == 16 else _nudged(c))
    assert (len(completion.token_ids), completion.finish_reason) == (2, "no_token_allowed")


BAD_ANSWERS = [
    ({"error": "out of ideas"}, grpc.StatusCode.ABORTED, "out of ideas"),
    ({"logits": bytes(4 * VOCAB_SIZE - 4)}, grpc.StatusCode.INVALID_ARGUMENT, "1280 bytes"),
    ({"logits": b""}, grpc.StatusCode.INVALID_ARGUMENT, "1280 bytes"),
    ({"callback_id": 999, "logits": bytes(1280)}, grpc.StatusCode.INVALID_ARGUMENT, "999"),
]


def test_a_bad_answer_fails_only_its_request(roomy):
    with healthy_neighbour(roomy.address):
        session = Session(roomy.stub)
        cases = [(bad, beams) for bad in BAD_ANSWERS for beams in ({}, {"beam_width": 3})]
        for tag, ((answer, code, phrase), beams) in enumerate(cases):
            session.start(tag, PROMPT, BASE | beams)
            error = session.result(tag, lambda c, a=answer: a if c.token_ids[15:] else _nudged(c))
            assert error.code == code and phrase in error.message
        session.outbox.put(None)
        assert not list(session.call)


def test_others_go_on_while_a_callback_waits(roomy):
    with _session(roomy) as session:
        session.start(1, PROMPT, BASE)
        session.start(2, PROMPT, BASE | {"max_tokens": 20}, has_callback=False)
        assert_follows(roomy.model, PROMPT, session.result(2), BASE | {"max_tokens": 20})
        (waiting,) = (tagged.callback for tagged in session.callbacks)
        session.answer(1, callback_id=waiting.callback_id, **_nudged(waiting))
        completion = session.result(1, _nudged)
    assert_follows(roomy.model, PROMPT, completion, BASE, _as(processors.nudge))


def test_a_callback_that_gets_no_answer_fails_its_request(wide):
    with _session(wide) as session:
        session.start(1, PROMPT, BASE)
        error = session.result(1)
        assert (error.code, error.field) == (grpc.StatusCode.DEADLINE_EXCEEDED, "logits_callback")
        (late,) = (tagged.callback for tagged in session.callbacks)
        session.answer(1, callback_id=late.callback_id, logits=late.logits)
        session.start(2, PROMPT, BASE, has_callback=False)
        assert_follows(wide.model, PROMPT, session.result(2), BASE, None, NUM_GPT2_IDS)


def test_a_callback_needs_a_multiplexed_stream(roomy):
    request = build_request(PROMPT, BASE, "")
    request.logits_callback = True
    for call in (roomy.stub.Generate, lambda request: next(roomy.stub.GenerateStream(request))):
        with pytest.raises(grpc.RpcError) as caught:
            call(request)
        assert OctavoError.from_rpc(caught.value).field == "logits_callback"
