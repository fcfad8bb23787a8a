"""The device's tables hold each slot's tokens, whatever the slot held before."""

from random import Random

import numpy as np
import torch

from gpu_worker.batch.limits import Limits
from gpu_worker.batch.tables import DeviceTables
from octavo_api.v1.worker_pb2 import StepRequest
from octavo_api.wire.columns import pack_ints


def test_a_new_sequence_has_its_own_tokens_however_much_it_shares_with_the_last():
    tables = DeviceTables(Limits(4, 64, 64, 16, (), 0, 64, None), 1, torch.device("cpu"))
    draw, on_device = Random(0), tables.sequences.token_ids
    for _ in range(300):
        slot, ids = draw.randrange(2), draw.choices([1, 2], [9, 1], k=draw.randint(1, 12))
        if draw.random() < 0.1:
            tables.reset(8)
        new = {"slot": slot, "token_ids": pack_ints(ids)}
        tables.apply(StepRequest(new_sequences=[new], block_appends=[{}]), np.zeros(4, np.int32))
        assert on_device[slot, : len(ids)].tolist() == ids
        on_device[slot, len(ids) :] = 7  # The sequence generates these.
