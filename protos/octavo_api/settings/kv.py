"""The settings of the KV cache: a worker's pools, and a scheduler's use of them."""

from dataclasses import dataclass

from octavo_api.settings.fleet import RedisSettings
from octavo_api.settings.setting import setting

# All tenants' pins together never hold more of a pool than this.
MAX_PIN_SHARE = 0.9


@dataclass(frozen=True)
class KvPoolSettings:
    """A worker's KV pools."""

    role: str = setting(
        "both",
        "What the worker is for: context (prompts), generation (what follows), or both.",
        pattern="context|generation|both",
    )
    kv_transport: str = setting(
        "grpc",
        "How KV moves between workers: grpc, or device to device with nixl or cuda-ipc (on one "
        "machine). The last two have not been run on a GPU.",
        pattern="grpc|nixl|cuda-ipc",
    )
    kv_blocks: int | None = setting(
        None, "KV blocks in each cache group. Default: from free memory.", range=(1, 1 << 22)
    )
    kv_memory_fraction: float | None = setting(
        None,
        "Share of free memory that the KV pools take. Default: 0.9 on a GPU, 0.25 on a CPU.",
        range=(0.001, 1.0),
    )
    kv_max_tokens: int | None = setting(
        None, "Most tokens that a KV pool holds, if less than that share.", range=(1, 1 << 31)
    )
    cross_kv_fraction: float | None = setting(
        None,
        "Share of that memory for an encoder-decoder's cross-attention. Default: by the longest "
        "input and output.",
        range=(0.001, 0.999),
    )
    state_snapshots: int | None = setting(
        None,
        "Snapshots of a recurrent model's state that the device keeps for prefix caching. "
        "Default: from free memory.",
        range=(1, 1 << 22),
    )
    tokens_per_block: int = setting(
        16, "Tokens in a KV block: a power of two.", pattern="1|2|4|8|16|32|64|128|256"
    )
    max_attention_window: str | None = setting(
        None,
        "Narrows each layer's attention to this many tokens. A list such as 512,4096 repeats "
        "over the layers.",
        pattern="[0-9]+(,[0-9]+)*",
        hint="a number, or numbers with commas between",
    )
    sink_tokens: int = setting(
        0, "First tokens that a windowed layer always sees too.", range=(0, 1 << 16)
    )
    kv_host_bytes: int | None = setting(
        None,
        "Host memory for blocks that the device evicts, or that go between workers. "
        "Default: it grows on demand, or is 1 GiB with a connector or a role.",
        range=(0, 1 << 44),
    )
    kv_host_fraction: float | None = setting(
        None,
        "Share of the host's memory that a host pool may grow to, together with the adapter "
        "cache. Default: 0.4 on a GPU, 0 on a CPU.",
        range=(0, 0.9),
    )
    kv_store_dir: str | None = setting(None, "A folder of KV blocks, which workers may share.")
    kv_store_bytes: int = setting(64 << 30, "Most bytes in that folder.", range=(1, 1 << 50))
    kv_connector: str | None = setting(
        None, "MODULE:ATTRIBUTE of another KV connector, in place of the folder."
    )


@dataclass(frozen=True)
class KvCacheSettings(RedisSettings):
    """How a scheduler keeps and reports cached blocks."""

    block_reuse: bool = setting(True, "Let requests reuse each other's cached prefixes.")
    partial_reuse: bool = setting(True, "Reuse the matching start of a block too.")
    copy_on_partial_reuse: bool = setting(
        True, "Copy such a block. Off, only an unused last block is reused, by taking it over."
    )
    kv_offload_min_priority: int = setting(
        30, "Blocks of a lower priority never go to the host.", range=(0, 100)
    )
    kv_hold_seconds: float = setting(
        2.0, "How long a conversation's context is kept for its next turn.", range=(0, 3600)
    )
    kv_seconds_per_turn: float = setting(
        60.0,
        "How much longer a conversation's blocks stay cached for each earlier turn, up to three. "
        "0 evicts the least recently used.",
        range=(0, 1e6),
    )
    max_passed_over_seconds: float = setting(
        30.0,
        "Longest that a request waits while its tenant's cached conversations go first.",
        range=(0, 3600),
    )
    kv_pin_share: float = setting(
        0.25,
        "Most of a pool that a tenant's pins may hold. It gets less while others have some.",
        range=(0, MAX_PIN_SHARE),
    )
    max_pin_seconds: float = setting(3600.0, "Longest pin.", range=(0, 1e7))
    context_hold_seconds: float = setting(
        60.0, "How long a context phase's blocks wait to be claimed.", range=(0, 1e6)
    )
    kv_fetch_min_tokens: int = setting(
        512,
        "A worker fetches a prefix from another's device if that saves computing this many tokens. "
        "0 means never.",
        range=(0, 1 << 30),
    )
    public_prefix: tuple[str, ...] = setting(
        (),
        "A file with a prompt's start that all tenants share, such as a system prompt, or a folder "
        "of such files; repeatable. Edits apply without a restart.",
    )
    kv_event_tokens: bool = setting(False, "Put prompts' and outputs' token ids in KV events.")
    kv_events_endpoint: str | None = setting(
        None,
        "A ZeroMQ endpoint for KV events in vLLM's format, which llm-d and Dynamo read. "
        "tcp://*:PORT listens, and tcp://HOST:PORT connects.",
    )
    kv_events_topic: str | None = setting(
        None, "The topic of those events. llm-d wants kv@POD@MODEL."
    )
    redis_stream_bytes: int = setting(
        256 << 20, "About the most bytes of events kept for each worker.", range=(1 << 10, 1 << 40)
    )
