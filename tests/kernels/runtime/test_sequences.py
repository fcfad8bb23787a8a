from copy import deepcopy

import torch

from octavo_kernels.runtime.tensors import (
    MAX_NODES,
    PADDING,
    Branches,
    SequenceTables,
    StepRows,
    TreeTables,
)


def test_a_padded_step_reads_and_advances_only_its_own_sequences(kernels, reference, device):
    def ints(values):
        return torch.as_tensor(values, dtype=torch.int32, device=device)

    # Slot 3 decodes, slot 0 is in mid-prompt, slot 1 finishes its prompt, and slot 2 sits out.
    tables = SequenceTables(
        token_ids=ints(torch.randint(1, 1000, (4, 301))),
        num_known=ints([300, 20, 9, 33]),
        num_computed=ints([16, 15, 8, 32]),
        block_ids=ints(torch.randperm(2 * 4 * 19).view(2, 4, 19)),
        position_offsets=ints([0, -7, 1, 40]),
    )
    rows = StepRows(
        slots=ints([3, 0, 1, PADDING, PADDING]),
        query_starts=ints([0, 1, 141, 146, 146, 146]),
        token_rows=ints([0] + [1] * 140 + [2] * 5 + [PADDING] * 4),
    )
    nodes = rows.slots.clamp(max=0)
    branches = Branches(TreeTables(*nodes.new_zeros(3, 4, MAX_NODES)), nodes, nodes)
    inputs, expected = (it.gather_inputs(tables, rows, branches, 16) for it in (kernels, reference))
    torch.testing.assert_close(vars(inputs), vars(expected))
    assert inputs.positions.tolist() == [72, *range(16, 156), *range(8, 13), 0, 0, 0, 0]
    assert inputs.context_lens.tolist() == [33, 156, 20, 0, 0]
    assert (inputs.slot_mapping[:, 146:] == PADDING).all()

    samples, logprobs = ints([7, 8, 9, 10, 11]), -torch.rand(5, device=device)
    expected_tables = deepcopy(tables)
    expected = reference.advance_sequences(expected_tables, rows, samples, logprobs)
    torch.testing.assert_close(kernels.advance_sequences(tables, rows, samples, logprobs), expected)
    torch.testing.assert_close(vars(tables), vars(expected_tables))
    assert tables.num_known.tolist() == [300, 21, 9, 34]
    assert tables.token_ids[[3, 1], [33, 20]].tolist() == [7, 9]
