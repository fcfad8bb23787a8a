"""Checks the settings of speculative decoding, and loads the method that they name."""

import dataclasses
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gpu_worker.loading.config import Config
from gpu_worker.loading.files import ModelFiles
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import Model, ModelSpec
from gpu_worker.models.features import Feature
from gpu_worker.models.registry import read_spec
from gpu_worker.quantization.open_weights import WeightPlan, read_config
from gpu_worker.speculation.choices import MAX_DEPTH, read_tree
from gpu_worker.speculation.draft_model import draft_model_method
from gpu_worker.speculation.drafter import Method, weight_bytes
from gpu_worker.speculation.eagle import eagle_method
from gpu_worker.speculation.lookahead import lookahead_method
from gpu_worker.speculation.medusa import medusa_method
from gpu_worker.speculation.mtp import DEFAULT_MTP_DRAFTS, has_mtp_loader, mtp_method
from gpu_worker.speculation.ngram import ngram_method
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings
from octavo_api.settings.speculation import SpeculationSettings
from octavo_api.v1.speculation_pb2 import LookaheadConfig, SpeculationInfo
from octavo_api.v1.worker_pb2 import GetInfoResponse, WeightSizes
from octavo_api.wire.limits import MAX_DRAFT_TOKENS
from octavo_api.wire.lookahead import lookahead_problem, num_lookahead_drafts

_CHAIN_DRAFTS = 4
_SUFFIX_DRAFTS = 31
_LOOKAHEAD = (4, 3, 4)
_WITH_WEIGHTS = ("draft-model", "medusa", "eagle")


def check_speculation(settings: WorkerSettings) -> None:
    """Refuse the settings that cannot work with any model, before one is loaded."""
    method = settings.speculation
    if settings.pp > 1 and method not in ("auto", "off", "suffix", "ngram"):
        # The first stage needs the drafts, and these methods read what only the last stage has.
        raise StartupError(f"--speculation {method} cannot be used with --pp; suffix and ngram can")
    if method in _WITH_WEIGHTS and not settings.draft_model:
        raise StartupError(f"--speculation {method} needs --draft-model")
    for field in dataclasses.fields(SpeculationSettings):
        name, owner = field.name, field.name.partition("_")[0]
        if getattr(settings, name) == field.default or name == "speculation":
            continue
        flag = "--" + name.replace("_", "-")
        if method == "off" or (method == "auto" and name != "max_draft_tokens"):
            raise StartupError(f"{flag} needs --speculation")
        is_foreign = owner in ("lookahead", "medusa", "eagle") and owner != method
        if is_foreign or (name == "draft_model" and method not in _WITH_WEIGHTS):
            raise StartupError(f"--speculation {method} has no use for {flag}")
        if name.startswith("eagle_dynamic_tree_") and not settings.eagle_dynamic_tree:
            raise StartupError(f"{flag} needs --eagle-dynamic-tree")
    if settings.eagle_choices and settings.eagle_dynamic_tree:
        raise StartupError("give --eagle-choices or --eagle-dynamic-tree, not both")
    if method == "lookahead":
        _lookahead_info(settings)
    for name in ("medusa_choices", "eagle_choices"):
        read_tree("--" + name.replace("_", "-"), getattr(settings, name), MAX_DEPTH, None)


def tries_mtp(settings: WorkerSettings, config: Config) -> bool:
    """Say whether `auto` looks for an MTP layer, which would not be streamed like the others."""
    is_wanted = settings.speculation == "auto" and not settings.random_weights
    is_whole = settings.pp == 1 and settings.gpu_weights_percent == 1
    return is_wanted and is_whole and has_mtp_loader(config)


def load_method(
    settings: WorkerSettings,
    spec: ModelSpec,
    model: Model,
    tokenizer_paths: list[Path],
    config: Config,
    open_weights: Callable[[], Weights],
    with_mtp: bool,
) -> Method:
    """`config` and `open_weights` are the served checkpoint's. `with_mtp` is for `auto`."""
    method, most = settings.speculation, settings.max_draft_tokens
    load_mtp = partial(mtp_method, spec, model, config, open_weights)
    if method == "auto":
        return _auto(settings, spec, load_mtp if with_mtp else None)
    if most and most > spec.max_drafts:
        raise StartupError(f"--max-draft-tokens {most}: this model's limit is {spec.max_drafts}")
    chain = SpeculationInfo(method=method, max_draft_tokens=most or _CHAIN_DRAFTS)
    loaders: dict[str, Callable[[], Method]] = {
        "off": lambda: Method(SpeculationInfo()),
        "suffix": lambda: _suffix(settings, spec),
        "ngram": lambda: ngram_method(chain),
        "lookahead": lambda: lookahead_method(_lookahead_info(settings)),
        "draft-model": lambda: _draft_model(settings, chain, model, tokenizer_paths),
        "medusa": lambda: medusa_method(settings, spec, model),
        "eagle": lambda: eagle_method(settings, spec, model),
        "mtp": lambda: load_mtp(most),
    }
    try:
        return loaders[method]()
    except StartupError as error:
        path = settings.draft_model
        flag = f"--draft-model {path}" if path else f"--speculation {method}"
        raise StartupError(f"{flag}: {error}") from None


def describe_method(method: Method, model: Model, config: Config) -> GetInfoResponse:
    """Return what the scheduler needs to choose drafts and to estimate their cost."""
    own_drafts, num_ranks = method.info.max_draft_tokens, model.shard.tp * model.shard.pp
    experts = [it for it in model.linears() if it.num_experts]
    expert_bytes = sum(it.stored.num_bytes for it in experts)
    values = {**config.values, **config.section("text_config").values}
    num_chosen = values.get("num_experts_per_tok") or values.get("top_k_experts") or 1
    info = GetInfoResponse(
        speculation=method.info,
        max_drafter_drafts=own_drafts,
        max_suffix_drafts=method.max_suffix_drafts,
        draft_cost=method.draft_cost,
        catch_up_cost=method.catch_up_cost,
        weight_sizes=WeightSizes(
            dense_bytes=(weight_bytes(model) - expert_bytes) * num_ranks,
            expert_bytes=expert_bytes * num_ranks,
            expert_share=num_chosen / experts[0].num_experts if experts else 1,
        ),
    )
    info.speculation.max_draft_tokens = max(own_drafts, method.max_suffix_drafts)
    return info


def _auto(
    settings: WorkerSettings, spec: ModelSpec, load_mtp: Callable[[int], Method] | None
) -> Method:
    """Choose what the model allows. A random model repeats itself, which would flatter drafts."""
    if settings.random_weights or not spec.max_drafts:
        return Method(SpeculationInfo())
    suffix = _suffix(settings, spec)
    if not load_mtp:
        return suffix
    # --max-draft-tokens may be there to raise the suffix drafter's limit, which suits no layer.
    own = load_mtp(min(suffix.max_suffix_drafts, DEFAULT_MTP_DRAFTS))
    own.info.method = "suffix+mtp"
    return dataclasses.replace(own, max_suffix_drafts=suffix.max_suffix_drafts)


def _suffix(settings: WorkerSettings, spec: ModelSpec) -> Method:
    most = min(settings.max_draft_tokens or _SUFFIX_DRAFTS, spec.max_drafts)
    return Method(SpeculationInfo(method="suffix"), max_suffix_drafts=most)


def _lookahead_info(settings: SpeculationSettings) -> SpeculationInfo:
    given = (
        settings.lookahead_window_size,
        settings.lookahead_ngram_size,
        settings.lookahead_verification_set_size,
    )
    defaults = (1, 1, 0) if settings.lookahead_ngram_size == 1 else _LOOKAHEAD
    window, ngram, verified = (b if a is None else a for a, b in zip(given, defaults, strict=True))
    config = LookaheadConfig(window_size=window, ngram_size=ngram, verification_set_size=verified)
    if problem := lookahead_problem(config, config):
        raise StartupError(f"--speculation lookahead: {problem}")
    if (count := num_lookahead_drafts(config)) > MAX_DRAFT_TOKENS:
        raise StartupError(
            f"--speculation lookahead: ({window}, {ngram}, {verified}) makes {count} drafts a "
            f"step, and the limit is {MAX_DRAFT_TOKENS}"
        )
    count = min(count, settings.max_draft_tokens or count)
    return SpeculationInfo(method="lookahead", max_draft_tokens=count, lookahead=config)


def _draft_model(
    settings: WorkerSettings, info: SpeculationInfo, model: Model, tokenizer_paths: list[Path]
) -> Method:
    assert settings.draft_model
    files, like = ModelFiles(settings.draft_model, None), model.embedding.weight
    config = read_config(files)
    # It may be a quantised checkpoint, but --quantization is for the served model.
    plan = WeightPlan.of(
        config, dataclasses.replace(settings, quantization=None, head_quantization=None)
    )
    architecture, spec = read_spec(config)
    if spec.states or not spec.supports(Feature.SPECULATION):
        raise StartupError(f"{architecture} cannot be a draft model")
    _check_vocabulary(tokenizer_paths, files.tokenizer_paths())
    paths = None if settings.random_weights else files.weight_paths()
    weights = plan.open(paths, like.device, like.dtype)
    return draft_model_method(info, spec, spec.load(weights), model)


def _check_vocabulary(*folders: list[Path]) -> None:
    """Refuse a draft model whose token ids differ from the model's. Added tokens may differ."""
    texts = [p.read_bytes() for paths in folders for p in paths if p.name == "tokenizer.json"]
    if len(texts) == len(folders) and len(set(texts)) > 1:
        try:
            served, own = (json.loads(text)["model"]["vocab"] for text in texts)
        except (ValueError, KeyError, TypeError) as error:
            raise StartupError(f"a tokenizer.json has no vocabulary: {error!r}") from None
        if served != own:
            raise StartupError("its tokenizer's vocabulary is not the served model's")
