"""The times and step numbers of a request's stages, from which TTFT and other metrics follow."""

import time
from dataclasses import dataclass, field

from octavo_api.v1 import response_pb2 as pb
from scheduler_service.batching.sequence import RequestStats


@dataclass(slots=True)
class Timeline:
    arrival_time: float = field(default_factory=time.time)
    first_scheduled_time: float = 0.0
    first_token_time: float = 0.0
    last_token_time: float = 0.0
    first_step: int = 0
    last_step: int = 0
    num_tokens: int = 0
    num_yields: int = 0

    @property
    def tokens_per_step(self) -> float:
        return self.num_tokens / max(self.num_yields, 1)

    def note_tokens(self, count: int, step_number: int, now: float) -> None:
        if not self.num_yields:
            self.first_step, self.first_token_time = step_number, now
        self.last_step, self.last_token_time = step_number, now
        self.num_tokens += count
        self.num_yields += 1

    def metrics(self, stats: RequestStats) -> pb.RequestMetrics:
        return pb.RequestMetrics(
            arrival_time=self.arrival_time,
            first_scheduled_time=self.first_scheduled_time,
            first_token_time=self.first_token_time,
            last_token_time=self.last_token_time,
            first_step=self.first_step,
            last_step=self.last_step,
            num_allocated_blocks=stats.num_allocated_blocks,
            num_reused_blocks=stats.num_reused_blocks,
            num_missed_blocks=stats.num_missed_blocks,
            num_onboarded_blocks=stats.num_onboarded_blocks,
            num_new_blocks=stats.num_new_blocks,
            num_preemptions=stats.num_preemptions,
            tokens_per_step=self.tokens_per_step,
            num_draft_tokens=stats.num_drafts,
            num_accepted_draft_tokens=stats.num_accepted_drafts,
        )
