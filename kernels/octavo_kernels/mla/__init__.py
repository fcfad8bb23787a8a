"""Multi-head latent attention (MLA) and its sparse indexer."""

from octavo_kernels.mla.reference import expanded as _expanded
from octavo_kernels.mla.reference import head_matmul as _head_matmul
from octavo_kernels.mla.reference import indexer as _indexer
from octavo_kernels.mla.reference import latent_attention as _latent_attention
from octavo_kernels.mla.reference import latent_rows as _latent_rows
from octavo_kernels.runtime.dispatch import operation

per_head_matmul = operation(_head_matmul.per_head_matmul)
select_keys = operation(_indexer.select_keys)
attend_latents = operation(_latent_attention.attend_latents)
attend_expanded = operation(_expanded.attend_expanded)
rotate_heads = operation(_latent_rows.rotate_heads)
write_index_key = operation(_latent_rows.write_index_key)
write_latent = operation(_latent_rows.write_latent)
