"""The gated delta net and Mamba-2 against transformers' layers, over steps of every kind.

transformers reads each sequence whole. Ours gets it in pieces, among padding and other sequences,
with NaN in all that is unused.
"""

import pytest
import torch
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from octavo_kernels.recurrent.linear_tensors import (
    LOG_TOKENS,
    MAX_DRAFTS,
    LinearShape,
    LinearState,
    LinearWeights,
)
from octavo_kernels.runtime.tensors import PADDING, StepRows

pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")

HIDDEN, NUM_SLOTS, NUM_PADDING = 32, 6, 2
SMALL = LinearShape(1, 2, 16, 16, 4)
UNEVEN = LinearShape(2, 6, 12, 20, 3)
OTHER_SHAPES = [(UNEVEN, torch.float32)]
if torch.cuda.is_available():
    # Only a GPU chooses its kernels and its way of loading tiles by the shape and the dtype.
    OTHER_SHAPES += [
        (UNEVEN, torch.bfloat16),
        (LinearShape(2, 2, 16, 32, 4), torch.bfloat16),
        (LinearShape(1, 2, 128, 64, 2), torch.float16),
        (LinearShape(2, 4, 128, 128, 4), torch.float16),
    ]
PUBLISHED = {
    "gated_delta_net": LinearShape(16, 48, 128, 128, 4),
    "mamba2": LinearShape(8, 64, 128, 64, 4),
}


def delta_net(shape):
    """Returns transformers' layer, our input projections, and the weights that only it has."""
    config = qwen.Qwen3_5TextConfig(
        hidden_size=HIDDEN,
        num_hidden_layers=1,
        linear_num_key_heads=shape.num_key_heads,
        linear_num_value_heads=shape.num_value_heads,
        linear_key_head_dim=shape.key_dim,
        linear_value_head_dim=shape.value_dim,
        linear_conv_kernel_dim=shape.num_taps,
    )
    layer = qwen.Qwen3_5GatedDeltaNet(config, 0)
    parts = (layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a)
    return layer, [it.weight for it in parts], {}


def mamba2(shape):
    config = nemotron.NemotronHConfig(
        hidden_size=HIDDEN,
        n_groups=shape.num_key_heads,
        mamba_num_heads=shape.num_value_heads,
        ssm_state_size=shape.key_dim,
        mamba_head_dim=shape.value_dim,
        conv_kernel=shape.num_taps,
        chunk_size=32,
    )
    layer = nemotron.NemotronHMamba2Mixer(config, 0)
    layer.time_step_limit = (0.15, 1.5)
    layer.D.normal_()
    widths = (shape.value_width, shape.conv_width, shape.num_value_heads)
    gate, xbc, time_steps = layer.in_proj.weight.split(widths)
    return layer, [xbc, gate, time_steps], {"d": layer.D, "time_step_limit": layer.time_step_limit}


class Sequences:
    """Runs one layer a step at a time, and checks each output."""

    def __init__(self, versions, name, shape, device, dtype):
        layer, self.projections, own = (mamba2 if name == "mamba2" else delta_net)(shape)
        self.layer, self.device, self.dtype = layer.to(device), device, dtype
        layer.out_proj.forward = lambda x: x
        # The first head remembers for hundreds of tokens, and the last forgets at once.
        layer.A_log.copy_(torch.linspace(-5, 3, shape.num_value_heads))
        layer.dt_bias.normal_()
        layer.norm.weight.uniform_(0.5, 1.5)
        bias = layer.conv1d.bias
        self.weights = LinearWeights(
            shape,
            layer.conv1d.weight[:, 0].T.contiguous().to(dtype),
            None if bias is None else bias.to(dtype),
            -layer.A_log.exp(),
            layer.dt_bias,
            layer.norm.weight.to(dtype),
            layer.norm.variance_epsilon,
            **own,
        )
        self.plan, self.operation = versions.plan_linear_attention, getattr(versions, name)
        # The middle one of three layers is ours.
        self.pools = [
            torch.full((NUM_SLOTS, 3, *sizes), torch.nan).to(device, torch.float if wide else dtype)
            for sizes, wide in shape.state_sizes
        ]
        self.num_folded = torch.full((NUM_SLOTS, 4), 12345, dtype=torch.int32, device=device)
        self.inputs = {}

    def step(self, *rows, common=0):
        """A row is a slot and its known tokens, then any drafts and how many of them are right.

        `common` is added to every token's input.
        """
        table, new, outputs = [], [], []
        for slot, num_known, num_drafts, num_right in ((*row, 0, 0)[:4] for row in rows):
            new.append(torch.randn(num_known + num_drafts, HIDDEN, device=self.device) + common)
            inputs = torch.cat((self.inputs.get(slot, new[-1][:0]), new[-1]))
            end = len(inputs) - num_drafts
            table += [(slot, 0, num_known, end)]
            table += [(slot, node, 1, end + node) for node in range(1, num_drafts + 1)]
            self.inputs[slot] = inputs[: end + num_right]
            outputs.append(self.layer(inputs[None])[0, -len(new[-1]) :])
        table += [(PADDING, PADDING, 0, 0)] * NUM_PADDING
        slots, nodes, counts, ends = (it.clone() for it in torch.tensor(table).T)
        token_rows = [*torch.arange(len(table)).repeat_interleave(counts), *[PADDING] * NUM_PADDING]
        *columns, nodes, ends = (
            torch.as_tensor(it).to(self.device, torch.int32)
            for it in (slots, [0, *counts.cumsum(0)], token_rows, nodes, ends)
        )
        has_prefills = bool(counts.max() > 1)
        batch = self.plan(self.num_folded[:, 0], StepRows(*columns), nodes, ends, has_prefills)

        x = torch.cat((*new, torch.full((NUM_PADDING, HIDDEN), torch.nan, device=self.device)))
        projected = (x @ torch.cat(self.projections).T.to(self.device)).to(self.dtype)
        parts = projected.split([len(it) for it in self.projections], dim=1)
        state = LinearState(*(pool[:, 1] for pool in self.pools))
        ours = self.operation(*parts, self.weights, state, batch)[:-NUM_PADDING]
        expected = torch.cat(outputs)
        errors = (ours - expected).norm(dim=1) / expected.norm(dim=1)
        # The norm magnifies the rounding of the rare token whose query is square to the keys.
        bound = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}[self.dtype]
        assert errors.mean() < bound
        assert errors.max() < 10 * bound
        assert all(pool[:, ::2].isnan().all() for pool in self.pools)

    def copy(self, source, target):
        for pool in (*self.pools, self.num_folded):
            pool[target] = pool[source]
        self.inputs[target] = self.inputs[source]


@pytest.fixture(params=["gated_delta_net", "mamba2"])
def name(request):
    with torch.no_grad():
        yield request.param


@pytest.fixture(params=["reference", "kernels"])
def start(request, name, device):
    def start(shape, dtype=torch.float32):
        own = PUBLISHED[name] if device.type == "cuda" and shape == SMALL else shape
        return Sequences(request.getfixturevalue(request.param), name, own, device, dtype)

    return start


def test_prefills_and_decodes_share_steps(start, dtype):
    sequences = start(SMALL, dtype)
    sequences.step((3, 150), (0, 1), (5, 2))
    sequences.step((0, 1), (3, 1), (5, 64))
    sequences.step((5, 1), (0, 2), (3, 65))


@pytest.mark.parametrize(("shape", "dtype"), OTHER_SHAPES, ids=str)
def test_other_shapes(start, shape, dtype):
    sequences = start(shape, dtype)
    sequences.step((1, 66, MAX_DRAFTS, MAX_DRAFTS))
    sequences.step((1, 1, MAX_DRAFTS, 2))
    sequences.step((1, 1, MAX_DRAFTS, 0))
    sequences.step((1, 3))


def test_similar_keys_do_not_upset_the_triangular_solve(start, device):
    sequences = start(SMALL, torch.bfloat16 if device.type == "cuda" else torch.float16)
    sequences.step((0, 128), common=4 * torch.randn(HIDDEN, device=device))


def test_decodes_go_on_past_a_full_log(start):
    sequences = start(SMALL)
    for _ in range(LOG_TOKENS + 2):
        sequences.step((2, 1))


def test_rejected_drafts_leave_no_trace(start, dtype):
    sequences = start(SMALL, dtype)
    sequences.step((4, 5, 3, 1), (1, 1, 2, 0))
    for num_drafts, num_right in (
        (MAX_DRAFTS, 6),
        (MAX_DRAFTS, MAX_DRAFTS),
        (MAX_DRAFTS, 0),
        (1, 1),
    ):
        sequences.step((4, 1, num_drafts, num_right))
    sequences.step((1, 1), (4, 2))


def test_a_copy_of_a_slot_goes_on_alone_and_a_used_slot_starts_afresh(start):
    sequences = start(SMALL)
    sequences.step((0, 9, 4, 3))
    sequences.copy(0, 1)
    sequences.step((0, 1), (1, 4))
    sequences.inputs.clear()
    sequences.step((0, 3), (1, 1))
