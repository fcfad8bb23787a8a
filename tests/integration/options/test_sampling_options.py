"""Each sampling option does what transformers does, or else what request.proto says."""

from collections import Counter
from math import inf, nan

import grpc
import numpy as np
import pytest
import torch
import transformers

from octavo import OctavoError
from octavo.client.request import build_request
from octavo_api.v1.request_pb2 import SamplingConfig
from tests.support import formulas
from tests.support.formulas import assert_close, assert_follows
from tests.support.neighbour import assert_same_output, healthy_neighbour
from tests.support.option_servers import END_ID, NUM_GPT2_IDS, VOCAB_SIZE
from tests.support.serving import random_prompts, wait_until_idle

pytest_plugins = ["tests.support.option_servers"]
pytestmark = pytest.mark.usefixtures("one_thread")

PROMPT, LONG_PROMPT = random_prompts([12, 50], VOCAB_SIZE)
BASE = {"max_tokens": 20, "logprobs": True}
# Left alone, the model seldom repeats itself, and a penalty would have nothing to do.
FEW = dict.fromkeys((*PROMPT[:3], 7), 7.0)
LOOPING = BASE | {"logit_bias": FEW}
DRAWN = BASE | {"seed": 7, "normalize_logprobs": True}


def _theirs(model, prompt, options):
    names = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
    names |= {"end_id": "eos_token_id", "bad_words": "bad_words_ids"}
    arguments = {names.get(name, name): value for name, value in options.items()}
    del arguments["logprobs"]
    if bias := arguments.pop("logit_bias", None):
        arguments["sequence_bias"] = [[[token_id], value] for token_id, value in bias.items()]
    output = model.generate(
        torch.tensor([prompt]),
        **arguments,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    token_ids = output.sequences[0, len(prompt) :].tolist()
    return token_ids, torch.cat(output.logits).log_softmax(1)[range(len(token_ids)), token_ids]


@pytest.fixture(scope="module")
def plain(option_model):
    return _theirs(option_model, PROMPT, BASE)[0]


# From the plain output: the options to start from, and those that must then change the output.
IN_TRANSFORMERS = {
    "repetition penalty": lambda _: (LOOPING, {"repetition_penalty": 2.5}),
    "repetition reward": lambda _: (BASE, {"repetition_penalty": 0.4}),
    "1-grams": lambda _: (LOOPING, {"no_repeat_ngram_size": 1}),
    "2-grams": lambda _: (LOOPING, {"no_repeat_ngram_size": 2}),
    "3-grams": lambda _: (LOOPING, {"no_repeat_ngram_size": 3}),
    "bad token": lambda plain: (BASE, {"bad_words": [[plain[2]]]}),
    "bad word": lambda plain: (BASE, {"bad_words": [[5, plain[0]], plain[2:5]]}),
    "bad word from the prompt": lambda plain: (BASE, {"bad_words": [PROMPT[-2:] + plain[:2]]}),
    "bias": lambda plain: (BASE, {"logit_bias": {plain[1]: -inf, 9: 2.5, VOCAB_SIZE - 1: 3.0}}),
    "minimum": lambda _: (BASE | {"logit_bias": {END_ID: 50.0}}, {"min_tokens": 5}),
    "end id": lambda plain: (BASE, {"end_id": plain[4]}),
    "replaced end id": lambda _: (BASE | {"logit_bias": {END_ID: 50.0}}, {"end_id": 9}),
    "minimum with an end id": lambda plain: (BASE | {"end_id": plain[4]}, {"min_tokens": 5}),
}
DECAYING = DRAWN | {"top_p": 0.9, "top_p_decay": 0.6}
RESETTING = DECAYING | {"logit_bias": {PROMPT[4]: 3.0}}
BY_FORMULA = {
    "presence": lambda _: (LOOPING, {"presence_penalty": 4.0}),
    "presence reward": lambda _: (BASE, {"presence_penalty": -3.0}),
    "frequency": lambda _: (LOOPING, {"frequency_penalty": 1.5}),
    "decay": lambda _: (DRAWN | {"top_p": 0.9}, {"top_p_decay": 0.6}),
    "decay under top-k": lambda _: (DRAWN | {"top_k": 30}, {"top_p_decay": 0.8}),
    "least top-p": lambda _: (DECAYING, {"top_p_min": 0.5}),
    "reset": lambda _: (RESETTING | {"top_p_min": 0.2}, {"top_p_reset_id": PROMPT[4]}),
    "stop word": lambda plain: (BASE, {"stop_words": [[5, plain[1]], plain[3:6]]}),
    "stop word from the prompt": lambda plain: (BASE, {"stop_words": [PROMPT + plain[:2]]}),
    "minimum with stop ids": lambda plain: (
        BASE | {"stop_token_ids": [plain[2]]},
        {"min_tokens": 3},
    ),
    # Any two of these give other scores in the other order.
    "order of edits": lambda _: (
        DRAWN,
        {"logit_bias": FEW, "repetition_penalty": 1.3, "presence_penalty": 0.7}
        | {"frequency_penalty": 0.4, "no_repeat_ngram_size": 3, "bad_words": [[7, 7]]}
        | {"temperature": 1.7, "top_k": 40, "top_p": 0.8, "min_p": 0.03},
    ),
}


def _generate_changed(served, case, plain):
    base, change = case(plain)
    without, completion = served.generate_each([(PROMPT, base), (PROMPT, base | change)])
    assert completion.token_ids != without.token_ids
    return base | change, completion


@pytest.mark.parametrize("case", IN_TRANSFORMERS)
def test_an_option_gives_transformers_tokens_and_scores(roomy, plain, case):
    options, completion = _generate_changed(roomy, IN_TRANSFORMERS[case], plain)
    token_ids, logprobs = _theirs(roomy.model, PROMPT, options)
    assert completion.token_ids == token_ids
    assert_close(completion.logprobs, logprobs)
    assert completion.finish_reason == formulas.ending(roomy.model, PROMPT, token_ids, options)


@pytest.mark.parametrize("case", BY_FORMULA)
def test_an_option_follows_its_formula(roomy, plain, case):
    options, completion = _generate_changed(roomy, BY_FORMULA[case], plain)
    assert_follows(roomy.model, PROMPT, completion, options)


WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}
FILTERS = [
    {"temperature": 0.6},
    {"top_k": 7},
    {"top_p": 0.6},
    {"min_p": 0.2},
    {"temperature": 1.5, "top_k": 50, "top_p": 0.7, "min_p": 0.25},
]


def _warped(scores, filters):
    for name, value in filters.items():
        scores = WARPERS[name](value)(None, scores)
    return scores.log_softmax(1)


@pytest.mark.parametrize("filters", FILTERS, ids="-".join)
def test_filters_leave_transformers_distribution(roomy, filters):
    requests = [(PROMPT, DRAWN | {"temperature": 1}), (PROMPT, DRAWN | filters)]
    without, completion = roomy.generate_each(requests)
    output = completion.token_ids
    assert output != without.token_ids
    expected = _warped(formulas.output_logits(roomy.model, PROMPT, output), filters)
    assert_close(completion.logprobs, expected[range(len(output)), output])


def test_every_option_shares_one_batch_with_plain_requests(roomy, plain):
    pairs = [case(plain) for case in (IN_TRANSFORMERS | BY_FORMULA).values()]
    requests = [(PROMPT, base | change) for base, change in pairs]
    requests += [(PROMPT, DRAWN | filters) for filters in FILTERS]
    requests[::4] = [(LONG_PROMPT[: 5 + i], o) for i, (_, o) in enumerate(requests[::4])]
    requests += [(LONG_PROMPT[:length], BASE) for length in (1, 16, 50)]
    with roomy.recording() as steps:
        completions = roomy.generate_together(requests)
    assert max(s.num_context_rows + s.num_generation_rows for s in steps) >= len(requests) - 1
    for (prompt, options), completion in zip(requests, completions, strict=True):
        assert_follows(roomy.model, prompt, completion, options)


@pytest.mark.parametrize("filters", [{"temperature": 0.8}, FILTERS[-1]], ids="-".join)
def test_draws_pass_a_chi_square_test(roomy, filters):
    options = filters | {"max_tokens": 1, "num_sequences": 128, "repetition_penalty": 1.5}
    prompt = [*PROMPT[:2], *PROMPT[:2]]
    completions = roomy.generate_each([(prompt, options | {"seed": 128 * i}) for i in range(16)])
    counts = Counter(s.token_ids[0] for completion in completions for s in completion.sequences)
    scores = transformers.RepetitionPenaltyLogitsProcessor(1.5)(
        torch.tensor([prompt]), formulas.all_logits(roomy.model, prompt)[-1:].clone()
    )
    expected = 2048 * _warped(scores, filters)[0].exp()
    observed = torch.tensor([counts[token_id] for token_id in range(VOCAB_SIZE)])
    assert observed.sum() == 2048 and not observed[expected == 0].any()
    # The test holds only for counts of 5 or more, so the rare tokens count as one.
    is_common = expected >= 5
    cells = [*zip(observed[is_common], expected[is_common], strict=True)]
    if expected[~is_common].any():
        cells.append((observed[~is_common].sum(), expected[~is_common].sum()))
    statistic = sum((seen - due) ** 2 / due for seen, due in cells)
    assert len(cells) > 10
    assert torch.special.gammaincc(torch.tensor((len(cells) - 1) / 2), statistic / 2) > 0.001


@pytest.mark.parametrize("seed", [11, 2**64 - 2])
def test_sequence_i_has_seed_plus_i_and_shares_the_prompt(roomy, seed):
    options = LOOPING | {"max_tokens": 8, "temperature": 1.5, "frequency_penalty": 1.0}
    with roomy.recording() as steps:
        completion = roomy.generate(
            LONG_PROMPT, **options, seed=seed, num_sequences=4, metrics=True, tenant=f"n{seed}"
        )
    # The prompt's three full blocks once, and one more for each sequence.
    assert completion.metrics.num_allocated_blocks == 3 + 4
    assert sum(step.num_context_tokens for step in steps) == 48 + 4 * 2
    assert completion.usage.num_prompt_tokens == 50
    assert completion.usage.num_output_tokens == 4 * 8
    singles = roomy.generate_each(
        [(LONG_PROMPT, options | {"seed": (seed + index) % 2**64}) for index in range(4)]
    )
    assert len({tuple(single.token_ids) for single in singles}) == 4
    for sequence, single in zip(completion.sequences, singles, strict=True):
        assert_same_output(sequence, single)


def test_a_seeded_request_is_the_same_alone_in_a_batch_chunked_and_preempted(roomy, tight):
    options = DECAYING | LOOPING | {"max_tokens": 40, "min_tokens": 30, "metrics": True}
    options |= {"logit_bias": FEW | {END_ID: 4.0}, "top_p_min": 0.6, "top_p_reset_id": 7}
    options |= {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 1.0}
    options |= {"no_repeat_ngram_size": 3, "bad_words": [[7, 7]], "temperature": 1.2}
    alone = roomy.generate(LONG_PROMPT, **options, tenant="alone")
    assert_follows(roomy.model, LONG_PROMPT, alone, options)
    others = [(PROMPT, options | {"seed": seed}) for seed in range(3)] + [(PROMPT, BASE)]
    assert_same_output(roomy.generate_together([*others, (LONG_PROMPT, options)])[-1], alone)

    with tight.recording() as steps:
        assert_same_output(tight.generate(LONG_PROMPT, **options, tenant="chunked"), alone)
    assert sum(step.num_context_rows for step in steps) == 4

    with tight.hold(after_steps=4 + 5):
        pending = tight.start(LONG_PROMPT, **options, cache_salt="preempted")
        pending.read()
        # It needs every block, so nothing of the other's stays cached.
        urgent = tight.enqueue([9] * 180, max_tokens=1, priority=1)
    preempted = pending.result()
    assert urgent.result().finish_reason == "length"
    assert preempted.metrics.num_preemptions == 1
    assert_same_output(preempted, alone)
    assert preempted.usage == alone.usage
    assert preempted.cumulative_logprob == pytest.approx(alone.cumulative_logprob, abs=1e-3)


def _only(*allowed):
    return {token_id: -inf for token_id in range(VOCAB_SIZE) if token_id not in allowed}


@pytest.mark.parametrize(
    "mode",
    [{}, {"top_p": 0.5, "top_k": 5, "min_p": 0.1, "normalize_logprobs": True}],
    ids=["greedy", "sampled"],
)
def test_an_output_ends_when_every_token_is_banned(roomy, mode):
    cases = [
        ({"logit_bias": _only()}, []),
        ({"bad_words": [[token_id] for token_id in range(VOCAB_SIZE)]}, []),
        ({"logit_bias": _only(END_ID), "min_tokens": 1}, []),
        ({"logit_bias": _only(5, 6, PROMPT[0]), "no_repeat_ngram_size": 1}, [5, 6]),
    ]
    requests = [(PROMPT, BASE | {"top_logprobs": 2} | mode | bans) for bans, _ in cases]
    *stuck, neighbour = roomy.generate_together([*requests, (PROMPT, BASE)])
    for completion, (_, expected) in zip(stuck, cases, strict=True):
        assert completion.finish_reason == "no_token_allowed"
        assert sorted(completion.token_ids) == expected
        assert len(completion.logprobs) == len(completion.top_logprobs) == len(expected)
    assert_follows(roomy.model, PROMPT, neighbour, BASE)
    wait_until_idle(roomy.address)


def test_extreme_values_that_are_allowed_give_finite_results(roomy, plain):
    as_greedy = [{"temperature": 1e-40}, {"min_p": 1.0}, {"top_p": 1e-300, "top_p_decay": 1e-300}]
    as_greedy += [{"presence_penalty": 1e-300, "no_repeat_ngram_size": 32, "mode": "top_k"}]
    wild = [
        {"temperature": 1e-5, "logit_bias": {5: 1e9, 6: -1e9}, "repetition_penalty": 0.001},
        {"temperature": 1000, "top_k": 1_000_000, "min_p": 1e-300, "repetition_penalty": 1000},
        {"top_p": 0.5, "presence_penalty": -1000, "frequency_penalty": 1000},
    ]
    completions = roomy.generate_each([(PROMPT, DRAWN | o) for o in as_greedy + wild])
    assert [c.token_ids for c in completions[:4]] == [plain] * 4
    assert completions[4].token_ids == [5] * 20
    for completion in completions:
        assert completion.finish_reason == "length"
        assert np.isfinite([*completion.logprobs, completion.cumulative_logprob]).all()


BAD_IDS = (VOCAB_SIZE, -1)
BEAMS = {"beam_width": 2}
TABLE = {"embedding_table": np.ones((2, 48))}
# The field at fault, its bad values, and the request's other options.
REFUSALS = [
    ("sampling.min_p", (nan, inf, -0.1, 1.1), {}),
    ("sampling.top_p_decay", (nan, inf, 0, 1.1), {}),
    ("sampling.top_p_min", (nan, -inf, 0, 1.1), {}),
    ("sampling.top_p_reset_id", BAD_IDS, {}),
    ("sampling.min_tokens", (-1, 5, 2**31), {}),
    ("sampling.repetition_penalty", (nan, inf, 0, -1, 1e-40), {}),
    ("sampling.presence_penalty", (nan, inf, -inf, 1e39), {}),
    ("sampling.frequency_penalty", (nan, inf, -inf, 1e39), {}),
    ("sampling.no_repeat_ngram_size", (-1, 33), {}),
    ("sampling.logit_bias", ({VOCAB_SIZE: 1}, {-1: 1}, {5: nan}, {5: inf}, {5: -1e30}), {}),
    ("sampling.bad_words", ([[VOCAB_SIZE]], [[-1, 5]], [[]], [[5] * 33], [[5]] * 1025, [5]), {}),
    ("sampling.num_sequences", (0, -1, 129), {}),
    ("sampling.num_sequences", (3,), BEAMS),
    ("sampling.mode", ("banana", "top_k"), BEAMS),
    ("sampling.top_p", (0.5,), {"mode": "top_k"}),
    ("sampling.top_k", (5,), {"mode": "top_p"}),
    ("sampling.beam_width", (0, -1, 65), {}),
    ("sampling.beam_widths", ([0], [2, -1], [65], [2] * 9), {}),
    ("sampling.length_penalty", (nan, inf, 11), BEAMS),
    ("sampling.early_stopping", (-1, 3), BEAMS),
    ("sampling.diversity_rate", (nan, inf, -1), BEAMS),
    *((f"sampling.{name}", (2,), {}) for name in ("length_penalty", "diversity_rate")),
    ("sampling.early_stopping", (0, 2), {}),
    *((f"sampling.{name}", (0.5,), BEAMS) for name in ("temperature", "top_p", "min_p")),
    ("output.top_logprobs", (-1, 21), {"logprobs": True}),
    ("output.top_logprobs", (1,), {}),
    ("output.normalize_logprobs", (True,), {}),
    ("output.normalize_logprobs", (True,), BEAMS | {"logprobs": True}),
    ("output.prompt_logprobs", (True,), TABLE),
    ("stop_token_ids", [[i] for i in BAD_IDS], {"min_tokens": 2}),
    ("stop_words", ([[VOCAB_SIZE]], [[-1, 5]], [[]], [[5] * 33], [[5]] * 1025), {}),
    ("end_id", BAD_IDS, {"min_tokens": 2}),
    ("end_id", (5,), {"ignore_eos": True}),
    ("prompt_tuning.embedding_table", (np.ones(47), [[nan] * 48], [[inf] * 48], "table"), {}),
    ("prompt_tuning.extra_ids", ([1], [1] * 4, [-1] * 3), TABLE),
    ("position_ids", ([0], [0, -1, 2], [65536, 1, 2], [0, 1, 65533]), {}),
    ("priority", (nan, inf, -0.1, 1.1), {}),
    ("allotted_time_ms", (-1, 2**32), {}),
    ("client_id", (-1, 2**64), {}),
]


_SAMPLED = {"temperature": 2, "seed": 7}
_DECAYING = _SAMPLED | {"top_p_decay": 0.1, "logit_bias": {7: 9.0}}
_ENDING_BEAMS = {"beam_width": 2, "length_penalty": 2, "logit_bias": {END_ID: 6.0}}
# For each field: a value, and the other options under which it must change the answer.
EFFECTS = {
    "temperature": (0.01, _SAMPLED),
    "top_k": (2, _SAMPLED),
    "top_p": (0.01, _SAMPLED),
    "min_p": (0.99, _SAMPLED),
    "seed": (8, _SAMPLED),
    "top_p_decay": (0.1, _SAMPLED),
    "top_p_min": (1, _DECAYING),
    "top_p_reset_id": (7, _DECAYING),
    "min_tokens": (4, {"logit_bias": {END_ID: 99.0}}),
    "repetition_penalty": (1000, {"logit_bias": {7: 99.0}}),
    "presence_penalty": (1000, {"logit_bias": {7: 99.0}}),
    "frequency_penalty": (1000, {"logit_bias": {7: 99.0}}),
    "no_repeat_ngram_size": (2, {"logit_bias": {7: 99.0}}),
    "bad_words": ([[7]], {"logit_bias": {7: 99.0}}),
    "logit_bias": ({7: 99.0}, {}),
    "allowed_token_ids": ([7], {}),
    "num_sequences": (2, _SAMPLED),
    "mode": ("beam_search", {}),
    "beam_width": (2, {}),
    "beam_widths": ([2], {}),
    "length_penalty": (1, _ENDING_BEAMS),
    "early_stopping": (2, _ENDING_BEAMS),
    "diversity_rate": (1000, {"beam_width": 2}),
}


@pytest.mark.parametrize("name", SamplingConfig.DESCRIPTOR.fields_by_name)
def test_every_sampling_field_changes_the_answer(roomy, name):
    def answer(options):
        sequences = roomy.generate(PROMPT, max_tokens=8, **options).sequences
        # Cached and computed prompts may differ in a score's last digits.
        return [(it.token_ids, round(it.beam_score or 0, 2)) for it in sequences]

    value, others = EFFECTS[name]
    assert answer(others | {name: value}) != answer(others)


def test_each_bad_value_is_refused_by_name_and_harms_nobody(roomy):
    cases = [
        (field, [5, 6, 7], {"max_tokens": 4, **others, field.rpartition(".")[2]: value})
        for field, values, others in REFUSALS
        for value in values
    ]
    cases += [("prompt", [5, bad_id], TABLE) for bad_id in (VOCAB_SIZE + 2, -1)]
    with healthy_neighbour(roomy.address):
        errors = roomy.generate_each([(prompt, options) for _, prompt, options in cases])
    for (field, _, options), error in zip(cases, errors, strict=True):
        assert isinstance(error, OctavoError), options
        assert (error.code, error.field) == (grpc.StatusCode.INVALID_ARGUMENT, field), options
        assert error.message.startswith(f"{field}: ")


@pytest.mark.parametrize(
    ("field", "sampling"),
    [
        ("logit_bias", {"logit_bias": {"token_ids": [5, 5], "values": [1, 1]}}),
        ("logit_bias", {"logit_bias": {"token_ids": [5, 6], "values": [1]}}),
        ("logit_bias", {"logit_bias": {"values": [1]}}),
        ("mode", {"mode": 9}),
    ],
)
def test_what_only_a_raw_client_can_send_is_refused(roomy, field, sampling):
    request = build_request(PROMPT, BASE, "")
    request.sampling.MergeFrom(type(request.sampling)(**sampling))
    with pytest.raises(grpc.RpcError) as caught:
        roomy.stub.Generate(request)
    assert OctavoError.from_rpc(caught.value).field == f"sampling.{field}"


def test_padding_ids_are_refused_in_every_field(wide):
    bad = NUM_GPT2_IDS
    cases = {"logit_bias": {bad: 1}, "bad_words": [[bad]], "top_p_reset_id": bad}
    cases |= {"stop_words": [[bad]], "end_id": bad}
    requests = [(PROMPT, BASE | {name: value}) for name, value in cases.items()]
    errors = wide.generate_each([*requests, ([bad], BASE | TABLE)])
    assert [error.field.rpartition(".")[2] for error in errors] == [*cases, "prompt"]
