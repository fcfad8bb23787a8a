"""Meta tensors hold no values, so whatever would make the host wait for a GPU fails here."""

import asyncio
from types import SimpleNamespace

import pytest
import torch

from gpu_worker.batch.attachments import AttachmentReader
from gpu_worker.batch.limits import Limits
from gpu_worker.batch.slot_options import OptionRow, SlotOptions
from gpu_worker.batch.tables import DeviceTables
from gpu_worker.sampling import logits_op, outputs
from gpu_worker.sampling.processors import Processors
from gpu_worker.sampling.sampler import logits_ops, run_ops
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import pack_floats, pack_ints

VOCAB = 128_256
META = torch.device("meta")


class OneDevice(torch.overrides.TorchFunctionMode):
    """A list or a host tensor as an index is a blocking copy on a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("__getitem__", "__setitem__") and args[0].is_meta:
            for index in args[1] if isinstance(args[1], tuple) else [args[1]]:
                assert isinstance(index, int | slice | None) or index.is_meta
        return function(*args, **kwargs or {})


def test_edits_and_outputs_read_nothing_back(monkeypatch):
    copied = []
    monkeypatch.setattr(outputs, "_to_host", copied.append)
    spec = SimpleNamespace(vocab_size=VOCAB, hidden_size=8)
    request = worker_pb2.AttachRequest(
        logit_bias={"token_ids": [3], "values": [1]}, bad_words=[{"ids": [1, 2]}]
    )
    attachment = asyncio.run(AttachmentReader(spec, 64, None, META).read(request))
    asked = worker_pb2.SequenceOptions(
        num_prompt_tokens=5,
        repetition_penalty=2,
        presence_penalty=1,
        frequency_penalty=1,
        no_repeat_ngram_size=3,
        min_tokens=9,
        end_ids=[2],
        top_p_decay=0.5,
        top_logprobs=5,
        normalize_logprobs=True,
        num_candidates=4,
        returns_logits=True,
        returns_context_logits=True,
        posterior_threshold=0.1,
    )
    sequence = worker_pb2.NewSequence(
        token_ids=pack_ints(range(5)), options=asked, edited_logits=pack_floats([0] * VOCAB)
    )
    ops = logits_ops(Processors([]))
    rows = [
        OptionRow(row, SlotOptions(sequence, attachment, ops, VOCAB), 0, 5, 0, True)
        for row in (0, 2)
    ]
    logits = torch.empty(3, VOCAB, dtype=torch.bfloat16, device=META)
    ints, floats = (
        torch.empty(3, dtype=kind, device=META) for kind in (torch.int32, torch.float32)
    )
    monkeypatch.setattr(logits_op, "find_thresholds", lambda *_: floats)
    monkeypatch.setattr(logits_op, "sample", lambda *_: (ints, floats))
    tables = DeviceTables(Limits(4, 64, 64, 16, (), 0, 64, None), 1, META)
    step = outputs.StepOutputs()
    with OneDevice():
        run_ops(ops, logits_op.SamplingStep(logits, ints, tables, step, {}), rows)
        step.add_prompt_scores(rows, logits.new_empty(10, VOCAB), tables.sequences)
    assert len(copied) == 16


@pytest.mark.parametrize("width", [300, 128 * 40, 128 * 40 + 77])
def test_top_k_is_torchs(width):
    matrix = torch.randn(50, width + 9)[:, :width]
    matrix[0, -3:] += 9
    matrix[1, 130:135] += 9
    torch.testing.assert_close(tuple(outputs.top_k(matrix, 5)), tuple(matrix.topk(5)))
