"""Works out which features a model can use from its kinds of layer and cache.

No model lists its own. To let a feature work with a kind of part, remove its entry here.
"""

from collections.abc import Iterable
from enum import Enum, auto

from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings


class Feature(Enum):
    """A feature of the worker that some models cannot use. Its value is how a user asks for it."""

    TENSOR_PARALLELISM = "--tp"
    PIPELINE_PARALLELISM = "--pp"
    QUANTIZED_KV = "--kv-dtype"
    WEIGHT_STREAMING = "--gpu-weights-percent"
    WINDOWS = "--max-attention-window or --sink-tokens"
    KV_OFFLOADING = "--kv-host-bytes, --kv-store-dir, --kv-connector or --role"
    SPECULATION = "--speculation"  # which also covers a request's own drafts
    DRAFT_TREES = "--speculation with lookahead, medusa or eagle"
    CASCADE_ATTENTION = "--shared-prefix-attention always"


class Part(Enum):
    """A kind of layer or cache that a model may have."""

    PAGED_KV = auto()  # self-attention with keys and values, full or windowed
    LATENT_KV = auto()  # MLA
    RECURRENT_STATE = auto()  # which each token overwrites
    LINEAR_ATTENTION = auto()  # recurrent state with a replay log
    ENCODER = auto()  # with its cross-attention, if there is a decoder too
    TRACED_GRAPH = auto()  # transformers' own module, served by the fallback


# A model can use each of these features only if it has one of the parts.
_NEEDS: dict[Feature, tuple[set[Part], str]] = {
    Feature.QUANTIZED_KV: ({Part.PAGED_KV, Part.LATENT_KV}, "it has no KV cache"),
    Feature.WINDOWS: ({Part.PAGED_KV, Part.LATENT_KV}, "it has no KV cache"),
    Feature.CASCADE_ATTENTION: ({Part.PAGED_KV, Part.LATENT_KV}, "it has no KV cache"),
}

# A model cannot use a feature if any of its parts stands in the way.
_OBSTACLES: dict[Part, dict[Feature, str]] = {
    Part.PAGED_KV: {},
    Part.LATENT_KV: {
        Feature.QUANTIZED_KV: "the MLA kernels read no quantised cache",
        Feature.WINDOWS: "the MLA kernels have no sliding window",
        Feature.DRAFT_TREES: "the MLA kernels have no mask for a tree of drafts",
        Feature.CASCADE_ATTENTION: "the MLA kernels have no cascade attention",
    },
    Part.RECURRENT_STATE: {
        Feature.PIPELINE_PARALLELISM: "recurrent layers are not split into stages",
        Feature.SPECULATION: "recurrent state cannot go back past a rejected draft",
    },
    Part.LINEAR_ATTENTION: {
        Feature.PIPELINE_PARALLELISM: "recurrent layers are not split into stages",
        Feature.DRAFT_TREES: "recurrent state follows one chain of drafts, and cannot branch",
    },
    Part.TRACED_GRAPH: {
        Feature.PIPELINE_PARALLELISM: "transformers' module is not split into stages",
    },
    Part.ENCODER: {
        Feature.PIPELINE_PARALLELISM: "an encoder is not split into stages",
        Feature.WEIGHT_STREAMING: "streaming needs every step to read the same weights in order",
        Feature.WINDOWS: "an encoder and cross-attention see their whole input",
        Feature.KV_OFFLOADING: "an encoder's output never leaves the device",
        Feature.SPECULATION: "models with an encoder verify no drafts",
        Feature.CASCADE_ATTENTION: "an encoder and cross-attention have no cascade attention",
    },
}


def unsupported_features(parts: Iterable[Part]) -> dict[Feature, str]:
    """Return each feature that a model of these parts cannot use, with the reason."""
    own = set(parts)
    reasons = {it: reason for it, (needed, reason) in _NEEDS.items() if own.isdisjoint(needed)}
    for part, obstacles in _OBSTACLES.items():
        if part in own:
            reasons = obstacles | reasons
    return reasons


def check_features(architecture: str, parts: Iterable[Part], settings: WorkerSettings) -> None:
    """Raise StartupError if the settings ask for a feature that the model cannot use."""
    has_store = settings.kv_store_dir or settings.kv_connector
    asked = {
        Feature.TENSOR_PARALLELISM: settings.tp > 1,
        Feature.PIPELINE_PARALLELISM: settings.pp > 1,
        Feature.QUANTIZED_KV: settings.kv_dtype != "auto",
        Feature.WEIGHT_STREAMING: settings.gpu_weights_percent < 1,
        Feature.WINDOWS: settings.max_attention_window or settings.sink_tokens,
        Feature.KV_OFFLOADING: settings.kv_host_bytes or has_store or settings.role != "both",
        Feature.SPECULATION: settings.speculation not in ("auto", "off"),
        Feature.DRAFT_TREES: settings.speculation in ("lookahead", "medusa", "eagle"),
        Feature.CASCADE_ATTENTION: settings.shared_prefix_attention == "always",
    }
    for feature, reason in unsupported_features(parts).items():
        if asked[feature]:
            raise StartupError(f"{architecture} cannot be served with {feature.value}: {reason}")
