"""What a request for an embedding or scores may ask of a model."""

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from octavo_api.wire.prompt_batches import prompts_in
from octavo_api.wire.scoring import is_pooled
from scheduler_service.adapter import Adapter
from scheduler_service.admission import bounds
from scheduler_service.model.served_model import ServedModel

# Only these fields mean anything to a request that generates no tokens.
_FIELDS = {
    *("prompt", "encoder", "output", "tenant", "request_id", "model", "lora", "priority"),
    *("allotted_time_ms", "client_id", "traceparent", "resume", "is_relayed", "batch_id"),
    *("stream_id", "pooling", "kv_cache"),
}
_FIELDS_WITHIN = {
    "output": {"encoder_output", "embedding", "scores", "metrics", "acknowledge", "in_bulk"},
    "kv_cache": {"cache_salt"},
    "encoder": {"prompt", "output_len", "language_adapter", "language_adapter_uid", "truncate"},
}
_MAX_INSTRUCTION_CHARS = 1 << 14


def check_pooling(request: pb.GenerateRequest, model: ServedModel) -> None:
    """Checks what can be checked before the adapter is known and the prompts are tokenised."""
    output, config, name = request.output, model.config.pooling, model.architecture
    if not is_pooled(request):
        if request.HasField("pooling") or request.prompt.HasField("pair"):
            field = "pooling" if request.HasField("pooling") else "prompt.pair"
            raise OctavoError.invalid(field, "needs output.embedding or output.scores")
        if not config.is_pooling_only:
            return
        if not output.encoder_output:
            problem = f"{name} generates nothing; ask for an embedding, scores or encoder_output"
            raise OctavoError.invalid("output", problem)
    elif model.encoder and model.encoder.has_decoder:
        field = "output.embedding" if output.embedding else "output.scores"
        raise OctavoError.invalid(field, "needs an encoder-only or a decoder-only model")
    elif output.embedding and output.scores:
        raise OctavoError.invalid("output.scores", "cannot be used with output.embedding")
    elif output.embedding and not config.embedding_size:
        problem = f"{name} gives no embeddings unless the server is started with --pooling"
        raise OctavoError.invalid("output.embedding", problem)
    _refuse_unused(request)
    if request.resume.sequences and not all(it.has_ended for it in request.resume.sequences):
        raise OctavoError.invalid("resume.sequences", "this request generates no tokens")
    _check_prompt_options(request, model)


def check_head(request: pb.GenerateRequest, model: ServedModel, adapter: Adapter | None) -> None:
    """Checks the request against the classification head of its adapter, or else of the model."""
    own = adapter.num_labels if adapter else 0
    if not request.output.scores:
        if own and not (request.output.embedding or request.output.encoder_output):
            problem = "the adapter is a classifier, and generates nothing; ask for its scores"
            raise OctavoError.invalid("model", problem)
        return
    if not (num_labels := own or len(model.config.pooling.labels)):
        problem = (
            f"{model.architecture} has no classification head. Name an adapter that has one, or "
            "start a reranker that scores a token such as 'yes' with --label-tokens"
        )
        raise OctavoError.invalid("model", problem)
    if request.pooling.needs_one_label and num_labels > 1:
        problem = f"its head has {num_labels} labels, and a score needs one; classify the inputs"
        raise OctavoError.invalid("model", problem)


def prompt_text(request: pb.GenerateRequest, model: ServedModel) -> str:
    """Returns the prompt that goes before each of the request's texts."""
    options, config = request.pooling, model.config.pooling
    if options.HasField("instruction"):
        return options.instruction
    return config.prompts.get(options.prompt_name or config.default_prompt_name, "")


def _refuse_unused(request: pb.GenerateRequest) -> None:
    unused: list[tuple[str, object]] = [
        (field.name, not field.message_type or field.is_repeated or value.ByteSize())
        for field, value in request.ListFields()
        if field.name not in _FIELDS
    ]
    for part, allowed in _FIELDS_WITHIN.items():
        given = (field.name for field, _ in getattr(request, part).ListFields())
        unused += ((f"{part}.{name}", name not in allowed) for name in given)
    unused.append(
        ("prompt", request.encoder.HasField("prompt") and request.prompt.WhichOneof("kind"))
    )
    bounds.refuse_any(unused, "has no use, since the request generates nothing")


def _check_prompt_options(request: pb.GenerateRequest, model: ServedModel) -> None:
    options, config = request.pooling, model.config.pooling
    field = f"pooling.{options.WhichOneof('prompt') or 'prompt_name'}"
    bounds.at_most(field, len(options.instruction), _MAX_INSTRUCTION_CHARS, "characters")
    if options.prompt_name and options.prompt_name not in config.prompts:
        known = f"must be one of: {', '.join(sorted(config.prompts))}"
        raise OctavoError.invalid(field, known if config.prompts else "the model has no prompts")
    if not prompt_text(request, model):
        return
    if config.excludes_prompt and request.output.embedding:
        problem = "the model leaves its prompt out of the pooling, which is not supported"
        raise OctavoError.invalid(field, problem)
    kinds = {prompt.WhichOneof("kind") for prompt in prompts_in(request.prompt)}
    if options.WhichOneof("prompt") and kinds & {"token_ids", "chat"}:
        raise OctavoError.invalid(field, "goes only before a text or a pair")
