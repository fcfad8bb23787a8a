"""What a request can ask to be told, and how it can ask to be scheduled."""

import time
from contextlib import contextmanager

import grpc
import numpy as np
import pytest

from octavo import Client, Completion, OctavoError
from octavo.client.request import build_request
from octavo_api.v1 import stats_pb2
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from tests.support import formulas
from tests.support.formulas import assert_follows, assert_prompt_scores
from tests.support.option_servers import (
    MAX_UNREAD_LOGITS_BYTES,
    NUM_GPT2_IDS,
    PADDED_VOCAB_SIZE,
    PROCESSOR_NAMES,
    VOCAB_SIZE,
    connect,
)
from tests.support.programs import start_scheduler
from tests.support.rig import RiggedServer, RiggedWorker
from tests.support.serving import SMALL_WINDOW, random_prompts, wait_for, wait_until_idle

pytest_plugins = ["tests.support.option_servers"]
pytestmark = pytest.mark.usefixtures("one_thread")

PROMPT, LONG_PROMPT = random_prompts([20, 150], VOCAB_SIZE, seed=2)
BASE = {"max_tokens": 5, "logprobs": True, "ignore_eos": True}
SCORED = BASE | {"prompt_logprobs": True, "top_logprobs": 3}
LOGITS = {"context_logits": True, "generation_logits": True}


def _assert_all(model, prompt, completion, options, num_valid_ids=None):
    assert_prompt_scores(model, prompt, completion, options, num_valid_ids)
    for sequence in completion.sequences:
        assert_follows(model, prompt, sequence, options, None, num_valid_ids)


def test_logprobs_are_the_models_own_whatever_else_is_in_the_batch(roomy):
    edits = {"logit_bias": {9: 5.0}, "repetition_penalty": 2.0, "top_k": 2, "seed": 1}
    requests = [
        (PROMPT, BASE | {"top_logprobs": 20}),
        (PROMPT[:7], BASE),
        (PROMPT[:9], BASE | edits | {"top_logprobs": 5, "generation_logits": True}),
        (PROMPT[:3], BASE | {"top_logprobs": 1, "normalize_logprobs": True}),
        (PROMPT[:1], SCORED | LOGITS),
        (PROMPT[:2], SCORED | {"logprobs": False}),
        (PROMPT[:5], {"max_tokens": 5}),
    ]
    completions = roomy.generate_together(requests)
    for (prompt, options), completion in zip(requests, completions, strict=True):
        _assert_all(roomy.model, prompt, completion, options)
    assert not completions[1].top_logprobs and not completions[-2].logprobs
    plain = completions[-1]
    assert not (plain.logprobs or plain.prompt_logprobs or plain.prompt_token_ids or plain.metrics)


def test_a_streams_cumulative_logprob_is_the_sum_so_far(roomy):
    with roomy.hold(after_steps=1):
        pending = roomy.start(PROMPT, **BASE)
        pending.read()
    pending.result()
    outputs = [output for response in pending.responses for output in response.outputs]
    assert len(outputs) > 1
    sums = np.cumsum([sum(output.logprobs.values) for output in outputs])
    formulas.assert_close([output.cumulative_logprob for output in outputs], sums)


@pytest.mark.parametrize("adapter", [None, "layers", "head"])
def test_prompt_logprobs_are_the_same_cached_or_not(roomy, option_adapters, adapter):
    model = option_adapters[adapter].model if adapter else roomy.model
    own = {"adapter": adapter, "tenant": "scored"}
    options = SCORED | LOGITS | own
    # The rivals' rows come first, so a row with the wrong adapter would show.
    rivals = [(PROMPT, SCORED | {"adapter": name}) for name in (None, *option_adapters)]
    cold = roomy.generate_each([*rivals, (LONG_PROMPT, options)])[-1]
    assert roomy.generate(LONG_PROMPT, **BASE | own).usage.num_cached_tokens == 149
    warm = roomy.generate(LONG_PROMPT, **options, prompt_token_ids=True)
    assert warm.prompt_token_ids == LONG_PROMPT
    for completion in (cold, warm):
        _assert_all(model, LONG_PROMPT, completion, options)


def test_several_sequences_get_one_set_of_prompt_scores(tight):
    options = SCORED | LOGITS | {"num_sequences": 6, "temperature": 1, "seed": 3}
    completion = tight.generate(LONG_PROMPT[:40], **options)
    assert len(completion.sequences) == 6
    assert not any(sequence.prompt_logprobs for sequence in completion.others)
    _assert_all(tight.model, LONG_PROMPT[:40], completion, options)


@pytest.mark.parametrize(("length", "num_chunks"), [(17, 1), (32, 1), (33, 1), (33, 2)])
def test_prompt_scores_survive_a_pause_between_chunks(tight, length, num_chunks):
    prompt, options = LONG_PROMPT[:length], SCORED | LOGITS | {"metrics": True}
    before = tight.worker()
    with tight.hold(num_chunks):
        with tight.hold(num_chunks - 1):
            pending = tight.enqueue(prompt, **options, cache_salt=f"paused {length} {num_chunks}")
            # With 33 tokens it leaves the first chunk cached, and otherwise it evicts that.
            urgent = tight.enqueue([length] * (160 if length == 33 else 180), **BASE, priority=1)
        wait_for(lambda: tight.worker().num_preemptions > before.num_preemptions, "the pause")
        early = pending.read()
        assert early.prompt_logprobs.values and not early.outputs
    completion = pending.result()
    assert urgent.result().finish_reason == "length"
    assert completion.metrics.num_preemptions == 1
    _assert_all(tight.model, prompt, completion, options)


def test_padding_ids_are_never_picked_or_listed(wide):
    assert (formulas.all_logits(wide.model, PROMPT).argmax(1) >= NUM_GPT2_IDS).all()
    options = SCORED | {"top_logprobs": 20}
    cases = [options, options | {"temperature": 1, "seed": 0, "normalize_logprobs": True}]
    cases += [options | {"top_k": 3, "seed": 0, "presence_penalty": 1, "normalize_logprobs": True}]
    for case, completion in zip(
        cases, wide.generate_each([(PROMPT, c) for c in cases]), strict=True
    ):
        _assert_all(wide.model, PROMPT, completion, case, NUM_GPT2_IDS)
        tops = [*completion.top_logprobs, *completion.prompt_top_logprobs]
        assert max(map(max, tops)) < NUM_GPT2_IDS


@pytest.mark.parametrize("beams", [{}, {"beam_width": 2}], ids=["greedy", "beams"])
def test_logits_past_the_message_limit_reach_a_default_client(wide, beams):
    prompt, options = LONG_PROMPT[:64], BASE | LOGITS | beams | {"max_tokens": 22}
    completion = wide.start(prompt, **options).result()
    assert completion.context_logits.nbytes > completion.generation_logits.nbytes > 4 << 20
    assert_prompt_scores(wide.model, prompt, completion, options)
    for sequence in completion.sequences:
        logits = formulas.output_logits(wide.model, prompt, sequence.token_ids)
        formulas.assert_logprobs(sequence, logits, options)


@pytest.mark.parametrize("name", LOGITS)
def test_the_unary_call_refuses_logits(roomy, name):
    with pytest.raises(grpc.RpcError) as caught:
        roomy.stub.Generate(build_request(PROMPT, {name: True}, ""))
    error = OctavoError.from_rpc(caught.value)
    assert (error.code, error.field) == (grpc.StatusCode.INVALID_ARGUMENT, f"output.{name}")
    assert "GenerateStream" in error.message


@contextmanager
def _stalling(served):
    with grpc.insecure_channel(served.address, SMALL_WINDOW) as channel:
        yield ExecutorStub(channel)


def _wait_until_parked(served, count):
    def is_parked():
        worker = served.worker()
        return worker.num_waiting == count and worker.num_free_blocks == worker.num_blocks

    wait_for(is_parked, "the stalled requests to give up their slots")


def test_a_stalled_reader_gives_up_its_slot_and_later_gets_everything(wide):
    options = BASE | {"max_tokens": 60, "generation_logits": True, "metrics": True}
    with _stalling(wide) as stub:
        with wide.recording(is_idle_after=False) as steps:
            stalled = [wide.start(PROMPT, stub, **options) for _ in range(4)]
            wait_for(lambda: wide.num_sequences() == 4, "every slot to be taken")
            neighbour = wide.generate(PROMPT, **BASE)
            _wait_until_parked(wide, 4)
        assert_follows(wide.model, PROMPT, neighbour, BASE, None, NUM_GPT2_IDS)
        # Only so many rows of logits were ever made, of the 240 that are due.
        assert sum(step.num_new_tokens for step in steps) < 60
        completion = stalled[0].result()
    assert completion.metrics.num_preemptions >= 1
    assert_follows(wide.model, PROMPT, completion, options, None, NUM_GPT2_IDS)
    wait_until_idle(wide.address)


def test_unread_logits_are_bounded_and_their_room_comes_back(wide):
    def search(max_tokens):
        # It reserves room for all its logits at once, and the stop word then ends it early.
        options = {"beam_width": 2, "generation_logits": True, "logit_bias": {5: 99, 6: 99}}
        return wide.generate(PROMPT, **options, stop_words=[[5], [6]], max_tokens=max_tokens)

    most = MAX_UNREAD_LOGITS_BYTES // (2 * 4 * PADDED_VOCAB_SIZE)
    with _stalling(wide) as stub:
        stalled = wide.start(LONG_PROMPT, stub, **BASE | LOGITS)
        wait_for(wide.num_sequences, "it to start")
        _wait_until_parked(wide, 1)
        with pytest.raises(OctavoError, match="max_unread_logits_bytes") as caught:
            search(most)
        assert caught.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert wide.generate(PROMPT, **BASE).finish_reason == "length"
        assert stalled.call.cancel()
    wait_until_idle(wide.address)
    assert search(most).generation_logits.shape == (1, PADDED_VOCAB_SIZE)
    with pytest.raises(OctavoError, match="max_unread_logits_bytes"):
        search(most + 1)
    wait_until_idle(wide.address)


@pytest.mark.parametrize("client_id", [None, 0, 2**64 - 1])
def test_every_piece_echoes_the_client_id(roomy, client_id):
    pieces = list(roomy.client.stream(PROMPT, **SCORED, num_sequences=2, client_id=client_id))
    assert {piece.client_id for piece in pieces} == {client_id}
    assert Completion.join(pieces).client_id == client_id


def test_metrics_count_blocks_and_steps(roomy):
    options = BASE | {"max_tokens": 16, "metrics": True, "tenant": "metrics"}
    cold = roomy.generate(LONG_PROMPT[:40], **options).metrics
    before, num_steps = time.time(), roomy.worker().num_steps
    warm = roomy.generate(LONG_PROMPT[:50], **options).metrics
    counts = [
        (m.num_reused_blocks, m.num_missed_blocks, m.num_allocated_blocks) for m in (cold, warm)
    ]
    # Half of the third block is reused, by a copy.
    assert counts == [(0, 3, 4), (3, 1, 3)]
    assert (warm.first_step, warm.last_step) == (num_steps + 1, num_steps + 16)
    assert (warm.tokens_per_step, warm.num_preemptions) == (1, 0)
    times = [warm.arrival_time, warm.first_scheduled_time, warm.first_token_time]
    times = [before, *times, warm.last_token_time, time.time()]
    assert times == sorted(times)


def test_stats_follow_a_request_and_hide_other_tenants(tight):
    options = BASE | {"max_tokens": 3, "request_id": "mine"}
    with tight.recording() as steps:
        tight.generate(LONG_PROMPT[:40], **options, tenant="watched")
    first = steps[0].iteration
    assert [step.iteration for step in steps] == list(range(first, first + 5))
    assert [step.num_context_tokens for step in steps] == [16, 16, 8, 0, 0]
    assert [step.num_generation_rows for step in steps] == [0, 0, 0, 1, 1]
    assert [step.num_new_tokens for step in steps] == [0, 0, 1, 1, 1]
    assert [step.num_active for step in steps] == [1, 1, 1, 1, 0]
    assert [step.kv_cache.used_num_blocks for step in steps] == [3, 3, 3, 3, 0]
    assert {(s.max_num_active, s.kv_cache.max_num_blocks) for s in steps} == {(4, 12)}
    assert steps[-1].memory.cpu_bytes > 0
    assert not any(step.requests for step in steps)
    with Client(tight.address, tenant="watched") as client:
        own = [request for step in client.stats(first - 1) for request in step.requests]
        assert client.stats(first + 4) == []
    assert {(request.request_id, request.scheduled) for request in own} == {("mine", True)}
    assert [(r.stage, r.context_prefill_position, r.num_generated_tokens) for r in own] == [
        (stats_pb2.REQUEST_STAGE_CONTEXT_IN_PROGRESS, 16, 0),
        (stats_pb2.REQUEST_STAGE_CONTEXT_IN_PROGRESS, 32, 0),
        (stats_pb2.REQUEST_STAGE_GENERATION_IN_PROGRESS, 40, 1),
        (stats_pb2.REQUEST_STAGE_GENERATION_IN_PROGRESS, 40, 2),
        (stats_pb2.REQUEST_STAGE_GENERATION_COMPLETE, 40, 3),
    ]


def test_stats_come_in_pages(tight):
    requests = [([5], BASE | {"max_tokens": 1, "request_id": f"{i:0256}"}) for i in range(200)]
    before = tight.worker().num_steps
    with tight.recording() as steps:
        tight.generate_together(requests)
    page = tight.stub.GetStats(stats_pb2.GetStatsRequest(after_iteration=before))
    assert page.has_more and list(page.iterations) == steps[: len(page.iterations)]
    assert [s.iteration for s in steps] == list(range(before + 1, tight.worker().num_steps + 1))
    stages = [request.stage for step in steps for request in step.requests]
    assert stages.count(stats_pb2.REQUEST_STAGE_GENERATION_COMPLETE) == 200
    assert stats_pb2.REQUEST_STAGE_QUEUED in stages and steps[0].num_queued > 190


def test_model_info_gives_the_shape_and_the_limits(tight, wide):
    info, padded = tight.client.model_info(), wide.client.model_info()
    config, world = info.model_config, info.world_config
    assert (config.num_attention_layers, config.num_heads, config.num_kv_heads) == (2, 6, 2)
    assert (config.head_size, config.hidden_size, config.max_positions) == (16, 48, 192)
    assert (world.tensor_parallelism, world.pipeline_parallelism, world.device_ids) == (1, 1, [])
    assert (info.tokens_per_block, info.max_batch_size, info.max_batch_tokens) == (16, 4, 16)
    assert (info.max_model_len, info.max_prompt_tokens, info.max_beam_width) == (192, 191, 64)
    assert info.logits_processors == PROCESSOR_NAMES
    assert padded.vocab_size == NUM_GPT2_IDS
    assert padded.model_config.vocab_size_padded == PADDED_VOCAB_SIZE


def test_a_request_ends_with_what_it_has_when_its_time_is_up(roomy):
    options = BASE | {"max_tokens": 50, "num_sequences": 2}
    whole = roomy.generate(PROMPT, **options, allotted_time_ms=2**32 - 1)
    assert whole.finish_reason == "length"
    with roomy.hold(after_steps=3):
        for allotted in (200, 0):
            cut = roomy.generate(PROMPT, **options, allotted_time_ms=allotted, logit_bias={5: 0})
            assert [sequence.finish_reason for sequence in cut.sequences] == ["timed_out"] * 2
            assert cut.token_ids == whole.token_ids[: min(len(cut.token_ids), 3)]
            assert cut.usage.num_output_tokens == sum(len(s.token_ids) for s in cut.sequences)
    wait_until_idle(roomy.address)


def test_higher_priority_goes_first_and_ties_go_by_arrival(tight):
    options = BASE | {"max_tokens": 1, "metrics": True}
    priorities = [0.2, None, 0.9, 0.5, 0.0, 0.9]
    with tight.hold():
        # Its chunks fill the steps in flight, and each of the others' prompts fills a step.
        first = tight.enqueue(LONG_PROMPT[:32], **options, priority=1, cache_salt="first")
        pending = [
            tight.enqueue(PROMPT[:16], **options, priority=priority, cache_salt=f"queued {index}")
            for index, priority in enumerate(priorities)
        ]
    first.result()
    steps = [one.result().metrics.first_step for one in pending]
    assert [steps.index(step) for step in sorted(steps)] == [2, 5, 1, 3, 0, 4]


def test_higher_priority_takes_the_slot_of_the_lowest(tight):
    options = BASE | {"max_tokens": 20, "metrics": True}
    with tight.recording() as steps, tight.hold(after_steps=8):
        with tight.hold():
            pending = [
                tight.enqueue(PROMPT[:3], **options, priority=priority, request_id=str(priority))
                for priority in (0.5, 0.1, 0.4, 0.3)
            ]
        wait_for(lambda: tight.worker().num_running == 4, "every slot to be taken")
        pending.append(tight.enqueue(PROMPT[:3], **options, priority=0.6))
    completions = [one.result() for one in pending]
    assert [completion.metrics.num_preemptions for completion in completions] == [0, 1, 0, 0, 0]
    assert sum(step.num_paused for step in steps) == 1
    assert {r.request_id for step in steps for r in step.requests if r.paused} == {"0.1"}
    for completion in completions:
        assert_follows(tight.model, PROMPT[:3], completion, options)


@pytest.fixture(scope="module")
def spare_worker(option_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("spare")
    option_model.save_pretrained(folder)
    with RiggedWorker(folder, kv_blocks=64, max_batch_tokens=64, adapters=False) as worker:
        yield worker


@contextmanager
def _scheduled_with(worker, model, *flags):
    flags = ("--request-stats-max-iterations", 100, *flags)
    with start_scheduler(worker.wait_until_ready(), *flags) as scheduler:
        address = scheduler.wait_until_ready()
        with connect(address, model, RiggedServer(worker, address).hold) as served:
            yield served


def _progress(served, lengths):
    """For prompts that are queued together, how much of each is done after each step."""
    prompts, options = random_prompts(lengths, VOCAB_SIZE, seed=3), BASE | {"max_tokens": 1}
    with served.recording() as steps:
        with served.hold():
            fillers = [served.enqueue([5], **options) for _ in range(2)]
            pending = [served.enqueue(p, **options, request_id=str(len(p))) for p in prompts]
        completions = [one.result() for one in fillers + pending][2:]
    for prompt, completion in zip(prompts, completions, strict=True):
        assert_follows(served.model, prompt, completion, options)
    done = [{r.request_id: r.context_prefill_position for r in s.requests} for s in steps[2:]]
    return [[step.get(str(length), length) for length in lengths] for step in done]


def test_first_come_chunking_finishes_each_prompt_in_turn(tight):
    assert _progress(tight, [12, 10, 9]) == [[12, 4, 0], [12, 10, 9]]


def test_equal_progress_chunking_and_no_block_reuse(spare_worker, option_model):
    flags = ("--chunking-policy", "equal-progress", "--no-block-reuse")
    with _scheduled_with(spare_worker, option_model, *flags) as served:
        assert _progress(served, [60, 70]) == [[32, 32], [60, 68], [60, 70]]
        for _ in range(2):
            completion = served.generate(PROMPT, **BASE, num_sequences=2, metrics=True)
            assert completion.usage.num_cached_tokens == 0
            # A request's own sequences still share.
            assert completion.metrics.num_allocated_blocks == 3
            _assert_all(option_model, PROMPT, completion, BASE)


def test_without_chunking_a_prompt_is_whole_or_refused(spare_worker, option_model):
    with _scheduled_with(spare_worker, option_model, "--chunking-policy", "none") as served:
        assert _progress(served, [40, 30, 10]) == [[40, 0, 0], [40, 30, 10]]
        assert served.client.model_info().max_prompt_tokens == 64
        completion = served.generate(LONG_PROMPT[:64], **SCORED)
        _assert_all(option_model, LONG_PROMPT[:64], completion, SCORED)
        with pytest.raises(OctavoError, match="without chunking the limit is 64"):
            served.generate(LONG_PROMPT[:65], **BASE)
