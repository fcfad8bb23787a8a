"""Routing and grouped matmuls for a mixture of experts (MoE)."""

from octavo_kernels.moe.reference import expert_groups as _expert_groups
from octavo_kernels.moe.reference import experts as _experts
from octavo_kernels.moe.reference import grouped as _grouped
from octavo_kernels.moe.reference import lora_routes as _lora_routes
from octavo_kernels.moe.reference import sorting as _sorting
from octavo_kernels.runtime.dispatch import operation

choose_in_groups = operation(_expert_groups.choose_in_groups)
choose_experts = operation(_experts.choose_experts)
group_by_expert = operation(_sorting.group_by_expert)
mix_experts = operation(_experts.mix_experts)
grouped_matmul = operation(_grouped.grouped_matmul)
route_lora = operation(_lora_routes.route_lora, placed_by="pages")
