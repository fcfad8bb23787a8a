"""Each family gives transformers' log-probabilities in float32, however a request is served."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from octavo import Client
from tests.support import parity
from tests.support.adapters import save_peft
from tests.support.families import FAMILIES
from tests.support.forked import forked_scheduler, forked_worker
from tests.support.in_process import Engine
from tests.support.programs import free_port
from tests.support.serving import generate_each, random_prompts, wait_for

SIZES = {"max_batch_size": 8, "max_batch_tokens": 64, "kv_blocks": 24}
OPTIONS = parity.OPTIONS | {"max_tokens": 6}
# With only two tokens to choose from, n-grams always match, and about half of them are right.
REPETITIVE = OPTIONS | {"max_tokens": 24, "logit_bias": {7: 100, 8: 100}}
REPETITIVE_PROMPT = [7, 7, 8, 7, 8, 8, 8, 7, 7, 7, 8, 8, 7]


@pytest.fixture(scope="module", params=FAMILIES)
def tiny(request, tmp_path_factory):
    family, folder = FAMILIES[request.param], tmp_path_factory.mktemp(request.param)
    model = family.make()
    family.save(model, folder)
    vocab_size = model.config.get_text_config().vocab_size
    # Models with images have their placeholders among the highest ids, or below 3.
    prompts = random_prompts(parity.PROMPT_LENGTHS, vocab_size - 16)
    return SimpleNamespace(family=family, model=model, folder=folder, prompts=prompts)


def assert_match(model, prompts, completions):
    for prompt, completion in zip(prompts, completions, strict=True):
        assert parity.logprob_errors(model, prompt, completion).max() < 1e-3


def test_batched_chunked_cached_and_preempted(tiny, caplog):
    engine = Engine(tiny.folder, device="cpu", **SIZES)
    assert "no use for" not in caplog.text

    def run(prompts, after_launch, **options):
        completions = engine.generate_all([(it, OPTIONS | options) for it in prompts], after_launch)
        for prompt, completion in zip(prompts, completions, strict=True):
            parity.assert_greedy_match(tiny.model, prompt, completion)
        return completions

    steps, long = [], tiny.prompts[-1]
    first_turn = run(tiny.prompts, steps.append)[-1]
    assert max(len(step.scheduled_tokens) for step in steps) > 3
    assert len(long) > SIZES["max_batch_tokens"]

    (second_turn,) = run([long + first_turn.token_ids + tiny.prompts[0]], steps.append)
    assert second_turn.usage.num_cached_tokens >= 128

    def preempt_twice(step):
        if step.number - steps[-1].number in (4, 22):
            engine.planner.queues.preempt(engine.planner.queues.running[0])

    before = engine.planner.num_preemptions
    run([long[1:15], long[20:60]], preempt_twice, max_tokens=26)
    assert engine.planner.num_preemptions == before + 2


def test_ngram_drafts(tiny):
    if not tiny.family.has_drafts:
        pytest.skip("it verifies no drafts")
    settings = {"speculation": "ngram", "adaptive_speculation": False}
    engine = Engine(tiny.folder, device="cpu", **SIZES | settings)
    prompts = [REPETITIVE_PROMPT, tiny.prompts[3] + REPETITIVE_PROMPT]
    assert_match(tiny.model, prompts, engine.generate_all([(it, REPETITIVE) for it in prompts]))
    assert 0 < engine.planner.drafts.num_accepted < engine.planner.drafts.num_verified


def test_two_ranks_with_an_adapter_and_then_one_rank_after_they_are_killed(tiny, tmp_path):
    """The second worker also reads the blocks and snapshots that the first one stored."""
    adapted = save_peft(tmp_path / "lora", tiny.model, **tiny.family.adapter)
    models, fuse = {None: tiny.model, "lora": adapted}, tmp_path / "fuse"
    settings = SIZES | {"max_batch_size": 2, "port": free_port(), "kv_host_bytes": 8 << 20}
    settings["kv_store_dir"] = str(tmp_path / "store")

    def run(prompt, options):
        completions = generate_each(address, [(prompt, options | {"adapter": it}) for it in models])
        for model, completion in zip(models.values(), completions, strict=True):
            assert_match(model, [prompt], [completion])
        base, changed = completions
        assert base.logprobs != pytest.approx(changed.logprobs, abs=1e-2)
        return completions

    def worker():
        return client.status().workers[0]

    with (
        forked_worker(tiny.folder, settings | {"tp": 2}, fuse) as worker_address,
        forked_scheduler(worker_address) as address,
        Client(address) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        client.add_adapter("lora", tmp_path / "lora")
        run(tiny.prompts[-1], OPTIONS)
        wait_for(lambda: (it := worker().kv_cache).saved_blocks == it.offloaded_blocks, "saves")

        fuse.touch()
        interrupted = pool.submit(run, tiny.prompts[2], OPTIONS | {"max_tokens": 16})
        wait_for(lambda: not worker().is_live, "the worker to be killed")
        with forked_worker(tiny.folder, settings):
            interrupted.result()
            assert all(it.usage.num_cached_tokens >= 128 for it in run(tiny.prompts[-1], OPTIONS))
