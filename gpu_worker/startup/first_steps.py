"""Runs real steps on dummy sequences, so that no request pays for what loads on first use."""

from gpu_worker.runner.runner import Runner
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import pack_ints

_COMMON_OPTIONS = worker_pb2.SequenceOptions(
    num_prompt_tokens=1,
    repetition_penalty=1.1,
    presence_penalty=0.1,
    frequency_penalty=0.1,
    top_logprobs=1,
)


def run_first_steps(runner: Runner, vocab_size: int) -> None:
    """Run the steps, which write block 0 of each pool, and leave the runner reset."""
    zero = pack_ints([0])
    appends = worker_pb2.BlockAppends(slots=zero, indices=zero, block_ids=zero)
    encoding = None
    if runner.limits.max_encoder_tokens:
        has_cross = runner.cross_group is not None
        encoding = worker_pb2.Encoding(
            num_tokens=1, block_ids=zero * has_cross, runs=not has_cross, token_ids=zero
        )
    for number, options in enumerate((None, _COMMON_OPTIONS), 1):
        step = worker_pb2.StepRequest(
            step_number=number,
            slots=zero,
            num_tokens=pack_ints([1]),
            new_sequences=[
                worker_pb2.NewSequence(token_ids=zero, top_p=1, options=options, encoding=encoding)
            ],
            block_appends=[appends] * len(runner.groups),
        )
        runner.launch(step).result()
    runner.reset(vocab_size)
