"""Tensor and pipeline parallelism on Gloo. A class shares one worker, which its last test ends."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue

import grpc
import numpy as np
import psutil
import pytest

from octavo.bench.vocabulary import write_tokenizer
from octavo_api.rpc.channels import Credentials, open_channel
from octavo_api.v1 import worker_pb2 as pb
from octavo_api.v1.worker_pb2_grpc import WorkerStub
from octavo_api.wire.columns import pack_ints
from tests.support import parity
from tests.support.adapter_kinds import GPT2_KINDS, LLAMA_KINDS
from tests.support.checkpoints import TINY_GEMMA3, tiny_model, tiny_uneven_llama
from tests.support.programs import free_port, has_ended
from tests.support.ranks import OPTIONS, VOCAB, AnyLayout, serving, start_ranks
from tests.support.serving import (
    generate_all,
    random_prompts,
    wait_for,
    wait_until_idle,
    worker_status,
)

KINDS = ("dora", "subset", "vocabulary-dora", "saved-head", "saved-embedding")


def saved(tmp_path_factory, model_type, **overrides):
    folder = tmp_path_factory.mktemp(model_type)
    model = tiny_model(model_type, vocab_size=VOCAB, **overrides)
    model.save_pretrained(folder)
    return model, folder


def assert_all_end(served, victim):
    ranks = served.ranks()
    ranks[victim].kill()
    wait_for(lambda: all(map(has_ended, ranks)), "every rank to end", 10)
    assert served.worker.wait() != 0


class TestTensorsUnderTorchrun(AnyLayout):
    """GPT-2 has fused, transposed matrices with biases. The worker drafts trees."""

    adapter_kinds, tp = GPT2_KINDS, 2

    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, tmp_path_factory):
        model, folder = saved(tmp_path_factory, "gpt2", n_head=4)
        port, flags = free_port(), ("--tp", 2, "--speculation", "lookahead")
        torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2)
        torchrun += ("--master-addr", "127.0.0.1", "--master-port", port, "--no-python")
        with start_ranks(folder, *flags, launcher=torchrun, GLOO_SOCKET_IFNAME="lo") as worker:
            try:
                with serving(model, folder, worker) as served:
                    yield served
            finally:
                # Its ranks would outlive a torchrun that was killed.
                if worker.process.poll() is None:
                    for rank in psutil.Process(worker.process.pid).children():
                        rank.kill()

    def test_a_killed_rank_ends_the_worker(self, served):
        assert_all_end(served, 1)


class TestStages(AnyLayout):
    """The first stage has only sliding layers and the second a full one. Both draft n-grams."""

    adapter_kinds, pp = {kind: LLAMA_KINDS[kind] for kind in KINDS[:3]}, 2

    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, tmp_path_factory):
        layer_types = ["sliding_attention", "sliding_attention", "full_attention"]
        overrides = TINY_GEMMA3 | {"layer_types": layer_types}
        model, folder = saved(tmp_path_factory, "gemma3_text", **overrides)
        flags = ("--pp", 2, "--speculation", "ngram")
        with start_ranks(folder, *flags) as worker, serving(model, folder, worker) as served:
            yield served

    def test_spawned_ranks_listen_on_loopback_only(self, served):
        sockets = [it for rank in served.ranks() for it in rank.net_connections()]
        hosts = {it.laddr.ip for it in sockets if it.status == psutil.CONN_LISTEN}
        assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}

    def test_ranks_die_with_their_parent(self, served):
        assert_all_end(served, 0)


class TestBoth(AnyLayout):
    """The head is tied to another stage's embedding, and steps are padded as on a GPU.

    Ranks share out the KV heads of cache group 1, and repeat the one head of group 0.
    """

    adapter_kinds, tp, pp = {kind: LLAMA_KINDS[kind] for kind in KINDS}, 2, 2

    @pytest.fixture(scope="class")
    @classmethod
    def probe(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("probe")

    @pytest.fixture(scope="class")
    @classmethod
    def both(cls, tmp_path_factory, probe):
        """Also starts a worker of one rank, which has the same store."""
        overrides = {"tie_word_embeddings": True, "eos_token_id": VOCAB - 1}
        model = tiny_uneven_llama([2, 1, 2], vocab_size=VOCAB, attention_bias=True, **overrides)
        model.save_pretrained(folder := tmp_path_factory.mktemp("llama"))
        write_tokenizer(folder, VOCAB)
        store = ("--kv-store-dir", tmp_path_factory.mktemp("store"))
        probed = {"processor": "nudge=tests.support.rank_probe:nudge", "RANK_PROBE": str(probe)}
        with (
            start_ranks(folder, "--tp", 2, "--pp", 2, *store, **probed) as worker,
            start_ranks(folder, *store) as lone_worker,
            serving(model, folder, worker) as served,
            serving(model, folder, lone_worker) as alone,
        ):
            yield served, alone

    @pytest.fixture
    def served(self, both):
        return both[0]

    def test_a_guide_gives_the_answer_of_one_rank(self, both):
        options = {"regex": "[a-f]{12}", "temperature": 1, "seed": 3, "max_tokens": 20}
        ours, theirs = (it.client.generate([5, 6, 7], **options) for it in both)
        assert re.fullmatch(options["regex"], ours.text) and ours.token_ids == theirs.token_ids

    @pytest.mark.parametrize(
        ("lengths", "num_before"), [([150], 0), ([3, 4], 8)], ids=["chunks", "decodes"]
    )
    def test_the_first_stage_runs_ahead_of_the_last(self, served, probe, lengths, num_before):
        """While the last is held in one step, the first computes the next."""
        num_passes = (probe / "0").stat().st_size + num_before
        (hold := probe / f"hold.{num_passes}").touch()
        prompts = random_prompts(lengths, VOCAB, 3)
        with ThreadPoolExecutor(1) as thread:
            answers = thread.submit(generate_all, served.address, prompts, **parity.OPTIONS)
            try:
                wait_for(lambda: (probe / "2").stat().st_size == num_passes + 2, "the first stage")
                assert (probe / "0").stat().st_size == num_passes
            finally:
                hold.unlink()
            answers.result()
        wait_until_idle(served.address)

    def test_a_block_stored_by_one_layout_is_loaded_by_another(self, both):
        for seed, (writer, reader) in enumerate((both, both[::-1]), 10):
            prompt = random_prompts([70], VOCAB, seed)[0]
            writer.client.generate(prompt, **OPTIONS)

            def is_saved(writer=writer):
                stats = worker_status(writer.address).kv_cache
                return stats.saved_blocks == stats.offloaded_blocks

            wait_for(is_saved, "the saves")
            completion = reader.client.generate(prompt, **OPTIONS)
            assert completion.usage.num_cached_tokens == 64
            parity.assert_greedy_match(reader.model, prompt, completion)

    def test_blocks_pass_between_layouts_after_a_bad_step(self, both):
        for served in both:
            served.scheduler.process.kill()
        with leased(both[0]) as (stub, token), pytest.raises(grpc.RpcError, match="slots"):
            step = prefill(token)
            step.slots = pack_ints([99])
            list(stub.Step(iter([step])))
        with (
            leased(both[0]) as ranks,
            leased(both[1]) as alone,
            offloaded(*ranks),
            offloaded(*alone),
        ):
            theirs = read_blocks(*alone, [0, 1])
            assert np.allclose(read_blocks(*ranks, [0, 1]), theirs, atol=1e-4)
            source = pb.ReadBlocksRequest(
                fencing_token=alone[1], group=1, host_block_ids=pack_ints([0, 1])
            )
            pull = pb.PullBlocksRequest(
                fencing_token=ranks[1],
                source_address=both[1].worker_address,
                source=source,
                host_block_ids=pack_ints([7, 3]),
                timeout_seconds=60,
            )
            assert ranks[0].PullBlocks(pull).num_blocks == 2
            assert np.array_equal(read_blocks(*ranks, [7, 3]), theirs)

    def test_a_killed_rank_ends_the_worker(self, served):
        assert_all_end(served, 3)
        assert "error: rank 3 has ended" in served.worker.output


@contextmanager
def leased(served):
    def lease():
        try:
            return stub.Lease(pb.LeaseRequest(num_valid_token_ids=VOCAB)).fencing_token
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.FAILED_PRECONDITION

    with open_channel(served.worker_address, Credentials()) as channel:
        stub = WorkerStub(channel)
        yield stub, wait_for(lease, "the last lease to end")


def prefill(token):
    """It fills blocks 0 and 1."""
    both = pack_ints([0, 1])
    return pb.StepRequest(
        fencing_token=token,
        step_number=1,
        slots=pack_ints([0]),
        num_tokens=pack_ints([32]),
        new_sequences=[pb.NewSequence(token_ids=pack_ints(range(5, 37)), top_p=1)],
        block_appends=[pb.BlockAppends(slots=pack_ints([0, 0]), indices=both, block_ids=both)] * 2,
    )


@contextmanager
def offloaded(stub, token):
    steps, both = SimpleQueue(), pack_ints([0, 1])
    results = stub.Step(iter(steps.get, None))
    steps.put(prefill(token))
    next(results)
    transfer = pb.Transfer(number=1, group=1, is_offload=True, block_ids=both, host_block_ids=both)
    steps.put(pb.StepRequest(fencing_token=token, transfers=[transfer]))
    try:
        yield
    finally:
        steps.put(None)


def read_blocks(stub, token, block_ids):
    request = pb.ReadBlocksRequest(
        fencing_token=token, group=1, host_block_ids=pack_ints(block_ids), after_transfer=1
    )
    return np.frombuffer(b"".join(piece.data for piece in stub.ReadBlocks(request)), np.float32)


def test_a_ranks_start_up_error_ends_the_worker_with_its_message(tmp_path_factory):
    model, folder = saved(tmp_path_factory, "llama")
    # Only the first stage reads it, so rank 0 finds nothing wrong.
    weights = {k: v for k, v in model.state_dict().items() if "layers.0.mlp.up" not in k}
    model.save_pretrained(folder, state_dict=weights)
    with start_ranks(folder, "--pp", 2) as worker:
        assert worker.wait() == 1
        assert "Traceback" not in worker.output
        assert "rank 1: the checkpoint has no tensor model.layers.0.mlp.up_proj" in worker.output
