"""Picks the kernel for a grouped matmul, by the routing, the weight's format and the card."""

from torch import Tensor

from octavo_kernels.gemm.quantized_weight import QuantizedWeight
from octavo_kernels.moe import four_bit_matvec, hopper_grouped, matvec
from octavo_kernels.moe.epilogue import Epilogue
from octavo_kernels.moe.experts import mix_experts
from octavo_kernels.moe.operand import Operand
from octavo_kernels.moe.portable_grouped import portable_grouped_matmul
from octavo_kernels.moe.sorting import group_by_expert
from octavo_kernels.moe.tiles import Routing, SortedRouting


def grouped_matmul(
    x: Tensor, weight: Tensor | QuantizedWeight, routing: Routing, epilogue: Epilogue
) -> Tensor:
    x, operand = x.contiguous(), Operand.of(weight, routing.num_experts)
    is_routing_ready = epilogue.shares is not None
    if not isinstance(routing, SortedRouting):
        if matvec.supports(x, operand):
            if four_bit_matvec.supports(x, operand, routing):
                return four_bit_matvec.four_bit_matvec(x, operand, routing, epilogue)
            return matvec.expert_matvec(x, operand, routing, epilogue)
        routing = group_by_expert(routing.experts, None, routing.num_experts, x.dtype)
        is_routing_ready = False
    y = x.new_empty(len(routing.members), epilogue.width(operand.num_outputs))
    if hopper_grouped.supports(x, operand):
        hopper_grouped.hopper_grouped_matmul(x, operand, routing, epilogue, y, is_routing_ready)
    else:
        portable_grouped_matmul(x, operand, routing, epilogue, y)
    return y if epilogue.shares is None else mix_experts(y, epilogue.shares, routing)
