"""Proposing and verifying drafts for speculative decoding."""

from octavo_kernels.runtime.dispatch import operation
from octavo_kernels.speculation.reference import ngrams as _ngrams
from octavo_kernels.speculation.reference import trees as _trees

continue_ngrams = operation(_ngrams.continue_ngrams, placed_by="token_ids")
place_guesses = operation(_ngrams.place_guesses, placed_by="token_ids")
accept_drafts = operation(_trees.accept_drafts, placed_by="token_ids")
compact_kv = operation(_trees.compact_kv)
trace_branches = operation(_trees.trace_branches, placed_by="parents")
