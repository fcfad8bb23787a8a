"""Bounds that both ends of a connection rely on."""

MAX_MESSAGE_BYTES = 16 << 20
# A step carries the whole prompt of every sequence that joins in it.
MAX_STEP_BYTES = (1 << 31) - 1
MAX_PIPELINE_DEPTH = 8
MAX_SHARED_SPANS_PER_ROW = 3
