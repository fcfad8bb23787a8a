"""Ships, splits, promotes and rolls back an adapter under load, while schedulers are killed."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from typing import NamedTuple

import pytest

from octavo import Client, Completion
from octavo.client.http_adapters import HttpAdapterClient
from tests.support.checkpoints import tiny_model
from tests.support.http import openai_client
from tests.support.programs import OCTAVO, Program, free_port, start_worker
from tests.support.served_adapters import OPTIONS, make_sample
from tests.support.serving import wait_for

PROMPTS = [list(range(start, start + 9)) for start in range(10, 20)]
MAX_TOKENS = 10


class Answer(NamedTuple):
    phase: int  # This is negative if the name changed while the request was open.
    conversation: int
    digest: str
    token_ids: list
    logprobs: list


def over_grpc(client, prompt):
    options = OPTIONS | {"max_tokens": MAX_TOKENS}
    whole = Completion.join(list(client.stream(prompt, adapter="a", **options)))
    return whole.adapter_digest, whole.token_ids, whole.logprobs


def over_http(client, prompt):
    options = {"max_tokens": MAX_TOKENS, "temperature": 0, "logprobs": 0, "stream": True}
    chunks = list(
        client.completions.create(
            model="a", prompt=prompt, extra_body={"ignore_eos": True}, **options
        )
    )
    (digest,) = {chunk.system_fingerprint for chunk in chunks}
    scores = [chunk.choices[0].logprobs for chunk in chunks if chunk.choices[0].logprobs]
    token_ids = [int(token.removeprefix("token_id:")) for it in scores for token in it.tokens]
    return digest, token_ids, [value for it in scores for value in it.token_logprobs]


class Load:
    """Each sender goes round the conversations, from a place of its own."""

    def __init__(self, stack, senders):
        self.answers, self._phase, self._phases = [], -1, count()
        self._stopped = threading.Event()
        threads = stack.enter_context(ThreadPoolExecutor(len(senders)))
        stack.callback(self._stopped.set)
        self._jobs = [threads.submit(self._send, 3 * i, *it) for i, it in enumerate(senders)]

    def after(self, change):
        """Makes a change, and returns the version that each conversation then gets."""
        self._phase = -1
        change()
        self._phase = phase = next(self._phases)

        def versions():
            for job in self._jobs:
                assert not job.done(), job.result()
            seen = defaultdict(set)
            for answer in self.answers:
                if answer.phase == phase:
                    seen[answer.conversation].add(answer.digest)
            return len(seen) == len(PROMPTS) and seen

        seen = wait_for(versions, "every conversation to be answered")
        assert all(len(digests) == 1 for digests in seen.values())
        return [seen[conversation].pop() for conversation in range(len(PROMPTS))]

    def stop(self):
        self._stopped.set()
        for job in self._jobs:
            job.result()

    def _send(self, start, send, client):
        while not self._stopped.is_set():
            phase, conversation = self._phase, (start := start + 1) % len(PROMPTS)
            result = send(client, PROMPTS[conversation])
            self.answers.append(
                Answer(phase if phase == self._phase else -1, conversation, *result)
            )


def test_no_request_fails_and_every_answer_matches_the_version_it_names(plain_model, tmp_path):
    model = tiny_model()
    samples = [make_sample(tmp_path / f"v{seed}", model, seed) for seed in range(3)]
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    with ExitStack() as stack:
        workers = [stack.enter_context(start_worker(plain_model, "--kv-blocks", 512)) for _ in "ab"]

        def start(index):
            flags = ("--port", addresses[index].partition(":")[2], "--state-dir", tmp_path)
            flags += ("--worker-address", workers[index].wait_until_ready())
            return stack.enter_context(Program(*OCTAVO, "scheduler", *flags))

        def kill_and_restart(index):
            schedulers[index].process.kill()
            schedulers[index].wait()
            schedulers[index] = start(index)
            schedulers[index].wait_until_ready()

        schedulers = [start(0), start(1)]
        flags = ("--http-port", 0, "--server", ",".join(addresses))
        url = stack.enter_context(Program(*OCTAVO, "gateway", *flags)).wait_until_ready()
        for scheduler in schedulers:
            scheduler.wait_until_ready()
        one, other = (stack.enter_context(Client(it)) for it in (addresses, addresses[::-1]))
        http, sdk = HttpAdapterClient(url), stack.enter_context(openai_client(url, max_retries=0))
        first = one.add_adapter("a", samples[0].folder).digest
        load = Load(stack, [(over_grpc, one), (over_grpc, other), (over_http, sdk)])

        assert set(load.after(lambda: None)) == {first}
        (second,) = set(load.after(lambda: http.add_adapter("a", str(samples[1].folder))))
        split = load.after(lambda: other.add_adapter("a", samples[2].folder, canary_percent=50))
        third = one.get_adapter("a").canary_digest
        assert set(split) == {second, third}
        assert load.after(lambda: kill_and_restart(0)) == split
        assert set(load.after(lambda: http.promote_adapter("a"))) == {third}
        assert set(load.after(lambda: other.rollback_adapter("a"))) == {second}
        assert set(load.after(schedulers[1].process.kill)) == {second}
        assert set(load.after(lambda: http.rollback_adapter("a"))) == {first}
        load.stop()

        by_digest = dict(zip((first, second, third), samples, strict=True))
        expected = {}
        for digest, conversation in {(it.digest, it.conversation) for it in load.answers}:
            prompt, options = PROMPTS[conversation], OPTIONS | {"max_tokens": MAX_TOKENS}
            pinned = expected[digest, conversation] = one.generate(
                prompt, adapter=f"a@{digest[:8]}", **options
            )
            by_digest[digest].assert_gave(pinned, prompt)
        for answer in load.answers:
            pinned = expected[answer.digest, answer.conversation]
            assert answer.token_ids == pinned.token_ids
            assert answer.logprobs == pytest.approx(pinned.logprobs, abs=1e-4)
