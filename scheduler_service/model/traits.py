"""What workers must have in common to serve the same requests, and schedulers to be peers."""

from collections.abc import Mapping
from hashlib import sha256

from octavo_api.v1 import worker_pb2

_DIGITS = 16


def traits_of(info: worker_pb2.GetInfoResponse) -> dict[str, str]:
    groups = info.cache_groups
    windows = sorted((n, g.window_tokens, g.sink_tokens) for g in groups for n in g.layers)
    return {
        "protocol version": str(info.protocol_version),
        "weights": info.model_digest.hex()[:_DIGITS],
        "dtype": info.dtype,
        "quantization": info.model_config.quantization or "none",
        "KV dtype": info.model_config.kv_dtype or info.dtype,
        "tokenizer": info.tokenizer_digest.hex()[:_DIGITS] or "none",
        "end tokens": str(sorted(info.end_token_ids)),
        # Block hashes are made once for a request, wherever it then runs.
        "block size": str(info.tokens_per_block),
        "attention windows and sinks": sha256(str(windows).encode()).hexdigest()[:_DIGITS],
        # An adapter's size in pages is also worked out only once.
        "adapter page size (--adapters, --peft-optimal-adapter-size)": str(
            info.adapters.page_elements
        ),
        "logits processors": ",".join(info.logits_processors) or "none",
        "pooling (--pooling, --label-tokens, sentence-transformers' files)": sha256(
            info.model_config.pooling.SerializeToString(deterministic=True)
        ).hexdigest()[:_DIGITS],
    }


def chat_traits(chat_template: str | None, trusts_chat_text: bool) -> dict[str, str]:
    """Peers must agree on these settings, because each renders the chats that it is passed."""
    digest = chat_template and sha256(chat_template.encode()).hexdigest()[:_DIGITS]
    return {"--chat-template": digest or "none", "--trust-chat-text": str(trusts_chat_text)}


def mismatch(theirs: Mapping[str, str], ours: Mapping[str, str]) -> str:
    """Describes how two sets of traits differ, or returns an empty string if they agree."""
    differences = [
        f"{name} {theirs.get(name, 'unknown')}, not {value}"
        for name, value in ours.items()
        if theirs.get(name) != value
    ]
    if not differences:
        return ""
    return f"its model and settings are not those being served: {'; '.join(differences)}"
