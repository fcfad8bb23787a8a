"""A field that is added to a request fails here until it is declared and some code reads it."""

import ast
from functools import cache
from pathlib import Path

import pytest

from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.v1.worker_pb2 import AttachRequest, SequenceOptions
from octavo_api.wire.options import OPTIONS, RequestFeature, active_options, allows, allows_drafts

ROOT = Path(__file__).parents[3]
# Accepting or refusing the request is all that these do.
ONLY_CHECKED = {"model", "encoder.output_len", "clamp_max_tokens"}


def leaves(message, prefix="", stop_at=()):
    for field in message.fields:
        path = prefix + field.name
        # A batch's prompts have the fields of the prompt that holds them.
        if field.message_type and path not in stop_at and not path.endswith("batch.prompts"):
            yield from leaves(field.message_type, f"{path}.", stop_at)
        else:
            yield path


@cache
def attributes_read_in(package):
    """Leaves out validation, because to check a value is not to act on it."""
    return {
        node.attr
        for path in (ROOT / package).rglob("*.py")
        if path.name != "validation.py"
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
    }


def test_every_field_of_a_request_is_declared():
    assert set(leaves(GenerateRequest.DESCRIPTOR, stop_at=OPTIONS)) == set(OPTIONS)


def test_the_scheduler_reads_every_option_that_it_does_not_forward():
    forwarded = {path for path, it in OPTIONS.items() if it.sent_as or it.attached_as}
    paths = set(leaves(GenerateRequest.DESCRIPTOR, stop_at=forwarded)) - forwarded - ONLY_CHECKED
    read = attributes_read_in("scheduler_service") | attributes_read_in("protos/octavo_api/wire")
    assert not {path for path in paths if path.rpartition(".")[2] not in read}


def test_the_worker_reads_every_option_that_is_forwarded():
    sent = {name for it in OPTIONS.values() for name in (it.sent_as, *it.derives) if name}
    attached = {it.attached_as for it in OPTIONS.values() if it.attached_as}
    assert sent <= set(SequenceOptions.DESCRIPTOR.fields_by_name)
    assert attached <= set(AttachRequest.DESCRIPTOR.fields_by_name)
    assert not (sent | attached) - attributes_read_in("gpu_worker")


def test_neutral_values_are_not_active():
    sampling = {"temperature": 1, "top_p": 1, "top_p_decay": 1, "repetition_penalty": 1}
    sampling |= {"beam_width": 1, "num_sequences": 1, "early_stopping": 1, "logit_bias": {}}
    assert not active_options(GenerateRequest(sampling=sampling, logits_callback=False))


@pytest.mark.parametrize(
    ("request_fields", "worker_fields", "is_allowed"),
    [
        ({"sampling": {"beam_widths": [1]}}, {"num_candidates": 2}, False),
        ({"sampling": {"top_p_decay": 0.5}}, {"top_p_decay": 0.5}, False),
        ({"logits_callback": True}, {"returns_logits": True}, False),
        ({"logits_processor_name": "a"}, {"logits_processor": "a"}, False),
        ({"output": {"normalize_logprobs": True}}, {"normalize_logprobs": True}, False),
        ({"sampling": {"min_tokens": 3}}, {"min_tokens": 3, "end_ids": [2]}, True),
        ({"output": {"context_logits": True}}, {"scores_prompt": True}, True),
    ],
)
def test_the_scheduler_and_the_worker_agree_on_drafts(request_fields, worker_fields, is_allowed):
    assert allows(GenerateRequest(**request_fields), RequestFeature.SPECULATION) == is_allowed
    assert allows_drafts(SequenceOptions(**worker_fields)) == is_allowed
