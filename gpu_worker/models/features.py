"""The worker's features that an architecture may lack, and their refusal at start-up."""

from enum import Enum

from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings


class Feature(Enum):
    """Each value is how a user asks for it."""

    TENSOR_PARALLELISM = "--tp"
    PIPELINE_PARALLELISM = "--pp"
    QUANTIZATION = "--quantization or a quantised checkpoint"
    QUANTIZED_KV = "--kv-dtype"
    STREAMING = "--gpu-weights-percent"
    WINDOWS = "--max-attention-window or --sink-tokens"
    KV_TIERS = "--kv-host-bytes, --kv-store-dir, --kv-connector or --role"
    DRAFTS = "--speculation"  # a request's own drafts go with it
    TREES = "--speculation with draft-model, lookahead, medusa or eagle"
    SHARED_SPANS = "--shared-prefix-attention always"


def check_features(
    architecture: str, lacking: frozenset[Feature], settings: WorkerSettings, is_quantized: bool
) -> None:
    has_store = settings.kv_store_dir or settings.kv_connector
    asked = {
        Feature.TENSOR_PARALLELISM: settings.tp > 1,
        Feature.PIPELINE_PARALLELISM: settings.pp > 1,
        Feature.QUANTIZATION: is_quantized,
        Feature.QUANTIZED_KV: settings.kv_dtype != "auto",
        Feature.STREAMING: settings.gpu_weights_percent < 1,
        Feature.WINDOWS: settings.max_attention_window or settings.sink_tokens,
        Feature.KV_TIERS: settings.kv_host_bytes or has_store or settings.role != "both",
        Feature.DRAFTS: settings.speculation != "off",
        Feature.TREES: settings.speculation not in ("off", "ngram"),
        Feature.SHARED_SPANS: settings.shared_prefix_attention == "always",
    }
    for feature in Feature:
        if feature in lacking and asked[feature]:
            raise StartupError(f"{architecture} cannot be served with {feature.value}")
