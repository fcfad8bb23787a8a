"""A worker of several ranks under a scheduler, and what every layout of ranks must do."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from octavo import Client
from tests.support import parity
from tests.support.adapter_kinds import generate_together, save_kinds
from tests.support.in_process import Engine
from tests.support.programs import OCTAVO, Program, start_scheduler
from tests.support.serving import generate_each, random_prompts, wait_until_idle, worker_status

# It divides by no count of ranks.
VOCAB = 321
OPTIONS = parity.OPTIONS | {"max_tokens": 6}
_NUDGE = "nudge=tests.support.processors:nudge"
_ROOT = str(Path(__file__).parents[2])
_SIZES = {"kv_blocks": 24, "kv_host_bytes": 4 << 20, "max_batch_tokens": 64, "max_batch_size": 16}


@dataclass
class Served:
    model: torch.nn.Module
    folder: Path
    worker: Program
    worker_address: str
    scheduler: Program
    client: Client
    address: str

    def ranks(self):
        """Returns the worker's processes in order of rank."""
        started = psutil.Process(self.worker.process.pid)
        children = sorted(started.children(), key=lambda it: int(it.environ().get("RANK", it.pid)))
        return children if "RANK" in children[0].environ() else [started, *children]

    def flush_device(self):
        self.client.generate(random_prompts([24 * 16 - 1], VOCAB, 99)[0], max_tokens=1)


def start_ranks(folder, *flags, launcher=(), processor=_NUDGE, **variables):
    sizes = [word for k, v in _SIZES.items() for word in ("--" + k.replace("_", "-"), v)]
    own = ("--device", "cpu", "--port", 0, "--shared-prefix-attention", "always", *sizes)
    command = (*launcher, *OCTAVO, "worker", folder, *own, "--logits-processor", processor)
    path = ":".join(filter(None, (_ROOT, psutil.Process().environ().get("PYTHONPATH"))))
    return Program(*command, *flags, PYTHONPATH=path, **variables)


@contextmanager
def serving(model, folder, worker):
    worker_address = worker.wait_for_line("listening on ")
    with start_scheduler(worker_address) as scheduler:
        worker.wait_until_ready()
        address = scheduler.wait_until_ready()
        with Client(address) as client:
            yield Served(model, folder, worker, worker_address, scheduler, client, address)


def _requests_with_options(hidden_size):
    prompts = random_prompts([70, *range(3, 14)], VOCAB, 1)
    table = np.random.default_rng(0).normal(size=(3, hidden_size))
    options = [
        {"prompt_logprobs": True, "top_logprobs": 2},
        {},
        {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "seed": 1, "num_sequences": 2},
        {"temperature": 2, "min_p": 0.1, "top_p_decay": 0.5, "seed": 2, "normalize_logprobs": True},
        {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 1},
        {"no_repeat_ngram_size": 2, "bad_words": [[7]], "logit_bias": {7: 30, 8: 20}},
        {"beam_width": 3, "min_tokens": 2},
        {"logits_processor_name": "nudge", "client_id": 5},
        {"position_ids": range(0, 2 * len(prompts[8]), 2)},
    ]
    requests = [*zip(prompts, options, strict=False)]
    requests.append(([VOCAB + 2, *prompts[9], VOCAB], {"embedding_table": table}))
    return [(prompt, OPTIONS | own) for prompt, own in requests]


class AnyLayout:
    """A subclass has a fixture `served`, the adapters that suit its model, and its layout."""

    adapter_kinds: dict
    tp = pp = 1

    def test_it_describes_its_ranks(self, served):
        world = served.client.model_info().world_config
        assert (world.tensor_parallelism, world.pipeline_parallelism) == (self.tp, self.pp)
        assert len(served.ranks()) == self.tp * self.pp
        assert "no use for" not in served.worker.output

    def test_tokens_are_transformers_with_reuse_preemption_and_offload(self, served):
        client, before = served.client, worker_status(served.address)
        long = random_prompts([150], VOCAB)[0]
        related = [long, [*long[:100], 5, 6, 7]]
        done = [(prompt, client.generate(prompt, **OPTIONS)) for prompt in related]
        served.flush_device()
        done.append((long, client.generate(long, **OPTIONS)))
        assert [it.usage.num_cached_tokens for _, it in done] == [0, 100, 144]
        # They all start, and together outgrow the pool.
        crowd = [long[i : i + 45] for i in range(20, 90, 10)]
        requests = [(None, prompt) for prompt in crowd]
        outputs = generate_together(served.address, requests, **OPTIONS | {"max_tokens": 28})
        for prompt, completion in (*done, *zip(crowd, outputs, strict=True)):
            parity.assert_greedy_match(served.model, prompt, completion)
        after = worker_status(served.address)
        assert after.kv_cache.onboarded_blocks > before.kv_cache.onboarded_blocks
        assert after.num_preemptions > before.num_preemptions
        wait_until_idle(served.address)

    def test_adapters_give_pefts_tokens(self, served, tmp_path):
        models = {
            None: served.model,
            **dict(save_kinds(tmp_path, served.model, self.adapter_kinds)),
        }
        for kind in self.adapter_kinds:
            served.client.add_adapter(kind, tmp_path / kind)
        # From both halves of the vocabulary, and its last id.
        prompt = [3, VOCAB - 1, 160, 161, *random_prompts([16], VOCAB, 2)[0]]
        outputs = generate_together(served.address, [(kind, prompt) for kind in models], **OPTIONS)
        for (kind, model), completion in zip(models.items(), outputs, strict=True):
            parity.assert_greedy_match(model, prompt, completion, kind)
            assert not kind or completion.logprobs != pytest.approx(outputs[0].logprobs, abs=1e-2)

    def test_options_give_the_answers_of_one_rank(self, served):
        requests = _requests_with_options(served.model.config.hidden_size)
        alone = Engine(served.folder, device="cpu", logits_processor=[_NUDGE])
        results = generate_each(served.address, requests)
        for result, expected in zip(results, alone.generate_all(requests), strict=True):
            for ours, theirs in zip(result.sequences, expected.sequences, strict=True):
                assert ours.token_ids == theirs.token_ids
                assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)
                assert ours.prompt_logprobs == pytest.approx(theirs.prompt_logprobs, abs=1e-3)
                assert list(map(list, ours.top_logprobs)) == list(map(list, theirs.top_logprobs))

    def test_a_callers_drafts_are_verified(self, served):
        prompt = random_prompts([20], VOCAB, 5)[0]
        whole = served.client.generate(prompt, **OPTIONS).token_ids
        drafts = [*whole[:3], (whole[3] + 1) % VOCAB, 5]
        answer = served.client.generate(prompt, **OPTIONS, draft_token_ids=drafts)
        assert answer.token_ids == whole[:4]

    def test_logits_are_transformers(self, served):
        prompt = random_prompts([70], VOCAB, 4)[0]
        ours = served.client.generate(
            prompt, context_logits=True, generation_logits=True, **OPTIONS
        )
        with torch.inference_mode():
            theirs = served.model(torch.tensor([prompt + ours.token_ids[:-1]])).logits[0]
        assert np.allclose(ours.context_logits, theirs[: len(prompt)], atol=1e-3)
        assert np.allclose(ours.generation_logits, theirs[len(prompt) - 1 :], atol=1e-3)
