"""The client's options for what a Request gives an encoder, or places among its tokens."""

from typing import Any

from octavo.executor import tensors
from octavo.executor.enums import ModelType
from octavo.executor.errors import ExecutorError
from octavo.executor.model import model_type_of
from octavo.executor.request import Request, Tensor
from octavo_api.v1.executor_pb2 import GetModelInfoResponse

_ENCODER_FIELDS = (
    *("encoder_input_token_ids", "encoder_input_features", "encoder_output_length"),
    *("cross_attention_mask", "skip_cross_attn_blocks", "language_adapter_uid"),
)


def encoder_options(request: Request, info: GetModelInfoResponse) -> dict[str, Any]:
    if (model_type := model_type_of(info)) is ModelType.DECODER_ONLY:
        given = [name for name in _ENCODER_FIELDS if getattr(request, name) is not None]
        if request.output_config.return_encoder_output:
            given.append("output_config.return_encoder_output")
        if given:
            raise ExecutorError.invalid(given[0], f"{info.architecture} has no encoder")
        return {}
    token_ids, features = request.encoder_input_token_ids, request.encoder_input_features
    if token_ids is None and features is None:
        if model_type is ModelType.ENCODER_DECODER:
            problem = "give these or encoder_input_features; input_token_ids are the decoder's"
            raise ExecutorError.invalid("encoder_input_token_ids", problem)
        token_ids = request.input_token_ids
    options: dict[str, Any] = {
        "encoder_output_len": request.encoder_output_length,
        "language_adapter": request.language_adapter_uid,
    }
    if token_ids is not None:
        options["encoder_prompt"] = tensors.to_list(token_ids)
    if features is not None:
        width = info.model_config.encoder.feature_size or info.model_config.hidden_size
        options["encoder_features"] = tensors.matrix("encoder_input_features", features, width)
    if (mask := request.cross_attention_mask) is not None:
        width = encoder_length(request, info)
        options["cross_attention_mask"] = tensors.matrix("cross_attention_mask", mask, width)
    if (skips := request.skip_cross_attn_blocks) is not None:
        options["skip_cross_attention"] = bool(_scalar("skip_cross_attn_blocks", skips))
    return options


def encoder_length(request: Request, info: GetModelInfoResponse) -> int:
    """The rows of the encoder's output, if the server accepts the request."""
    if (config := info.model_config.encoder).feature_size:
        return config.max_tokens
    inputs = (request.encoder_input_token_ids, request.encoder_input_features)
    return len(next((it for it in inputs if it is not None), request.input_token_ids))


def multimodal_options(request: Request, info: GetModelInfoResponse) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if (rows := request.multimodal_embedding) is not None:
        width = info.model_config.hidden_size
        options["multimodal_embedding"] = tensors.matrix("multimodal_embedding", rows, width)
    if items := request.multimodal_input:
        options["multimodal_hashes"] = [tensors.to_list(it) for it in items.multimodal_hashes]
        options["multimodal_positions"] = tensors.to_list(items.multimodal_positions)
        options["multimodal_lengths"] = tensors.to_list(items.multimodal_lengths)
    if mrope := request.mrope_config:
        options["mrope_rotary_cos_sin"] = tensors.to_array(mrope.mrope_rotary_cos_sin)
        name = "mrope_position_deltas"
        options[name] = _scalar(f"mrope_config.{name}", mrope.mrope_position_deltas)
    return options


def _scalar(name: str, value: Tensor) -> Any:
    if (array := tensors.to_array(value)).size != 1:
        raise ExecutorError.invalid(name, f"must be one value, not {array.size}")
    return array.item()
