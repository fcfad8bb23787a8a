"""The workloads, and the figures that they are compared with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# Llama 3.1 8B's shape. It runs on random weights, with no tokenizer.
STANDARD_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
STANDARD_NAME = "Llama 3.1 8B's shape"
STANDARD_SETTINGS = {
    "random_weights": True,
    "device": "cuda",
    "dtype": "bfloat16",
    "max_model_len": 8192,
}

H100 = "NVIDIA H100 80GB HBM3"
H200 = "NVIDIA H200"


class Reference(NamedTuple):
    """Tokens a second on the standard model."""

    vllm: int
    floor: int


class Job(NamedTuple):
    prompt: list[int]
    num_output_tokens: int


@dataclass(frozen=True)
class Workload:
    name: str
    lengths: list[tuple[int, int]]  # of each request's own prompt tokens, and of its output
    references: Mapping[str, Reference] = field(default_factory=dict)  # by card
    counts_prompt_tokens: bool = False
    # Request i starts with shared prefix i mod num_prefixes.
    num_prefixes: int = 1
    prefix_tokens: int = 0
    model: str | None = None  # if not the standard one
    is_compared_with_transformers: bool = False

    def jobs(self, vocab_size: int) -> list[Job]:
        """Fresh tokens each time, so that no run gains from the one before."""
        random = np.random.default_rng()
        prefixes = random.integers(
            vocab_size, size=(self.num_prefixes, self.prefix_tokens)
        ).tolist()
        return [
            Job(
                prefixes[i % self.num_prefixes] + random.integers(vocab_size, size=own).tolist(),
                out,
            )
            for i, (own, out) in enumerate(self.lengths)
        ]


_ALL = [
    Workload("single", [(128, 512)], {H100: Reference(153, 200), H200: Reference(204, 283)}),
    Workload(
        "chat",
        [(128 + 389 * i % 897, 64 + 211 * i % 449) for i in range(512)],
        {H100: Reference(7924, 10500), H200: Reference(8381, 11600)},
    ),
    Workload(
        "prefill",
        [(4096, 8)] * 48,
        {H100: Reference(40081, 44900), H200: Reference(39977, 44200)},
        counts_prompt_tokens=True,
    ),
    Workload(
        "prefix",
        [(64, 128)] * 512,
        {H100: Reference(5629, 18300), H200: Reference(5679, 18600)},
        num_prefixes=8,
        prefix_tokens=4096,
    ),
    Workload(
        "mixed",
        [(16 + 389 * i % 113, 16 + 211 * i % 57) for i in range(32)],
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        is_compared_with_transformers=True,
    ),
]
WORKLOADS = {workload.name: workload for workload in _ALL}
