"""The outputs that describe a prompt: its token ids, log-probabilities and logits."""

from array import array

from octavo_api.v1 import request_pb2, worker_pb2
from octavo_api.v1 import response_pb2 as pb
from octavo_api.wire.columns import unpack_floats, unpack_ints
from scheduler_service.batching.sequence import Sequence
from scheduler_service.output.decoding import stop_scoring
from scheduler_service.output.logits import LogitsQueue
from scheduler_service.output.sequence_output import LogprobQueue


class PromptScores:
    """Collects a prompt's scores, so that chunked prefill and preemption lose and repeat none."""

    def __init__(
        self, config: request_pb2.OutputConfig, prompt: "array[int]", logits: LogitsQueue
    ) -> None:
        self._unsent_ids = prompt[:] if config.prompt_token_ids else array("i")
        self._wants_logprobs = config.prompt_logprobs
        self._logprobs = LogprobQueue(config.top_logprobs)
        self._logits = logits

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent_ids or self._logprobs.values)

    def skip(self, sequence: Sequence, resume: request_pb2.Resume) -> None:
        """Leaves out the entries that a resuming client has already received."""
        del self._unsent_ids[: resume.num_prompt_token_ids]
        if sequence.num_scored is not None and resume.num_prompt_logprobs:
            sequence.num_scored = resume.num_prompt_logprobs
            if sequence.num_scored >= sequence.num_prompt_tokens - 1:
                stop_scoring(sequence)

    def accept(self, sequence: Sequence, row: worker_pb2.RowOutput) -> None:
        if sequence.num_scored is None:
            return
        # After a preemption, a chunk may start before the point where the last one ended.
        num_old = sequence.num_scored - row.first_scored
        if self._wants_logprobs:
            queue, top = self._logprobs, row.prompt_top
            queue.values.extend(unpack_floats(row.prompt_logprobs)[num_old:].tolist())
            queue.top_ids.extend(unpack_ints(top.token_ids)[num_old * top.width :].tolist())
            queue.top_values.extend(unpack_floats(top.logprobs)[num_old * top.width :].tolist())
        if rows := row.context_logits[num_old * self._logits.row_bytes :]:
            self._logits.reserve(len(rows))
            self._logits.put(None, rows)
        sequence.num_scored = max(sequence.num_scored, sequence.num_computed)
        if sequence.num_scored >= sequence.num_prompt_tokens:
            stop_scoring(sequence)

    def move(self, response: pb.GenerateResponse, max_tokens: int) -> int:
        """Moves unsent entries into the response, and returns how many tokens they cover."""
        count = min(max(len(self._unsent_ids), len(self._logprobs.values)), max_tokens)
        response.prompt_token_ids.extend(self._unsent_ids[:count])
        del self._unsent_ids[:count]
        if self._logprobs.values:
            self._logprobs.move(count, response.prompt_logprobs)
        return count
