"""Compares the graph that will be served with transformers' untouched module, on a short prompt.

Both get the same random output from each matmul, and must give the same input to each. That costs
little whatever the model's size, and no error grows from layer to layer. The graph takes the prompt
in two steps and out of order, so any layer that mixes tokens outside attention shows.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpu_worker.distributed.shard import WHOLE
from gpu_worker.layers.attention import ForwardStep, LayerCache
from gpu_worker.layers.routers import Choice
from gpu_worker.loading.matrix import Matrix
from gpu_worker.loading.tensor_files import Header
from gpu_worker.loading.weights import MatrixSource, Weights
from gpu_worker.models.fallback.graph import TRACED_DTYPE, UnsupportedError, ordered
from gpu_worker.models.fallback.interception import Interceptor, LinearCall
from gpu_worker.models.fallback.operations import Attention, Loader, MixExperts, RunExperts
from gpu_worker.models.fallback.plan import Plan
from gpu_worker.models.fallback.probes import agree
from gpu_worker.models.fallback.skeleton import Skeleton, in_float32
from gpu_worker.models.fallback.tracing import Trace
from octavo_kernels.attention import bind_attention
from octavo_kernels.runtime.tensors import AttentionBatch, AttentionTiles, StepInputs, StepRows

# These are the positions in each step. The module was traced at other lengths.
_STEPS = ((4, 0, 6, 2, 1, 5, 3), (12, 9, 7, 16, 11, 8, 14, 10, 15, 13))
_NUM_TOKENS = sum(map(len, _STEPS))
# A sharp softmax magnifies the rounding of float32 to about a third of this.
_TOLERANCE = 1e-3
# The matmuls' outputs are this large, so that soft caps and clamps have an effect.
_MAGNITUDE = 2.0
# This few outputs may be coefficients of the residual, which must not grow with each layer.
_MAX_COEFFICIENTS = 16


class _Exchange(NamedTuple):
    """The inputs and the output of a matmul or a layer of experts, with a row for each token."""

    inputs: tuple[Tensor, ...]
    output: Tensor


class _Recorder(Interceptor):
    """Runs the module with its own attention, masks, norms and RoPE."""

    def __init__(self, skeleton: Skeleton) -> None:
        super().__init__(skeleton, _NUM_TOKENS)
        self.exchanges: dict[str, list[_Exchange]] = defaultdict(list)
        self.hidden_states = torch.zeros(0)  # what the model would give without its head
        self._generator = torch.Generator().manual_seed(0)

    def _leave(self, part: nn.Module, args: object, result: object) -> None:
        super()._leave(part, args, result)
        self.hidden_states = getattr(result, "last_hidden_state", self.hidden_states)

    def _answer(self, name: str, width: int, *inputs: Tensor) -> Tensor:
        magnitude = _MAGNITUDE if width > _MAX_COEFFICIENTS else 1 / _MAGNITUDE**2
        output = magnitude * torch.randn(_NUM_TOKENS, width, generator=self._generator)
        rows = tuple(it.reshape(_NUM_TOKENS, -1).float().clone() for it in inputs)
        self.exchanges[name].append(_Exchange(rows, output))
        return output.to(TRACED_DTYPE)

    def _linear(self, call: LinearCall) -> Tensor:
        return self._answer(call.name, call.num_outputs, call.x).view(*call.x.shape[:-1], -1)

    def _experts(self, module: Any, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        by_expert = _by_expert(Choice(ids, shares), len(module.down_proj))
        return self._answer(self._names[module], x.shape[1], x, by_expert)


def _by_expert(choice: Choice, num_experts: int) -> Tensor:
    shares = torch.zeros(len(choice.shares), num_experts)
    return shares.scatter_add_(1, choice.expert_ids.long(), choice.shares.float())


@dataclass
class _Script:
    """Gives the graph the outputs that the module got, if it has the same inputs."""

    exchanges: dict[str, list[_Exchange]] = field(default_factory=dict)
    positions: Tensor = field(default_factory=lambda: torch.zeros(0))
    calls: dict[str, int] = field(default_factory=lambda: defaultdict(int))

    def answer(self, name: str, *inputs: Tensor) -> Tensor:
        exchanges = self.exchanges[name]
        expected, output = exchanges[self.calls[name] % len(exchanges)]
        self.calls[name] += 1
        for ours, theirs in zip(inputs, expected, strict=True):
            _require_same(ours, theirs[self.positions], f"the input of {name}")
        return output[self.positions]


def _require_same(ours: Tensor, theirs: Tensor, what: str) -> None:
    if not agree(theirs, ours, _TOLERANCE):
        raise UnsupportedError(
            f"{what} differs from transformers' when tokens are batched, so a layer before it "
            "mixes tokens, or takes their positions, outside the attention interface"
        )


@dataclass(frozen=True, eq=False)
class _ScriptedMatrix(Matrix):
    script: _Script
    names: tuple[str, ...]

    def matmul(self, x: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
        return torch.cat([self.script.answer(name, x) for name in self.names], dim=1)

    def dense(self) -> Tensor:
        raise AssertionError("a scripted matrix has no weight")


class _StandInWeights(Weights):
    def __init__(self, skeleton: Skeleton, script: _Script) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self._tensors, self._script = skeleton.stand_ins, script

    def has(self, name: str) -> bool:
        return name in self._tensors

    def header(self, name: str) -> Header:
        return Header("F32", tuple(self._tensors[name].shape))

    def read(self, name: str, *shape: int, index: tuple[slice, ...] = ()) -> Tensor:
        return in_float32(self._tensors[name])[index]

    def read_matrix(self, source: MatrixSource) -> Matrix:
        names, width = zip(*((it.module, it.num_outputs) for it in source.parts), strict=True)
        return _ScriptedMatrix(sum(width), source.num_inputs, self._script, names)


class StandInLoader(Loader):
    """Loads a skeleton's stand-ins, in float32 on the CPU, with matmuls that follow a script."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.script = _Script()
        super().__init__(_StandInWeights(skeleton, self.script), WHOLE)

    def experts(self, form: MixExperts) -> RunExperts:
        return lambda x, choice, step, by_row: self.script.answer(
            form.name, x, _by_expert(choice, form.sizes.num_experts)
        )


def check(skeleton: Skeleton, trace: Trace, plan: Plan) -> bool:
    """Raise UnsupportedError unless the plan computes what the module does.

    Return whether the head's input is the hidden states of the model without its head.
    """
    loader, recorder = StandInLoader(skeleton), _Recorder(skeleton)
    _check_positions(skeleton.max_positions, trace, plan, loader)
    table = skeleton.module.get_input_embeddings().weight
    # Some models treat their padding token specially, so the prompt has it.
    token_ids = torch.arange(_NUM_TOKENS) * 7 % len(table)
    text = skeleton.module.config.get_text_config(decoder=True)
    token_ids[5] = (getattr(text, "pad_token_id", None) or 0) % len(table)
    logits = recorder.run(token_ids[None])[0]

    script, body, tail = loader.script, plan.load_body(loader), plan.load_tail(loader)
    script.exchanges = recorder.exchanges
    blocks = [torch.zeros(2, 2, it.num_kv_heads, 16, it.head_dim) for it in plan.layers]
    for positions in map(torch.tensor, _STEPS):
        script.positions, own_ids = positions, token_ids[positions]
        embeddings = (table[own_ids] * trace.embedding_scale).float()
        hidden = body(embeddings, _step(plan.layers, blocks, own_ids.int(), positions.int()))
        _require_same(tail(script.answer(plan.head_name, hidden)), logits[positions], "its output")
    return agree(recorder.exchanges[plan.head_name][0].inputs[0], recorder.hidden_states)


def _check_positions(max_positions: int, trace: Trace, plan: Plan, loader: Loader) -> None:
    """Check that what follows from a position alone can be computed all through the context."""
    nodes = [it for it in ordered([plan.output]) if not it.is_activation and it.inputs]
    inputs = [trace.positions, trace.num_tokens, trace.num_rows]
    program = loader.program(inputs, [*trace.guards, *(it for it in nodes if not it.by_row)])
    for position in (0, max_positions - 1):
        results = program(None, torch.tensor([position] * 2, dtype=torch.int32), 2, 2)
        if results[: len(trace.guards)] != [*trace.guards.values()]:
            raise UnsupportedError("its forward pass depends on how long the sequence is")


def _step(
    layers: tuple[Attention, ...], blocks: list[Tensor], token_ids: Tensor, positions: Tensor
) -> ForwardStep:
    """Make a step in which each token is a row of its own, and all are of one sequence."""
    starts = torch.arange(len(positions) + 1, dtype=torch.int32)
    rows = StepRows(torch.zeros_like(positions), starts, starts[:-1])
    block_ids, empty = starts[None, :2], starts[:0]
    no_tiles = AttentionTiles(empty, empty, empty, None, 1)
    caches = []
    for layer, own in zip(layers, blocks, strict=True):
        batch = AttentionBatch(rows.slots, starts, positions + 1, block_ids, no_tiles, layer.window)
        caches.append(LayerCache(own, positions, batch, bind_attention(batch)))
    tables = [it.rope.cos_sin(_NUM_TOKENS, positions.device) if it.rope else None for it in layers]
    inputs = StepInputs(token_ids, positions, positions[None], positions + 1, starts[:-1])
    return ForwardStep(rows, inputs, caches, tables)
