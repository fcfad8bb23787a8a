"""Converts between the planner's lists and the packed columns of the step stream."""

from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import pack_ints, unpack_floats, unpack_ints
from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import RowExtras, StepPlan, StepResult

_NO_OUTPUT = worker_pb2.RowOutput()


def encode_step(step: StepPlan, fencing_token: int) -> worker_pb2.StepRequest:
    message = worker_pb2.StepRequest(
        fencing_token=fencing_token,
        step_number=step.number,
        slots=pack_ints([sequence.slot for sequence in step.scheduled_tokens]),
        num_tokens=pack_ints(list(step.scheduled_tokens.values())),
    )
    if step.drafts:
        message.num_drafts = pack_ints(
            [step.drafts.get(sequence, 0) for sequence in step.scheduled_tokens]
        )
    for sequence, (start, token_ids) in step.guesses.items():
        message.guesses.add(slot=sequence.slot, start=start, token_ids=pack_ints(token_ids))
    if step.vision_work:
        message.vision_work.CopyFrom(step.vision_work)
    if step.state_copies:
        message.state_copies = pack_ints(step.state_copies)
    if step.state_restores:
        message.state_restores = pack_ints(step.state_restores)
    if step.state_saves:
        message.state_saves = pack_ints(step.state_saves)
    for sequence in step.new_sequences:
        message.new_sequences.add(
            slot=sequence.slot,
            epoch=sequence.epoch,
            token_ids=pack_ints(sequence.token_ids),
            num_computed_tokens=sequence.num_computed,
            temperature=sequence.sampling.temperature,
            top_k=sequence.sampling.top_k,
            top_p=sequence.sampling.top_p,
            min_p=sequence.sampling.min_p,
            seed=sequence.sampling.seed,
            adapter_slot=sequence.adapter_slot if sequence.blocks.adapter_digest else None,
            adapter_start=sequence.blocks.adapter_start,
            num_valid_token_ids=sequence.num_valid_ids,
            options=sequence.options,
            edited_logits=sequence.edited_logits,
            traceparent=sequence.traceparent,
            lookahead=sequence.lookahead,
            encoding=_encoding(sequence, sequence in step.encodings),
        )
    for appends in step.block_appends:
        message.block_appends.add(
            slots=pack_ints(appends.slots),
            indices=pack_ints(appends.indices),
            block_ids=pack_ints(appends.block_ids),
            copies=pack_ints(appends.copies),
        )
    for start, end, rows in step.cascade_spans:
        message.cascade_spans.add(start=start, end=end, rows=pack_ints(rows))
    return message


def _encoding(sequence: Sequence, runs: bool) -> worker_pb2.Encoding | None:
    if (own := sequence.encoding) is None:
        return None
    return worker_pb2.Encoding(
        num_tokens=own.num_tokens,
        block_ids=pack_ints(sequence.blocks.cross_table),
        runs=runs,
        token_ids=own.token_ids if runs else b"",
        language=own.language,
        lengths=own.lengths,
    )


def decode_result(message: worker_pb2.StepResponse) -> StepResult:
    return StepResult(
        message.step_number,
        unpack_ints(message.epochs).tolist(),
        unpack_ints(message.num_computed_tokens).tolist(),
        unpack_ints(message.num_new_tokens).tolist(),
        unpack_ints(message.token_ids).tolist(),
        unpack_floats(message.logprobs).tolist(),
        message.busy_seconds,
        _extras(message),
        unpack_ints(message.num_drafts).tolist(),
    )


def _extras(message: worker_pb2.StepResponse) -> dict[int, RowExtras]:
    extras = {output.row: RowExtras(output, [], []) for output in message.row_outputs}
    if message.top_rows:
        top = message.top
        for row, token_ids, logprobs in zip(
            unpack_ints(message.top_rows).tolist(),
            unpack_ints(top.token_ids).reshape(-1, top.width).tolist(),
            unpack_floats(top.logprobs).reshape(-1, top.width).tolist(),
            strict=True,
        ):
            if row not in extras:
                extras[row] = RowExtras(_NO_OUTPUT, [], [])
            extras[row].top_ids.extend(token_ids)
            extras[row].top_logprobs.extend(logprobs)
    return extras
