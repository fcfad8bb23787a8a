"""Token masks, top-k and top-p thresholds, and sampling."""

from octavo_kernels.runtime.dispatch import operation
from octavo_kernels.sampling.reference import masks as _masks
from octavo_kernels.sampling.reference import sampling as _sampling
from octavo_kernels.sampling.reference import thresholds as _thresholds

find_thresholds = operation(_thresholds.find_thresholds)
apply_masks = operation(_masks.apply_masks)
sample = operation(_sampling.sample)
