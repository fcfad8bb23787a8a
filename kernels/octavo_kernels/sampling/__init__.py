"""Token masks, top-k and top-p thresholds, and sampling."""

from octavo_kernels.runtime.dispatch import operation
from octavo_kernels.sampling.reference import cutoffs as _cutoffs
from octavo_kernels.sampling.reference import masks as _masks
from octavo_kernels.sampling.reference import sampling as _sampling

find_cutoffs = operation(_cutoffs.find_cutoffs)
apply_masks = operation(_masks.apply_masks)
sample = operation(_sampling.sample)
