"""Times transformers' batched `generate`, as the baseline for a real model."""

import time
from typing import Any, cast

import torch
from transformers import AutoModelForCausalLM

from octavo.bench.workloads import BenchError, Job


class TransformersBaseline:
    def __init__(self, model: str, revision: str | None, dtype: str, device: str) -> None:
        loaded: Any = AutoModelForCausalLM.from_pretrained(model, revision=revision, dtype=dtype)
        self._model = loaded.to(device)
        self._model.generation_config.eos_token_id = None

    def time_run(self, jobs: list[Job]) -> float:
        """Time one left-padded batch, which runs until its longest output is done."""
        prompts = [cast(list[int], job.prompt) for job in jobs]
        width = max(map(len, prompts))
        num_steps = max(job.num_output_tokens for job in jobs)
        ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        started = time.perf_counter()
        output = self._model.generate(
            torch.tensor(ids, device=self._model.device),
            attention_mask=torch.tensor(mask, device=self._model.device),
            max_new_tokens=num_steps,
            do_sample=False,
            pad_token_id=0,
        ).cpu()
        seconds = time.perf_counter() - started
        if output.shape[1] != width + num_steps:
            raise BenchError("transformers stopped early")
        return seconds
