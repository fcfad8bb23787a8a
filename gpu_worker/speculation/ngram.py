"""Prompt lookup: drafts what followed an earlier occurrence of the sequence's last tokens."""

from torch import Tensor

from gpu_worker.speculation.drafter import Drafter, Method
from octavo_api.v1.speculation_pb2 import SpeculationInfo
from octavo_kernels.speculation import continue_ngrams


class NgramDrafter(Drafter):
    def run_stage(self, stage: int, slots: Tensor, counts: Tensor) -> None:
        context = self._context
        following, _ = continue_ngrams(context.tables.sequences, slots)
        # A prompt may hold virtual tokens, which the embedding lacks.
        context.tables.trees.token_ids[slots, 1:] = following[:, :-1].clamp(
            max=context.spec.vocab_size - 1
        )


def ngram_method(info: SpeculationInfo) -> Method:
    return Method(info, NgramDrafter)
