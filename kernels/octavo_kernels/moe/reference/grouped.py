import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.elementwise.reference.activation import activate
from octavo_kernels.gemm.quantized_weight import QuantizedWeight
from octavo_kernels.gemm.reference.quantized import quantized_linear
from octavo_kernels.moe.epilogue import Epilogue
from octavo_kernels.moe.reference.experts import mix_experts
from octavo_kernels.moe.tiles import Routing


def grouped_matmul(
    x: Tensor,  # [tokens, inputs] or [pairs, inputs]
    weight: Tensor | QuantizedWeight,  # [experts * outputs, inputs], without `quantizes_inputs`
    routing: Routing,
    epilogue: Epilogue,
) -> Tensor:
    """Multiplies each pair's input by its expert's matrix, and applies the epilogue.

    Without shares the result has a row for each pair, which is undefined if the pair is unrouted.
    A matmul with shares must follow one without them that had the same routing. That lets it read
    the routing and its first weights while the other still runs.
    """
    (bias, activation, shares), experts = epilogue, routing.experts.flatten()
    size = len(weight if isinstance(weight, Tensor) else weight.values) // routing.num_experts
    y = x.new_zeros(len(experts), size)
    for expert in set(experts.tolist()) & set(range(routing.num_experts)):
        pairs = (experts == expert).nonzero()[:, 0]
        own, rows = x[pairs // (len(y) // len(x))], slice(expert * size, (expert + 1) * size)
        own_bias = None if bias is None else bias[expert]
        if isinstance(weight, Tensor):
            y[pairs] = F.linear(own, weight[rows], own_bias)
        else:
            y[pairs] = quantized_linear(own, weight.select(rows), own_bias, None)
    y = activate(y, activation) if activation else y
    return y if shares is None else mix_experts(y, shares, routing)
