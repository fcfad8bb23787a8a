"""The processes of tensor and pipeline parallelism, and their connections."""
