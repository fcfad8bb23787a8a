"""The runner alone: on a GPU if there is one, where its steps replay as graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gpu_worker.startup.first_steps import run_first_steps
from gpu_worker.startup.replica import start_replica
from octavo_api.settings.core import WorkerSettings
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import pack_ints, unpack_floats, unpack_ints
from tests.support import parity
from tests.support.checkpoints import TINY, tiny_model
from tests.support.serving import random_prompts


def on_its_own_thread(function, *arguments):
    """A replica sets its thread's stream."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.inference_mode()(function), *arguments).result()


def shrinking_batch(folder, prompts, cuda_graphs):
    """Runs 8, 5 and 3 rows in a pool of NaN with every block live. Returns each row's output."""
    settings = WorkerSettings(dtype="float32", kv_blocks=16, cuda_graphs=cuda_graphs)
    runner = start_replica(str(folder), settings).runner
    run_first_steps(runner, TINY["vocab_size"])
    pool = runner.groups[0].pool.fill_(torch.nan)
    step = worker_pb2.StepRequest()
    for slot, prompt in enumerate(prompts):
        step.new_sequences.add(slot=slot, token_ids=pack_ints(prompt), top_p=1)
    step.block_appends.add(
        slots=pack_ints([*range(8)] * 2),
        indices=pack_ints([0] * 8 + [1] * 8),
        block_ids=pack_ints(range(16)),
    )
    lengths, outputs = [0] * 8, [([], []) for _ in prompts]
    for number, slots in enumerate([range(8), range(8), [0, 2, 4, 6, 7], [0, 3, 7]], 1):
        counts = [1 if lengths[slot] else len(prompts[slot]) for slot in slots]
        step.step_number, step.slots, step.num_tokens = number, pack_ints(slots), pack_ints(counts)
        before = pool.view(torch.int32).clone()
        result = runner.launch(step).result()
        step = worker_pb2.StepRequest(block_appends=[worker_pb2.BlockAppends()])

        scheduled = set()
        tokens, logprobs = unpack_ints(result.token_ids), unpack_floats(result.logprobs)
        for slot, count, token, logprob in zip(slots, counts, tokens, logprobs, strict=True):
            positions = range(lengths[slot], lengths[slot] + count)
            scheduled |= {(slot + 8 * (p // 16), p % 16) for p in positions}
            lengths[slot] += count
            outputs[slot][0].append(int(token))
            outputs[slot][1].append(float(logprob))
        changed = (pool.view(torch.int32) != before).any(dim=(1, 2, 3, 5)).nonzero().tolist()
        assert set(map(tuple, changed)) == scheduled
    return outputs


@pytest.mark.parametrize("cuda_graphs", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gpt2"])
def test_steps_write_only_their_own_kv_and_ignore_stale_nan(tmp_path, model_type, cuda_graphs):
    model = tiny_model(model_type)
    model.save_pretrained(tmp_path)
    prompts = random_prompts([17, 1, 16, 5, 15, 9, 20, 28], TINY["vocab_size"])
    outputs = on_its_own_thread(shrinking_batch, tmp_path, prompts, cuda_graphs)
    for prompt, (token_ids, logprobs) in zip(prompts, outputs, strict=True):
        expected = parity.teacher_forced(model, prompt, token_ids)
        assert token_ids == expected.argmax(dim=1).tolist()
        assert logprobs == pytest.approx(parity.chosen(expected, token_ids).tolist(), abs=1e-3)
