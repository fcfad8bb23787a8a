"""A layer's expert weights in any format, as the grouped kernels take them."""

from typing import NamedTuple

from torch import Tensor

from octavo_kernels.gemm.quantized_weight import QuantizedWeight


class Operand(NamedTuple):
    """`QuantizedWeight` describes the fields. A plain weight has only its values."""

    num_outputs: int  # of one expert
    values: Tensor
    scales: Tensor | None = None
    groups: Tensor | None = None
    block_scales: Tensor | None = None
    packing: int = 1
    group_inputs: int = 0
    dequantizes_by_block: bool = False
    four_bit_format: str | None = None

    @staticmethod
    def of(weight: Tensor | QuantizedWeight, num_experts: int) -> "Operand":
        if isinstance(weight, Tensor):
            return Operand(len(weight) // num_experts, weight)
        fields = (getattr(weight, name) for name in Operand._fields[1:])
        return Operand(len(weight.values) // num_experts, *fields)
