"""A hybrid model's recurrent state goes back past rejected drafts, wherever they come from."""

from types import SimpleNamespace

import pytest

from octavo import Client, OctavoError
from octavo_api.runtime.process import StartupError
from scheduler_service.kv.kinds.state import OUTPUT_SPACING_TOKENS
from tests.support import parity
from tests.support.checkpoints import save_tiny
from tests.support.families import nemotron_h, qwen3_next
from tests.support.forked import forked_scheduler, forked_worker
from tests.support.in_process import Engine
from tests.support.recurrent import VOCAB_SIZE
from tests.support.serving import random_prompts

SIZES = {"device": "cpu", "max_batch_size": 8, "max_batch_tokens": 64, "kv_blocks": 64}
NGRAM = {"speculation": "ngram", "max_draft_tokens": 7}
ALWAYS = {"adaptive_speculation": False}
# With only two tokens to choose from, about half of any drafter's guesses are right.
TWO_TOKENS = parity.OPTIONS | {"logit_bias": {7: 100, 8: 100}, "temperature": 1.0, "seed": 3}
PROMPT = [7, 7, 8, 7, 8, 8, 8, 7, 7, 7, 8, 8, 7]


@pytest.fixture(scope="module", params=[qwen3_next, nemotron_h])
def saved(request, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("hybrid"), request.param()
    model.save_pretrained(folder)
    return SimpleNamespace(folder=folder, model=model)


def assert_match(model, prompt, completion):
    assert parity.logprob_errors(model, prompt, completion).max() < 1e-3


def test_a_snapshot_among_drafts_serves_the_next_turn(saved):
    engine = Engine(saved.folder, **SIZES | NGRAM | ALWAYS)
    first = engine.generate(PROMPT, **TWO_TOKENS | {"max_tokens": OUTPUT_SPACING_TOKENS + 20})
    assert_match(saved.model, PROMPT, first)
    assert 0 < engine.planner.drafts.num_accepted < engine.planner.drafts.num_verified

    history = PROMPT + first.token_ids + [20, 21]
    second = engine.generate(history, **TWO_TOKENS | {"max_tokens": 4})
    assert second.usage.num_cached_tokens >= OUTPUT_SPACING_TOKENS
    assert_match(saved.model, history, second)


def test_a_requests_own_drafts_follow_its_prompt(saved):
    engine, (prompt,) = Engine(saved.folder, **SIZES), random_prompts([31], VOCAB_SIZE)
    plain = engine.generate(prompt, **parity.OPTIONS | {"max_tokens": 20}).token_ids
    num_done = 0
    for num_right in (1, 7, 0, 3):
        drafts = plain[num_done : num_done + 7]
        drafts[num_right:] = [(it + 1) % VOCAB_SIZE for it in drafts[num_right:]]
        known = prompt + plain[:num_done]
        completion = engine.generate(known, draft_token_ids=drafts, **parity.OPTIONS)
        assert len(completion.token_ids) == num_right + 1
        parity.assert_greedy_match(saved.model, known, completion)
        num_done += num_right + 1


def test_a_model_without_state_drafts_for_a_hybrid(saved, tmp_path):
    small = str(save_tiny(tmp_path, vocab_size=VOCAB_SIZE))
    settings = SIZES | ALWAYS | {"speculation": "draft-model", "draft_model": small}
    engine = Engine(saved.folder, **settings)
    # At this temperature, the noise that both models share decides most picks.
    options = parity.OPTIONS | {"temperature": 4.0, "seed": 1}
    assert_match(saved.model, PROMPT, engine.generate(PROMPT, **options))
    assert 0 < engine.planner.drafts.num_accepted < engine.planner.drafts.num_verified


def test_two_ranks_verify_drafts(saved):
    with (
        forked_worker(saved.folder, SIZES | NGRAM | {"tp": 2}) as worker_address,
        forked_scheduler(worker_address, ALWAYS) as address,
        Client(address) as client,
    ):
        completion = client.generate(PROMPT, metrics=True, **TWO_TOKENS)
        assert_match(saved.model, PROMPT, completion)
        metrics = completion.metrics
        assert 0 < metrics.num_accepted_draft_tokens < metrics.num_draft_tokens
        with pytest.raises(OctavoError, match="must have 1 to 7 ids"):
            client.generate(PROMPT, draft_token_ids=[7] * 8)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        (NGRAM | {"max_draft_tokens": 8}, "--max-draft-tokens 8: this model's limit is 7"),
        ({"speculation": "lookahead"}, "cannot branch"),
        ({"speculation": "draft-model"}, "cannot be a draft model"),
    ],
)
def test_what_the_state_cannot_follow_is_refused(saved, settings, problem):
    own = {"draft_model": str(saved.folder)} if "draft-model" in settings.values() else {}
    with pytest.raises(StartupError, match=problem):
        Engine(saved.folder, **SIZES | settings | own)
