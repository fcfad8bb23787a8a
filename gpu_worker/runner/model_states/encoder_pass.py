"""Runs an encoder over whole inputs, with the paged attention kernel and a scratch KV pool."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.batch.attention_backend import TiledAttention
from gpu_worker.batch.limits import Limits
from gpu_worker.batch.rows import NO_ADAPTER, HostRows, Ints
from gpu_worker.batch.shapes import StepShape, encoder_graph_shapes, first_fit, largest_shape
from gpu_worker.batch.step_buffer import Section, StepBuffer
from gpu_worker.device import cuda_graphs
from gpu_worker.device.transfer import staged, upload
from gpu_worker.layers.attention import ForwardStep, LayerCache
from gpu_worker.lora.step import LoraStep
from gpu_worker.models.encoders import EncoderInputs, EncoderSpec, WithEncoder
from octavo_kernels.runtime.tensors import PADDING, AttentionBatch, StepInputs

# These sections of the step buffer have a word for each token, or for each input.
_BY_TOKEN = ("token_ids", "positions", "slot_mapping", "cross_slot_mapping")
_BY_INPUT = ("context_lens", "first_blocks")


class EncoderInput(NamedTuple):
    """Holds one sequence's input, or several that are laid end to end."""

    token_ids: Ints  # zeros if the input is features
    lengths: Ints
    features: NDArray[np.float32] | None  # [frames, width]
    block_ids: Ints  # where its cross-attention KV is written; empty to write nothing
    adapter_slot: int = NO_ADAPTER
    language: int = 0


class EncoderPass:
    """A pass is written to a step buffer and then launched, so that CUDA graphs can replay it."""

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
        self._config = config = spec.encoder
        self._limits = limits
        self._lora = lora
        self._size = size = limits.tokens_per_block
        self._cross_blocks = () if cross_pool is None else cross_pool.unbind(1)
        heads, head_dim = spec.num_encoder_heads, spec.encoder_head_dim
        self._attention = TiledAttention(heads, [(heads, head_dim)], dtype, device)
        largest = largest_shape(limits, self._attention)
        sections = [
            *self._attention.sections(largest.attention),
            *(Section(name, largest.tokens) for name in _BY_TOKEN),
            *(Section(name, largest.rows) for name in _BY_INPUT),
        ]
        self._buffer = StepBuffer(largest.tokens, largest.rows, sections, device)
        # The scratch pool holds one layer's keys and values, which the next layer overwrites.
        num_blocks = limits.max_batch_tokens // size + limits.max_batch_size
        self._scratch = torch.empty(
            num_blocks, 2, heads, size, head_dim, dtype=dtype, device=device
        )
        self._steps = torch.arange(limits.max_blocks_per_input, dtype=torch.int32, device=device)
        num_clips = largest.tokens // config.max_tokens if config.feature_size else 0
        self._frames = self._scratch.new_zeros(num_clips, config.num_frames, config.feature_size)
        self._hidden = self._scratch.new_empty(largest.tokens, spec.hidden_size)
        self._replays: dict[StepShape, Callable[[], None]] = {}

    def capture_graphs(self, pool: cuda_graphs.GraphPool) -> int:
        """Capture the passes, unless each depends on which of its tokens have which language."""
        config = self._config
        if config.languages:
            return 0
        input_tokens = config.max_tokens if config.feature_size else None
        shapes = encoder_graph_shapes(self._limits, self._attention, input_tokens)
        self._buffer.clear()
        passes = {it: partial(self._launch, it, {}) for it in sorted(shapes, reverse=True)}
        # Each runs once first, since cuBLAS may allocate for a new size and capture forbids it.
        replays = cuda_graphs.capture(passes, lambda shape: passes[shape](), pool)
        self._replays = {shape: replays[shape] for shape in shapes}
        return len(shapes)

    def run(
        self, inputs: Sequence[EncoderInput], is_warm_up: bool = False
    ) -> tuple[Tensor, ForwardStep]:
        """Encode inputs that are all features or all tokens, and write their cross-attention KV.

        The result has a row for each input and no padding, and is valid until the next pass.
        """
        lengths = np.concatenate([it.lengths for it in inputs])
        numbers, counts = (
            np.arange(len(lengths), dtype=np.int32),
            [len(it.lengths) for it in inputs],
        )
        adapter_slots = np.array([it.adapter_slot for it in inputs], np.int32).repeat(counts)
        rows = HostRows(numbers, lengths, lengths, adapter_slots, np.zeros_like(numbers))
        capacity, sections = self._attention.plan(rows, False)
        if is_warm_up:
            capacity = self._attention.warm_up_capacity(capacity)
        has_adapters = bool(self._lora and (is_warm_up or (adapter_slots != NO_ADAPTER).any()))
        exact = StepShape(int(lengths.sum()), len(lengths), capacity, has_adapters)

        is_encoded = inputs[0].features is not None and not self._config.feature_size
        padded = None if is_encoded else first_fit(self._replays, exact)
        shape = padded or exact
        self._buffer.write(
            shape.tokens, shape.rows, rows, {**sections, **self._columns(inputs, lengths)}
        )
        # Graphs of every size replay once after warm-up, so that must leave no tiles behind.
        if self._lora and has_adapters and not is_warm_up:
            self._lora.write(shape, rows)
        if parts := [it.features for it in inputs if it.features is not None]:
            features = staged(np.concatenate(parts), self._hidden.device)
            room = self._hidden if is_encoded else self._frames.flatten(0, 1)
            room[: len(features)].copy_(features.to(room.device, non_blocking=True))

        if padded:
            self._replays[padded]()
        elif is_encoded:
            self._write_cross_kv(self._bind(exact))
        else:
            self._launch(exact, self._places_by_language(inputs))
        return self._hidden[: exact.tokens], self._bind(exact)

    def _launch(self, shape: StepShape, by_language: dict[int, Tensor]) -> None:
        step = self._bind(shape)
        # Padding must index the embedding tables too.
        step.inputs.token_ids.clamp_(min=0)
        step.inputs.positions.clamp_(min=0)
        frames = self._frames[: shape.rows] if self._config.feature_size else None
        hidden = self.model.encode(step, EncoderInputs(frames, by_language))
        self._hidden[: shape.tokens].copy_(hidden)
        self._write_cross_kv(step)

    def _write_cross_kv(self, step: ForwardStep) -> None:
        count = len(step.inputs.token_ids)
        places = self._buffer.view("cross_slot_mapping", count)
        for layer, blocks in zip(self.model.cross_attentions, self._cross_blocks, strict=True):
            layer.write(self._hidden[:count], step, blocks, places)

    def _bind(self, shape: StepShape) -> ForwardStep:
        """Describe the pass that is in the buffer."""
        buffer = self._buffer
        token_ids, positions, slot_mapping, _ = (buffer.view(it, shape.tokens) for it in _BY_TOKEN)
        context_lens, first_blocks = (buffer.view(it, shape.rows) for it in _BY_INPUT)
        rows = buffer.rows(shape.rows, shape.tokens)
        batch = AttentionBatch(
            rows.slots,
            rows.query_starts,
            context_lens,
            first_blocks[:, None] + self._steps,
            self._attention.metadata(buffer, shape.attention),
            window_tokens=0,
            is_causal=False,
        )
        cache = LayerCache(self._scratch, slot_mapping, batch, self._attention.bind(batch))
        last_tokens = rows.query_starts[1:] - 1
        own = StepInputs(token_ids, positions, slot_mapping[None], context_lens, last_tokens)
        step = ForwardStep(rows, own, [cache], [None])
        if self._lora and shape.has_adapters:
            step = replace(step, adapt_tokens=self._lora.bind()[0])
        return step

    def _columns(self, inputs: Sequence[EncoderInput], lengths: Ints) -> dict[str, Ints]:
        """Return the sections that place each token in its input and in the pools."""
        positions = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
        num_blocks = -(-lengths // self._size)
        first_blocks = num_blocks.cumsum() - num_blocks
        columns = {
            "token_ids": np.concatenate([it.token_ids for it in inputs]),
            "positions": positions,
            "slot_mapping": first_blocks.repeat(lengths) * self._size + positions,
            "context_lens": lengths,
            "first_blocks": first_blocks,
        }
        if self._cross_blocks:
            columns["cross_slot_mapping"] = np.concatenate([*map(self._cross_slot_mapping, inputs)])
        return columns

    def _cross_slot_mapping(self, one: EncoderInput) -> Ints:
        if not len(one.block_ids):
            return np.full_like(one.token_ids, PADDING)
        places = one.block_ids[:, None] * self._size + np.arange(self._size, dtype=np.int32)
        return places.ravel()[: len(one.token_ids)].astype(np.int32)

    def _places_by_language(self, inputs: Sequence[EncoderInput]) -> dict[int, Tensor]:
        if not self._config.languages:
            return {}
        languages = np.repeat([it.language for it in inputs], [len(it.token_ids) for it in inputs])
        return {
            language: upload(np.flatnonzero(languages == language), self._hidden.device)
            for language in {it.language for it in inputs}
        }
