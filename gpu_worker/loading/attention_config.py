"""The keys that describe attention, which most families spell alike."""

from collections.abc import Sequence

from gpu_worker.loading.config import Config

FULL, SLIDING = "full_attention", "sliding_attention"


def read_head_dim(config: Config) -> int:
    hidden_size, num_heads = config.get("hidden_size", int), config.get("num_attention_heads", int)
    head_dim = config.get("head_dim", int, hidden_size // num_heads)
    if head_dim % 2 or not head_dim:
        key = "head_dim" if config.values.get("head_dim") else "num_attention_heads"
        config.refuse(key, f"RoPE needs heads of even size, not {head_dim}")
    return head_dim


def read_layer_kv_heads(config: Config, other_keys: Sequence[str] = ()) -> tuple[int, ...]:
    """Returns each layer's KV head count. Besides it, only `other_keys` may differ by layer."""
    num_heads = config.get("num_attention_heads", int)
    counts = [_kv_heads(config, num_heads, num_heads)] * config.get("num_hidden_layers", int)
    layers = config.section("per_layer_config")
    for key in layers.values:
        if not key.isdecimal() or int(key) >= len(counts):
            layers.refuse(key, f"expected a layer's number, below {len(counts)}")
        own = layers.section(key)
        allowed = ("num_key_value_heads", *other_keys)
        for other in sorted(own.values.keys() - allowed):
            own.refuse(other, f"only {' and '.join(allowed)} may differ by layer")
        if "num_key_value_heads" in own.values:
            counts[int(key)] = _kv_heads(own, num_heads, None)
    return tuple(counts)


def _kv_heads(config: Config, num_heads: int, default: int | None) -> int:
    count = config.get("num_key_value_heads", int, default)
    if num_heads % count:
        config.refuse("num_key_value_heads", "it must divide num_attention_heads")
    return count


def read_layer_windows(config: Config, window: int) -> tuple[int, ...] | None:
    """Returns each layer's window if `layer_types` is given. `window` is the sliding one, or 0."""
    kinds, num_layers = config.names("layer_types"), config.get("num_hidden_layers", int)
    if kinds is None:
        return None
    windows = {FULL: 0} | ({SLIDING: window} if window else {})
    if len(kinds) != num_layers or any(kind not in windows for kind in kinds):
        config.refuse("layer_types", f"expected {num_layers} of: {', '.join(windows)}")
    return tuple(windows[kind] for kind in kinds)
