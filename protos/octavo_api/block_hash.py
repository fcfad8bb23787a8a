"""Block hashes for prefix caching: a chain of 128-bit hashes that is the same in every process."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b

from octavo_api.v1.kv_pb2 import CACHE_KIND_STATE, CacheGroup
from octavo_api.wire.columns import pack_ints

HASH_BYTES = 16
# Each turn of a conversation repeats its history, so the hashes of recent runs of blocks are kept.
_RUN_TOKENS = 1024
_MAX_RUNS = 4096


def root_hash(
    model_digest: bytes, kv_dtype: str, tokens_per_block: int, groups: Sequence[CacheGroup] = ()
) -> bytes:
    """Returns the start of every chain, which covers the model and the layout of its KV cache."""
    # The model and its dtype already fix what a state snapshot holds.
    paged = (group for group in groups if group.kind != CACHE_KIND_STATE)
    windows = "".join(f"{g.window_tokens}+{g.sink_tokens}@{g.layers[:]}" for g in paged)
    layout = f"{kv_dtype}/{tokens_per_block}/{windows}/".encode()
    return _digest(b"octavo.root.1", layout + model_digest)


def adapter_hash(root: bytes, adapter_digest: str) -> bytes:
    """Returns the root for an adapter's blocks. It uses the digest, as a name can be reassigned."""
    return _digest(b"octavo.lora.1", root + adapter_digest.encode()) if adapter_digest else root


def activation_key(adapter_digest: str) -> bytes:
    """Returns the extra hash key of the position from which an activated adapter applies."""
    return b"a" + adapter_digest.encode()


def salt_hash(parent: bytes, tenant: str, cache_salt: str = "") -> bytes:
    """Returns a parent hash whose blocks are shared only within this tenant and cache salt."""
    if not (tenant or cache_salt):
        return parent
    name = tenant.encode()
    return _digest(b"octavo.salt.1", parent + pack_ints([len(name)]) + name + cache_salt.encode())


def block_hashes(
    parent: bytes,
    token_ids: Sequence[int],
    tokens_per_block: int,
    extra_keys: Mapping[int, bytes] | None = None,
    first_place: int = 0,
) -> list[bytes]:
    """Returns one hash for each full block of the tokens, chained from the parent.

    `extra_keys` has the extra hash keys, by position in the sequence: whatever a token's KV depends
    on besides the tokens, such as an image.
    """
    packed = pack_ints(token_ids)
    size = 4 * tokens_per_block
    hashes: list[bytes] = []
    run_size = max(4 * _RUN_TOKENS, size) // size * size
    keyed = (place - first_place for place in extra_keys or () if place >= first_place)
    plain_size = min(len(packed), 4 * min(keyed, default=len(packed)))
    for end in range(run_size, plain_size + 1, run_size):
        hashes += _run_hashes(parent, packed[end - run_size : end], size)
        parent = hashes[-1]
    for end in range((len(hashes) + 1) * size, len(packed) + 1, size):
        parent = _digest(b"octavo.block.1", parent + packed[end - size : end])
        if extra_keys and end > plain_size:
            for place in range(first_place + (end - size) // 4, first_place + end // 4):
                if key := extra_keys.get(place):
                    parent = _digest(b"octavo.mark.1", parent + pack_ints([place]) + key)
        hashes.append(parent)
    return hashes


def short_block_hash(parent: bytes, token_ids: Sequence[int]) -> bytes:
    """Returns the hash of a sequence's last block, when that block is not full."""
    return _digest(b"octavo.block.1", parent + pack_ints(token_ids))


def cross_hashes(parent: bytes, input_digest: bytes, num_blocks: int) -> list[bytes]:
    """Returns the hashes of cross-attention blocks, which all depend on the whole encoder input."""
    whole = parent + input_digest
    return [_digest(b"octavo.cross.1", whole + i.to_bytes(4, "little")) for i in range(num_blocks)]


def prompt_hashes(
    root: bytes,
    token_ids: Sequence[int],
    tokens_per_block: int,
    *,
    tenant: str = "",
    cache_salt: str = "",
    adapter_digest: str = "",
    num_public_blocks: int = 0,
    invocation_start: int = 0,
) -> list[bytes]:
    """Returns the hashes by which KV events name a prompt's blocks. GetModelInfo has the root.

    For an activated adapter, `invocation_start` is the position of its invocation in the prompt.
    A prompt without one has the base model's hashes.
    """
    keys = {}
    if invocation_start:
        keys, adapter_digest = {invocation_start: activation_key(adapter_digest)}, ""
        num_public_blocks = min(num_public_blocks, invocation_start // tokens_per_block)
    parent, cut = adapter_hash(root, adapter_digest), num_public_blocks * tokens_per_block
    public = block_hashes(parent, token_ids[:cut], tokens_per_block)
    parent = salt_hash(public[-1] if public else parent, tenant, cache_salt)
    return public + block_hashes(parent, token_ids[cut:], tokens_per_block, keys, cut)


@lru_cache(_MAX_RUNS)
def _run_hashes(parent: bytes, packed: bytes, size: int) -> tuple[bytes, ...]:
    """The parent covers the tenant, so one tenant's speed tells it nothing of another's prompts."""
    blocks = (packed[start : start + size] for start in range(0, len(packed), size))
    return tuple([parent := _digest(b"octavo.block.1", parent + block) for block in blocks])


def _digest(domain: bytes, data: bytes) -> bytes:
    return blake2b(data, digest_size=HASH_BYTES, person=domain).digest()
