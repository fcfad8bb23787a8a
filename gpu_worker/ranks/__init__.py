"""Tensor and pipeline parallelism: one worker as several processes, with rank 0 in charge."""
