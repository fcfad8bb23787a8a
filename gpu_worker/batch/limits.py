"""A worker's capacity."""

from dataclasses import dataclass

from gpu_worker.batch.groups import GroupPlan, Groups
from gpu_worker.batch.lora_limits import AdapterLimits
from octavo_kernels.runtime.tensors import MAX_NODES

# Every model has CUDA graphs for steps of up to this size.
LEAST_GRAPH_TOKENS = 2048


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    max_batch_tokens: int
    max_model_len: int
    tokens_per_block: int
    groups: Groups
    # GetInfoResponse defines these two.
    min_shared_tokens: int
    max_scored_tokens: int
    adapters: AdapterLimits | None
    max_encoder_tokens: int = 0  # of one input
    cross: GroupPlan | None = None
    num_state_snapshots: int = 1  # if the model has recurrent layers
    max_graph_tokens: int = LEAST_GRAPH_TOKENS  # a larger step launches kernel by kernel
    least_step_picks: int = 0  # which may leave room for drafts in a full batch

    @property
    def max_step_picks(self) -> int:
        """Return the most rows with logits in a step, counting both sequences and drafts."""
        return min(
            max(self.max_batch_size, self.least_step_picks, MAX_NODES), self.max_batch_tokens
        )

    @property
    def max_blocks_per_sequence(self) -> int:
        return -(-self.max_model_len // self.tokens_per_block)

    @property
    def max_blocks_per_input(self) -> int:
        return -(-self.max_encoder_tokens // self.tokens_per_block)
