"""What each flag of `vllm serve` means to Octavo.

A flag is translated, passed over because it cannot change an answer, or refused. The names are
those of vLLM 0.36, with some that earlier versions had.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from octavo_api.wire.limits import MAX_TOP_LOGPROBS

# Keys in lower case are settings, and those in upper case are environment variables.
Settings = dict[str, Any]


class RefusedError(Exception):
    """Octavo cannot honour the flag with this value."""


class PassedOverError(Exception):
    """The flag has no effect with this value, for the reason given."""


class Rule(NamedTuple):
    # It gets True or False for a switch, and otherwise text, a list or a dict.
    translate: Callable[[Any], Settings]
    # This tells a user of plain `octavo serve` what to do instead.
    advice: str


def spell(setting: str, value: Any = True) -> str:
    """Returns our flag for a setting. It is negated if the value is False."""
    return f"--{'no-' * (value is False)}{setting.replace('_', '-')}"


def _raising(error: type[Exception], reason: str) -> Callable[[Any], Settings]:
    def translate(value: Any) -> Settings:
        raise error(reason)

    return translate


def _sets(setting: str, convert: Callable[[Any], Any] = lambda value: value) -> Rule:
    """The flag gives its value to a setting. A value that converts to None is our default."""
    return Rule(lambda value: {setting: convert(value)}, f"use {spell(setting)}")


def _switches(setting: str, on: Any = True, off: Any = False) -> Rule:
    def translate(value: Any) -> Settings:
        if not isinstance(value, bool):
            raise RefusedError("it takes no value")
        return {setting: on if value else off}

    return Rule(translate, f"use {spell(setting, on)}{'' if isinstance(on, bool) else f' {on}'}")


def _passed_over(names: str, reason: str) -> dict[str, Rule]:
    rule = Rule(_raising(PassedOverError, reason), f"leave it out, since {reason}")
    return dict.fromkeys(names.split(), rule)


def _refused(names: str, reason: str, *harmless: str) -> dict[str, Rule]:
    """These flags are refused, unless they are switched off or have one of the harmless values."""

    def translate(value: Any) -> Settings:
        if value is False or value in ({}, "{}", *harmless):
            raise PassedOverError("Octavo needs no flag for that")
        raise RefusedError(reason)

    return dict.fromkeys(names.split(), Rule(translate, reason))


def _one_of(choices: dict[str, Any]) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if not (isinstance(value, str) and value in choices):
            raise RefusedError(f"Octavo takes {', '.join(choices)}")
        return choices[value]

    return convert


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_object(value: Any) -> dict[str, Any]:
    parsed = json.loads(value) if isinstance(value, str) else value
    if not isinstance(parsed, dict):
        raise RefusedError("it takes a JSON object")
    return parsed


def _origins(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) and value.startswith("[") else value


def _adapters(value: Any) -> list[str]:
    def spelt(item: Any) -> str:
        if isinstance(item, str) and not item.lstrip().startswith("{"):
            return item
        module = _as_object(item)
        return f"{module.get('name', '')}={module.get('path', '')}"

    return [spelt(item) for item in _as_list(value) if item]


def _image_limit(value: Any) -> Settings:
    # Earlier versions of vLLM took `image=0,video=0` in place of JSON.
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        value = dict(pair.split("=") for pair in value.split(","))
    if _as_object(value).get("image") in (0, "0", {"count": 0}):
        return {"language_model_only": True}
    raise PassedOverError(
        "Octavo has its own limits on images, and takes no video or audio in chats"
    )


def _media_options(value: Any) -> Settings:
    if "image" in _as_object(value):
        raise RefusedError("images are always read as transformers reads them")
    raise PassedOverError("Octavo takes no video or audio in chats")


def _quantization(value: Any) -> Settings:
    if value in _CHECKPOINT_FORMATS:
        raise PassedOverError("a quantised checkpoint needs no flag")
    return {"quantization": _one_of(_QUANTIZATIONS)(value)}


def _speculation(value: Any) -> Settings:
    config = _as_object(value)
    model = config.get("model")
    # Without a method, vLLM goes by the draft model's name.
    named = next((it for it in _METHODS_IN_NAMES if it in str(model).lower()), "draft_model")
    method = config.get("method") or (named if model else "mtp")
    if str(method).endswith("mtp"):
        # The default drafts with the checkpoint's own layer, and still starts if there is none.
        raise PassedOverError("Octavo drafts with a checkpoint's MTP layer by default")
    if method == "suffix":
        raise PassedOverError("Octavo drafts by suffix matching by default")
    if method not in _SPECULATION_METHODS:
        raise PassedOverError(f"Octavo has no {method} drafts, and drafts change only the speed")
    return {
        "speculation": _SPECULATION_METHODS[method],
        "draft_model": None if method.startswith("ngram") else model,
        "max_draft_tokens": config.get("num_speculative_tokens"),
    }


def _structured_outputs(value: Any) -> Settings:
    config = _as_object(value)
    if changing := [key for key in config if config[key] and key not in _HARMLESS_GRAMMAR_KEYS]:
        raise RefusedError(f"Octavo has no counterpart of {changing[0]}")
    raise PassedOverError("Octavo has one engine for grammars, which lets reasoning come first")


def _max_logprobs(value: Any) -> Settings:
    if not 0 <= int(value) <= MAX_TOP_LOGPROBS:
        raise RefusedError(f"a token has at most {MAX_TOP_LOGPROBS} log-probabilities")
    raise PassedOverError(f"a request may always ask for {MAX_TOP_LOGPROBS}")


_DTYPES = {"half": "float16", "float": "float32"}
_KV_DTYPES = {"auto": None, "bfloat16": None, "float16": None, "fp8": "fp8", "fp8_e4m3": "fp8"}
_QUANTIZATIONS = {
    "fp8": "fp8",
    "fp8_per_channel": "fp8",
    "fp8_per_tensor": "fp8-per-tensor",
    "int8_per_channel_weight_only": "int8",
}
_CHECKPOINT_FORMATS = (
    *("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "compressed-tensors"),
    *("modelopt", "modelopt_fp4", "fbgemm_fp8", "gpt_oss_mxfp4"),
)
_LOAD_FORMATS = {"dummy": True} | dict.fromkeys(
    ("auto", "hf", "pt", "safetensors", "fastsafetensors", "instanttensor", "mistral")
)
_HARMLESS_GRAMMAR_KEYS = ("backend", "reasoning_parser", "disable_fallback")
_METHODS_IN_NAMES = ("ngram", "eagle3", "eagle", "medusa", "mtp", "dflash")
_SPECULATION_METHODS = {
    "ngram": "ngram",
    "ngram_gpu": "ngram",
    "draft_model": "draft-model",
    "eagle": "eagle",
    "eagle3": "eagle",
    "medusa": "medusa",
}

SHORT_FLAGS = {
    "q": "quantization",
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "ep": "enable-expert-parallel",
    "dcp": "decode-context-parallel-size",
    "pcp": "prefill-context-parallel-size",
    "n": "nnodes",
    "r": "node-rank",
    "O": "optimization-level",
    "cc": "compilation-config",
    "ac": "attention-config",
    "sc": "speculative-config",
    "asc": "api-server-count",
}
# Each of these flags stands for one key of a flag that takes a JSON object.
KEY_FLAGS = {
    "spec-method": ("speculative-config", "method"),
    "spec-model": ("speculative-config", "model"),
    "spec-tokens": ("speculative-config", "num_speculative_tokens"),
    "speculative-model": ("speculative-config", "model"),
    "num-speculative-tokens": ("speculative-config", "num_speculative_tokens"),
}

RULES: dict[str, Rule] = {
    # The server.
    "host": _sets("http_host"),
    "port": _sets("http_port"),
    "uds": _sets("http_host", lambda path: f"unix:{path}"),
    "grpc-port": Rule(_raising(RefusedError, "Octavo's gRPC API is its own"), "use --port"),
    "api-key": _sets("api_key", _as_list),
    "ssl-certfile": _sets("tls_cert"),
    "ssl-keyfile": _sets("tls_key"),
    "allowed-origins": _sets("allowed_origin", lambda value: _as_list(_origins(value))),
    "served-model-name": _sets("served_model_name", _as_list),
    "chat-template": _sets("chat_template"),
    "generation-config": _sets("generation_config", lambda it: "none" if it == "vllm" else it),
    "override-generation-config": _sets("override_generation_config", _as_object),
    "default-chat-template-kwargs": _sets("default_chat_template_kwargs", _as_object),
    "allowed-media-domains": _sets("allowed_image_host", _as_list),
    "shutdown-timeout": _sets("drain_seconds"),
    "otlp-traces-endpoint": _sets("otlp_endpoint"),
    "enable-log-requests": _switches("log_requests", off=None),
    "structured-outputs-config": Rule(_structured_outputs, "leave it out"),
    "max-logprobs": Rule(_max_logprobs, f"a request may ask for {MAX_TOP_LOGPROBS} without a flag"),
    # The model.
    "revision": _sets("revision"),
    "model-impl": _sets("model_impl", lambda name: "native" if name == "vllm" else name),
    "dtype": _sets("dtype", lambda name: _DTYPES.get(name, name)),
    "max-model-len": _sets("max_model_len", lambda size: None if size in ("-1", "auto") else size),
    "quantization": Rule(_quantization, "use --quantization"),
    "load-format": Rule(
        lambda name: {"random_weights": _one_of(_LOAD_FORMATS)(name)},
        "leave it out, or use --random-weights for dummy",
    ),
    "download-dir": Rule(lambda path: {"HF_HUB_CACHE": path}, "set HF_HUB_CACHE"),
    "hf-token": Rule(lambda token: {"HF_TOKEN": None if token is True else token}, "set HF_TOKEN"),
    "enforce-eager": _switches("cuda_graphs", on=False, off=None),
    "language-model-only": _switches("language_model_only"),
    "limit-mm-per-prompt": Rule(_image_limit, "leave it out, or use --language-model-only"),
    "media-io-kwargs": Rule(_media_options, "leave it out"),
    "speculative-config": Rule(
        _speculation, "use --speculation, --draft-model and --max-draft-tokens"
    ),
    # Parallelism, batches and the KV cache.
    "tensor-parallel-size": _sets("tp"),
    "pipeline-parallel-size": _sets("pp"),
    "data-parallel-size": _sets("workers"),
    "device-ids": _sets("device_ids"),
    "max-num-seqs": _sets("max_batch_size"),
    "max-num-batched-tokens": _sets("max_batch_tokens"),
    "gpu-memory-utilization": _sets("kv_memory_fraction"),
    "device-memory-utilization": _sets("kv_memory_fraction"),
    "block-size": _sets("tokens_per_block"),
    "num-gpu-blocks-override": _sets("kv_blocks"),
    "kv-cache-dtype": _sets("kv_dtype", _one_of(_KV_DTYPES)),
    "kv-offloading-size": _sets("kv_host_bytes", lambda size: f"{size}GiB"),
    "enable-prefix-caching": _switches("block_reuse"),
    "disable-cascade-attn": _switches("shared_prefix_attention", on="never", off=None),
    # Adapters.
    "enable-lora": _switches("adapters"),
    "lora-modules": _sets("add_adapter", _adapters),
    "max-lora-rank": _sets("peft_max_adapter_size"),
    **_passed_over(
        """
        max-loras max-cpu-loras lora-dtype fully-sharded-loras lora-split-k-reduction
        specialize-active-lora enable-lora-embedding-modules lora-extra-vocab-size
        """,
        "the adapter caches are sized by memory, up to --max-device-adapters",
    ),
    **_passed_over(
        "enable-auto-tool-choice tool-call-parser",
        "the chat template decides the format of tool calls, unless --tool-call-format names one",
    ),
    **_passed_over(
        "reasoning-parser enable-reasoning",
        "the chat template decides the format of reasoning, unless --reasoning-format names one",
    ),
    **_passed_over(
        """
        enable-prompt-tokens-details enable-request-id-headers scheduling-policy async-scheduling
        enable-chunked-prefill exclude-tools-when-tool-choice-none enable-offline-docs
        """,
        "Octavo always works that way",
    ),
    **_passed_over("trust-remote-code code-revision", "no model's own code is ever run"),
    **_passed_over("seed", "each request draws its own seed unless it sends one"),
    **_passed_over("chat-template-content-format config-format", "the model's files decide that"),
    **_passed_over("allowed-local-media-path", "requests can never name a file on the server"),
    **_passed_over("kv-cache-memory-bytes", "--kv-blocks or --kv-memory-fraction sizes the cache"),
    **_passed_over("swap-space kv-offloading-backend", "--kv-host-bytes sizes the host's KV cache"),
    **_passed_over(
        """
        cpu-offload-gb cpu-offload-params offload-backend offload-group-size offload-num-in-group
        offload-prefetch-step offload-params
        """,
        "--gpu-weights-percent decides how much of the weights stays on the host",
    ),
    **_passed_over(
        """
        enable-expert-parallel enable-eplb eplb-config expert-placement-strategy all2all-backend
        all2all-timeout-seconds enable-ep-weight-filter decode-context-parallel-size
        prefill-context-parallel-size dcp-comm-backend cp-kv-cache-interleave-size
        dcp-kv-cache-interleave-size mm-encoder-tp-mode distributed-executor-backend
        data-parallel-backend disable-custom-all-reduce enable-dbo dbo-decode-token-threshold
        dbo-prefill-token-threshold ubatch-size numa-bind numa-bind-nodes numa-bind-cpus
        distributed-timeout-seconds max-parallel-loading-workers api-server-count
        """,
        "--tp, --pp and --workers alone decide how the work is divided",
    ),
    **_passed_over(
        """
        compilation-config optimization-level performance-mode cudagraph-capture-sizes
        cuda-graph-sizes max-cudagraph-capture-size max-seq-len-to-capture kernel-config
        attention-backend attention-config moe-backend linear-backend ir-op-priority monokernel
        enable-flashinfer-autotune mamba-backend mamba-prefill-backend mamba-ssu-algorithm
        gdn-prefill-backend kda-prefill-backend kda-decode-backend sparse-indexer-topk-backend
        mm-encoder-attn-backend guided-decoding-backend use-replayssm replayssm-buffer-len
        mamba-cache-dtype mamba-ssm-cache-dtype mamba-cache-mode mamba-block-size
        enable-mamba-shared-prefix-checkpoint prefix-match-unit prefix-caching-hash-algo
        prefix-cache-retention-interval disable-hybrid-kv-cache-manager calculate-kv-scales
        long-prefill-token-threshold max-num-partial-prefills max-long-partial-prefills
        max-num-scheduled-tokens disable-chunked-mm-input encoder-cache-size watermark
        num-scheduler-steps enable-prefill-hold stream-interval mm-processor-cache-gb
        mm-processor-cache-type disable-mm-preprocessor-cache skip-mm-profiling mm-tensor-ipc
        mm-ipc-gpu-memory-gb video-pruning-rate video-pruning-method
        renderer-num-workers safetensors-load-strategy model-loader-extra-config
        disable-frontend-multiprocessing
        """,
        "it tunes a part of vLLM that Octavo does not have",
    ),
    **_passed_over(
        """
        disable-log-stats uvicorn-log-level disable-uvicorn-access-log max-log-len log-level
        disable-access-log-for-endpoints logging-config log-error-stack enable-log-outputs
        enable-log-deltas aggregate-engine-logging enable-logging-iteration-details
        use-tqdm-on-load collect-detailed-traces kv-cache-metrics cudagraph-metrics
        enable-mfu-metrics custom-histogram-buckets show-hidden-metrics-for-version
        enable-server-load-tracking profiler-config disable-fastapi-docs sse-keep-alive-interval
        """,
        "Octavo has its own logs and metrics",
    ),
    **_refused(
        "hf-overrides rope-scaling rope-theta hf-config-path disable-sliding-window pooler-config",
        "the model's own files describe it, so edit a copy of them",
    ),
    **_refused("tokenizer tokenizer-revision skip-tokenizer-init", "the model's own is used"),
    **_refused("tokenizer-mode", "the model's own is used", "auto", "hf", "slow", "mistral"),
    **_refused(
        "runner task convert",
        "the model's folder decides its task; see --pooling and --label-tokens",
        *("auto", "none", "generate", "transcription", "pooling", "embed", "classify", "score"),
    ),
    **_refused("mm-processor-kwargs", "the model's preprocessor_config.json decides that"),
    **_refused("quantization-config", "--quantization has the modes that Octavo offers"),
    **_refused("logprobs-mode", "log-probabilities are the model's own", "raw_logprobs"),
    **_refused("reasoning-config", "--reasoning-format names the markers of reasoning"),
    **_refused("response-role", "the assistant always answers", "assistant"),
    **_refused("return-tokens-as-token-ids", "each request asks for that itself"),
    **_refused("enable-force-include-usage", "each request asks for that itself"),
    **_refused("logits-processors", "--logits-processor takes another interface"),
    **_refused(
        """
        tool-parser-plugin reasoning-parser-plugin io-processor-plugin middleware worker-cls
        worker-extension-cls scheduler-cls
        """,
        "Octavo cannot run vLLM's plug-ins",
    ),
    **_refused("ssl-ca-certs ssl-cert-reqs", "HTTP callers are checked only by their keys", "0"),
    **_refused("kv-transfer-config", "Octavo's disaggregation uses --role and --kv-connector"),
    **_refused("kv-events-config", "Octavo takes --kv-events-endpoint and --kv-events-topic"),
    **_refused("nnodes", "a worker's ranks share one machine", "1"),
    **_refused("node-rank", "a worker's ranks share one machine", "0"),
    **_refused(
        """
        headless master-addr master-port data-parallel-rank data-parallel-start-rank
        data-parallel-size-local data-parallel-address data-parallel-rpc-port
        data-parallel-hybrid-lb data-parallel-external-lb
        """,
        "replicas on several machines are started with `octavo worker`, and meet through --redis",
    ),
    **_refused(
        """
        enable-sleep-mode weight-transfer-config enable-prompt-embeds enable-mm-embeds root-path
        tool-server default-mm-loras lora-target-modules watermark-config omni grpc
        """,
        "Octavo has no counterpart",
    ),
}
