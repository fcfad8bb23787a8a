"""Runs an encoder over whole inputs, with the paged attention kernel and a scratch KV pool."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.batch.attention_backend import TiledAttention
from gpu_worker.batch.limits import Limits
from gpu_worker.batch.rows import NO_ADAPTER, HostRows, Ints
from gpu_worker.batch.shapes import StepShape, largest_shape
from gpu_worker.batch.step_buffer import StepBuffer
from gpu_worker.device.transfer import upload
from gpu_worker.layers.attention import ForwardStep, LayerCache
from gpu_worker.lora.step import LoraStep
from gpu_worker.models.encoders import EncoderInputs, EncoderSpec, WithEncoder
from octavo_kernels.runtime.tensors import PADDING, AttentionBatch, StepInputs


class EncoderInput(NamedTuple):
    token_ids: Ints  # zeros if the input is features
    features: NDArray[np.float32] | None  # [frames, width]
    block_ids: Ints  # where its cross-attention KV is written; empty to write nothing
    adapter_slot: int = NO_ADAPTER
    language: int = 0


class EncoderPass:
    def __init__(
        self,
        spec: EncoderSpec,
        model: WithEncoder,
        limits: Limits,
        cross_pool: Tensor | None,
        lora: LoraStep | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.model = model
        self._spec = spec
        self._lora = lora
        self._size = size = limits.tokens_per_block
        self._cross_blocks = () if cross_pool is None else cross_pool.unbind(1)
        heads, head_dim = spec.num_encoder_heads, spec.encoder_head_dim
        self._attention = TiledAttention(heads, [(heads, head_dim)], dtype, device)
        largest = largest_shape(limits, self._attention)
        sections = self._attention.sections(largest.attention)
        self._buffer = StepBuffer(largest.tokens, largest.rows, sections, device)
        # The scratch pool holds one layer's keys and values, which the next layer overwrites.
        num_blocks = limits.max_batch_tokens // size + limits.max_batch_size
        self._scratch = torch.empty(
            num_blocks, 2, heads, size, head_dim, dtype=dtype, device=device
        )
        self._steps = torch.arange(limits.max_blocks_per_input, dtype=torch.int32, device=device)

    def run(
        self, inputs: Sequence[EncoderInput], is_warm_up: bool = False
    ) -> tuple[Tensor, ForwardStep]:
        """Encode inputs that are all features or all tokens, and write their cross-attention KV."""
        lengths = np.array([len(it.token_ids) for it in inputs], np.int32)
        positions = np.concatenate([np.arange(n, dtype=np.int32) for n in lengths])
        step, features = self._bind(inputs, lengths, positions, is_warm_up), None
        if parts := [self._upload(it.features) for it in inputs if it.features is not None]:
            features = torch.cat(parts).to(self._scratch.dtype)
        config = self._spec.encoder
        if features is not None and not config.feature_size:
            hidden = features
        else:
            frames = None if features is None else features.unflatten(0, (len(inputs), -1))
            languages = np.repeat([it.language for it in inputs], lengths)
            present = {it.language for it in inputs if config.languages}
            by_language = {it: self._upload(np.flatnonzero(languages == it)) for it in present}
            hidden = self.model.encode(step, EncoderInputs(frames, by_language))
        if self._cross_blocks:
            places = self._upload(np.concatenate([self._cross_slot_mapping(it) for it in inputs]))
            for layer, blocks in zip(self.model.cross_attentions, self._cross_blocks, strict=True):
                layer.write(hidden, step, blocks, places)
        return hidden, step

    def _bind(
        self, inputs: Sequence[EncoderInput], lengths: Ints, positions: Ints, is_warm_up: bool
    ) -> ForwardStep:
        numbers = np.arange(len(inputs), dtype=np.int32)
        adapter_slots = np.array([it.adapter_slot for it in inputs], np.int32)
        rows = HostRows(numbers, lengths, lengths, adapter_slots, np.zeros_like(numbers))
        capacity, sections = self._attention.plan(rows, has_trees=False)
        if is_warm_up:
            capacity = self._attention.warm_up_capacity(capacity)
        shape = StepShape(len(positions), len(inputs), capacity)
        self._buffer.write(shape.tokens, shape.rows, rows, sections)

        num_blocks = -(-lengths // self._size)
        first_blocks = (num_blocks.cumsum() - num_blocks).astype(np.int32)
        slot_mapping = self._upload(first_blocks.repeat(lengths) * self._size + positions)
        step_rows, context_lens = self._buffer.rows(shape.rows, shape.tokens), self._upload(lengths)
        table = self._upload(first_blocks)[:, None] + self._steps
        batch = AttentionBatch(
            step_rows.slots,
            step_rows.query_starts,
            context_lens,
            table,
            self._attention.metadata(self._buffer, capacity),
            window_tokens=0,
            is_causal=False,
        )
        cache = LayerCache(self._scratch, slot_mapping, batch, self._attention.bind(batch))
        token_ids = self._upload(np.concatenate([it.token_ids for it in inputs]))
        last_tokens = step_rows.query_starts[1:] - 1
        own = StepInputs(
            token_ids, self._upload(positions), slot_mapping[None], context_lens, last_tokens
        )
        step = ForwardStep(step_rows, own, [cache], [None])
        if self._lora and (is_warm_up or (adapter_slots != NO_ADAPTER).any()):
            self._lora.write(shape, rows)
            step = replace(step, adapt_tokens=self._lora.bind()[0])
        return step

    def _cross_slot_mapping(self, one: EncoderInput) -> Ints:
        if not len(one.block_ids):
            return np.full_like(one.token_ids, PADDING)
        places = one.block_ids[:, None] * self._size + np.arange(self._size, dtype=np.int32)
        return places.ravel()[: len(one.token_ids)].astype(np.int32)

    def _upload(self, values: NDArray[np.generic]) -> Tensor:
        return upload(values, self._scratch.device)
