"""Bounds that both ends of a connection rely on."""

MAX_MESSAGE_BYTES = 16 << 20
# A step carries the whole prompt of each sequence that joins, and its result the encoder's output.
MAX_STEP_BYTES = (1 << 31) - 1
MAX_PIPELINE_DEPTH = 8
MAX_CASCADE_SPANS_PER_ROW = 3
MAX_TOP_LOGPROBS = 20
MAX_NGRAM_SIZE = 32
MAX_WORD_TOKENS = 32
MAX_CANDIDATES = 1024
# Logits ride in a step's result, so this bounds how long they can delay the next result.
MAX_STEP_LOGITS_BYTES = 8 << 20
KV_EVENT_FORMAT_VERSION = 1
# This limits one sequence in one step. With its newest token, the drafts make a tree of 128 nodes.
MAX_DRAFT_TOKENS = 127
# A guess of the suffix drafter covers the steps in flight as well as the drafts.
MAX_GUESS_TOKENS = 256
# A step with chains of drafts has a CUDA graph only up to this size, which keeps start-up short.
MAX_DRAFT_GRAPH_TOKENS = 512
# A step's vision encoder reads this many patches for each prompt token that the step may hold.
VISION_PATCHES_PER_TOKEN = 4
# This bounds each of the texts that open and close reasoning.
MAX_MARKER_BYTES = 64
