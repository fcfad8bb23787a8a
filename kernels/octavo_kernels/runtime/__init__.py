"""What all kernels share: tensor groups, the card's features and launching."""

from octavo_kernels.runtime.dispatch import operation
from octavo_kernels.runtime.reference import memory as _memory
from octavo_kernels.runtime.reference import sequences as _sequences

copy_memory = operation(_memory.copy_memory)
advance_sequences = operation(_sequences.advance_sequences, placed_by="token_ids")
gather_inputs = operation(_sequences.gather_inputs, placed_by="token_ids")
