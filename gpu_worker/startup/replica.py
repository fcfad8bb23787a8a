"""Starts a rank: loads the model, sizes its pools and warms up its runner."""

import gc
import hashlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from gpu_worker.batch.attachments import AttachmentReader
from gpu_worker.batch.layout import whole_group
from gpu_worker.device.memory import MemoryMeter
from gpu_worker.distributed.followers import Followers
from gpu_worker.distributed.world import World
from gpu_worker.guided.grammars import Grammars
from gpu_worker.kv.direct_reader import DirectReader
from gpu_worker.kv.mover import Mover
from gpu_worker.kv.stored_blocks import StoredBlocks
from gpu_worker.kv.tiers import TierPlan
from gpu_worker.kv.whole_blocks import WholeBlocks
from gpu_worker.layers.pooling import Pooler
from gpu_worker.loading.config import Config, end_token_ids
from gpu_worker.loading.files import ModelFiles, content_digest
from gpu_worker.loading.pooling_plan import PoolingFolder
from gpu_worker.loading.streaming import WeightStream
from gpu_worker.lora.caches import AdapterCaches
from gpu_worker.lora.descriptions import start_describing
from gpu_worker.lora.targets import Targets
from gpu_worker.models.base import Model, ModelSpec
from gpu_worker.models.features import Feature, check_features, unsupported_features
from gpu_worker.models.registry import read_spec
from gpu_worker.quantization.open_weights import WeightPlan, read_config
from gpu_worker.runner.assembly import build_runner
from gpu_worker.runner.model_states.vision import check_room_for_images
from gpu_worker.runner.runner import Runner
from gpu_worker.sampling.processors import Processors
from gpu_worker.speculation.drafter import Method
from gpu_worker.speculation.methods import (
    check_speculation,
    describe_method,
    load_method,
    tries_mtp,
)
from gpu_worker.startup import agreement
from gpu_worker.startup.dtype import choose_dtype
from gpu_worker.startup.first_steps import run_first_steps
from gpu_worker.startup.host_budget import HostBudget
from gpu_worker.startup.sizing import choose_limits
from octavo_api import sampling_defaults
from octavo_api.rpc.transport import WORKER_PROTOCOL_VERSION
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings
from octavo_api.v1 import worker_pb2

_MAX_NAMES_LOGGED = 8

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replica:
    """Holds one rank's part of a worker."""

    runner: Runner
    info: worker_pb2.GetInfoResponse
    tokenizer_paths: list[Path]
    adapters: AdapterCaches | None
    attachments: AttachmentReader
    memory: MemoryMeter
    mover: Mover | None
    direct_reader: DirectReader
    # Only rank 0 has these, and the last two only if there are other ranks.
    stored_blocks: StoredBlocks | None
    followers: Followers | None
    whole_blocks: WholeBlocks | None

    def reset(self, num_valid_ids: int) -> None:
        """Discard all that the previous lease left, and wait for its work to end."""
        self.runner.reset(num_valid_ids)
        if self.runner.groups[0].pool.is_cuda:
            # A kernel that has hung shows here, and not in the new lease's first step.
            torch.cuda.current_stream().synchronize()
        self.memory.restart()
        for part in (self.adapters, self.mover, self.stored_blocks, self.whole_blocks):
            if part:
                part.reset()
        self.direct_reader.reset()
        if self.followers:
            self.followers.calls.wait()


def start_replica(model_name: str, settings: WorkerSettings, world: World | None = None) -> Replica:
    """Load the model and get it ready for steps. Every rank of a worker must call this.

    Call it on the thread that will launch steps, because it sets that thread's device and stream.
    """
    started, world = time.monotonic(), world or World(settings)
    world.use_device()
    device, place = world.device, world.place
    processors = Processors(settings.logits_processor)
    tiers = TierPlan(settings)
    check_speculation(settings)
    # CPU workers' default pools are each a share of all free memory, which they seldom touch.
    num_sharers = place.num_workers * place.num_local if device.type == "cuda" else 1
    budget = HostBudget(settings, tiers.host_bytes // place.size, num_sharers)
    budget.check_settings()
    files = ModelFiles(model_name, settings.revision)
    config = read_config(files)
    spec, info = _read_model(model_name, settings, files, config, world)
    can_offload = Feature.KV_OFFLOADING not in unsupported_features(spec.parts)
    can_grow = place.size == 1 and can_offload
    if settings.kv_host_fraction and not can_grow:
        raise StartupError("--kv-host-fraction needs one rank, and a model that can offload KV")
    processors.add_defaults(spec.processors())
    plan = WeightPlan.of(config, settings)
    dtype: torch.dtype = getattr(torch, info.dtype)
    tokenizer_paths = [] if place.rank else files.tokenizer_paths()
    grammars = Grammars(tokenizer_paths, spec.vocab_size)
    warm_up = threading.Thread(target=grammars.warm_up, daemon=True)
    # The first grammar would otherwise hold up a step for half a second, which is long on a GPU.
    if device.type == "cuda" and tokenizer_paths:
        warm_up.start()
    paths = None if settings.random_weights else files.weight_paths()

    direct_reader = DirectReader(settings.kv_transport if can_offload else "grpc", world)

    what = f"{model_name} ({info.architecture})"
    logger.info("loading %s on %s in %s", what, info.device_name, info.dtype)
    try:
        model, weights_digest, streamed_bytes = _load(
            spec, plan, paths, dtype, settings, budget, world
        )
        modules = start_describing(Targets(model), world) if settings.adapters else []
        reopen = partial(plan.open, paths, device, dtype)

        def start(with_mtp: bool) -> tuple[Method, Runner]:
            own = load_method(settings, spec, model, tokenizer_paths, config, reopen, with_mtp)
            return own, _make_runner(settings, spec, model, own, processors, dtype, world)

        method, runner = _try_mtp(start, world) if tries_mtp(settings, config) else start(False)
    except torch.OutOfMemoryError as error:
        raise StartupError(f"{model_name} does not fit on {info.device_name}: {error}") from None
    budgeted_bytes = budget.fit(runner)
    if can_grow:
        tiers.allow_growth(device.type == "cuda", place.num_workers, budgeted_bytes)
    adapters = _make_adapter_caches(runner, settings, [it.result() for it in modules], world)
    attachments = AttachmentReader(spec, runner.limits.max_model_len, grammars, device)
    direct_reader.share(runner.listed_groups, runner.whole_groups())
    replica = _assemble(
        runner,
        info,
        tokenizer_paths,
        adapters,
        attachments,
        tiers,
        direct_reader,
        streamed_bytes,
        world,
    )
    if warm_up.is_alive():
        warm_up.join()

    config_bytes = json.dumps(config.values, sort_keys=True).encode()
    kv_dtype = "" if settings.kv_dtype == "auto" else settings.kv_dtype
    info.model_config.quantization, info.model_config.kv_dtype = plan.quantization, kv_dtype
    # The digest covers all that a block's contents depend on, beyond what the root hash adds.
    rounding = (plan.digest_part + kv_dtype).encode()
    info.model_digest = hashlib.sha256(
        weights_digest + config_bytes + method.digest + rounding + spec.from_other_files()
    ).digest()
    info.weights_digest = weights_digest
    info.tokenizer_digest = _tokenizer_digest(tokenizer_paths)
    info.logits_processors.extend(processors.names)
    info.kv_transport = direct_reader.shared.transport
    info.has_connector = replica.stored_blocks is not None
    info.MergeFrom(_sizes(spec, runner, adapters, replica.mover))
    if method.info.method and not place.rank:
        info.MergeFrom(describe_method(method, model, config))
    info.speculation.max_external_drafts = min(spec.max_drafts, info.max_step_picks - 1)
    info.world_config.CopyFrom(agreement.describe_world(world))
    logger.info("ready after %.1f s", time.monotonic() - started)
    return replica


def _try_mtp(start: Callable[[bool], tuple[Method, Runner]], world: World) -> tuple[Method, Runner]:
    """Start without the MTP layer if it cannot be loaded, or leaves too little memory."""
    try:
        return start(True)
    except (StartupError, torch.OutOfMemoryError) as error:
        # The other ranks find the same in the checkpoint and the sizes, but may have had room.
        if world.place.size > 1 and not isinstance(error, StartupError):
            raise
        logger.info("drafting with no MTP layer: %s", str(error))
    # The failed runner's tensors are held by cycles of references.
    gc.collect()
    return start(False)


def _make_adapter_caches(
    runner: Runner, settings: WorkerSettings, own: list[worker_pb2.AdapterModule], world: World
) -> AdapterCaches | None:
    if not (lora := runner.lora):
        return None
    # Each rank may have shrunk its host cache to fit, and all must use the smallest.
    lora.limits = replace(lora.limits, num_host_pages=world.least(lora.limits.num_host_pages))
    return AdapterCaches(lora, settings, agreement.all_modules(world, own), world)


def _assemble(
    runner: Runner,
    info: worker_pb2.GetInfoResponse,
    tokenizer_paths: list[Path],
    adapters: AdapterCaches | None,
    attachments: AttachmentReader,
    tiers: TierPlan,
    direct_reader: DirectReader,
    streamed_bytes: int,
    world: World,
) -> Replica:
    """Add KV offloading, and rank 0's connections to the other ranks."""
    place, groups = world.place, runner.whole_groups()
    whole_pools = [group.pool for group in groups]
    connector = None if place.rank else tiers.connect(whole_pools)
    mover = tiers.make_mover(
        [group.pool for group in runner.listed_groups],
        whole_pools,
        lambda: adapters.num_host_bytes if adapters else 0,
    )
    if mover:
        mover.is_onboarded = runner.groups[0].is_onboarded
    followers = whole = None
    if place.size > 1 and not place.rank:
        followers = Followers(world)
        whole = WholeBlocks(world, followers.calls, mover.pools, groups) if mover else None
    stored = (
        StoredBlocks(connector, mover.pools, whole) if connector is not None and mover else None
    )
    memory = MemoryMeter(
        world.device,
        lambda: streamed_bytes + sum(it.num_host_bytes for it in (adapters, mover) if it),
        followers.memory if followers else {},
    )
    return Replica(
        runner,
        info,
        tokenizer_paths,
        adapters,
        attachments,
        memory,
        mover,
        direct_reader,
        stored,
        followers,
        whole,
    )


def _tokenizer_digest(paths: list[Path]) -> bytes:
    parts = (p.name.encode() + hashlib.sha256(p.read_bytes()).digest() for p in sorted(paths))
    return hashlib.sha256(b"".join(parts)).digest() if paths else b""


def _read_model(
    name: str, settings: WorkerSettings, files: ModelFiles, config: Config, world: World
) -> tuple[ModelSpec, worker_pb2.GetInfoResponse]:
    """Read and check all that can be known before the weights load."""
    device = world.device
    folder = PoolingFolder(files, config)
    architecture, spec = read_spec(folder.backbone_config(), settings.model_impl)
    if settings.language_model_only:
        spec = spec.without_vision_encoder()
    spec = spec.with_files(files).with_pooling(folder, settings)
    if folder.is_headless:
        folder.check_backbone(architecture)
        architecture = folder.declared
    check_features(architecture, spec.parts, settings)
    if settings.adapters and settings.adapter_extra_vocab_size:
        if settings.draft_model or spec.describe().HasField("encoder"):
            raise StartupError(
                "--adapter-extra-vocab-size cannot be used with a draft model or an encoder"
            )
        spec = spec.with_spare_ids(settings.adapter_extra_vocab_size)
    spec.check_split(world.shard)
    if (settings.max_model_len or 0) > spec.max_positions:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} exceeds the model's {spec.max_positions}"
        )
    generation_config = files.read_json("generation_config.json", is_required=False)
    end_ids = end_token_ids(config.values, config.section("text_config").values, generation_config)
    sampling = {key: it for key, it in generation_config.items() if key in sampling_defaults.KEYS}
    info = worker_pb2.GetInfoResponse(
        protocol_version=WORKER_PROTOCOL_VERSION,
        model=name,
        model_folder=os.path.abspath(files.folder) if Path(name).expanduser().is_dir() else "",
        has_random_weights=settings.random_weights,
        role=settings.role,
        architecture=architecture,
        dtype=choose_dtype(settings.dtype, config, device),
        device_name=torch.cuda.get_device_name() if device.type == "cuda" else "CPU",
        is_cpu=device.type == "cpu",
        end_token_ids=[i for i in end_ids if 0 <= i < spec.vocab_size],
        vocab_size=spec.vocab_size,
        generation_config=json.dumps(sampling),
    )
    agreement.require_same_model(world, settings, config, info)
    return spec, info


def _sizes(
    spec: ModelSpec, runner: Runner, adapters: AdapterCaches | None, mover: Mover | None
) -> worker_pb2.GetInfoResponse:
    limits, groups = runner.limits, [group.describe() for group in runner.whole_groups()]
    for index, pool in enumerate(mover.pools if mover else ()):
        groups[index].num_host_blocks = pool.num_blocks
        groups[index].max_grown_host_blocks = 0 if pool.num_blocks else pool.max_blocks
    config, cross = spec.describe(), None
    if runner.cross_group and limits.cross:
        cross = whole_group(runner.cross_group, limits.cross).describe()
    config.max_positions = limits.max_model_len
    if limits.max_encoder_tokens:
        config.encoder.max_tokens = limits.max_encoder_tokens
    return worker_pb2.GetInfoResponse(
        max_model_len=limits.max_model_len,
        max_batch_size=limits.max_batch_size,
        max_batch_tokens=limits.max_batch_tokens,
        max_step_picks=limits.max_step_picks,
        tokens_per_block=limits.tokens_per_block,
        min_shared_tokens=limits.min_shared_tokens,
        max_scored_tokens=limits.max_scored_tokens,
        cache_groups=groups,
        cross_cache_group=cross,
        adapters=adapters.capacity if adapters else None,
        model_config=config,
    )


def _load(
    spec: ModelSpec,
    plan: WeightPlan,
    paths: list[Path] | None,
    dtype: torch.dtype,
    settings: WorkerSettings,
    budget: HostBudget,
    world: World,
) -> tuple[Model, bytes, int]:
    """Return the model, its weights' digest, and how many of their bytes stay on the host."""
    weights = plan.open(paths, world.device, dtype)
    if spec.renaming:
        weights.rename(spec.renaming)
    stream = WeightStream(weights, settings.gpu_weights_percent, budget.check_streamed)
    with ThreadPoolExecutor(1) as pool:
        digest = pool.submit(content_digest, paths if paths and not world.place.rank else [])
        model = spec.load(weights, world.shard)
        if spec.vision:
            model.vision_encoder = spec.vision.load(weights, world.shard)
        if spec.pooling:
            model.pooler = Pooler(spec.pooling, spec.head_layout, spec.hidden_size, weights)
    stream.start()
    if paths is None:
        # Each kind of device has its own generator, and each stage starts it afresh.
        stages = f" in {settings.pp} stages" if settings.pp > 1 else ""
        return model, f"random on {weights.device.type}{stages}".encode(), stream.num_host_bytes
    if unused := agreement.unused_by_all(world, weights.unused()):
        logger.warning(
            "warning: config.json has no use for %d of the checkpoint's tensors, "
            "so answers may be wrong: %s",
            len(unused),
            ", ".join(unused[:_MAX_NAMES_LOGGED]),
        )
    return model, digest.result(), stream.num_host_bytes


def _make_runner(
    settings: WorkerSettings,
    spec: ModelSpec,
    model: Model,
    method: Method,
    processors: Processors,
    dtype: torch.dtype,
    world: World,
) -> Runner:
    device = world.device
    make = partial(build_runner, spec, model, method, processors, dtype, world)
    modules = agreement.all_modules(world, [target.whole() for target in Targets(model).modules])
    if device.type == "cuda":
        logger.info("compiling kernels and measuring the largest step")
    runner = make(choose_limits(settings, spec, modules, method.kv, dtype, world, make))
    check_room_for_images(spec.describe().images, runner.limits)
    if device.type != "cuda":
        return runner
    runner.warm_up()
    if settings.cuda_graphs:
        logger.info("capturing CUDA graphs")
        logger.info("captured %d step shapes", runner.capture_graphs())
    run_first_steps(runner, spec.vocab_size)
    _report_late_compiles()
    return runner


def _report_late_compiles() -> None:
    import triton

    def report(**details: object) -> None:
        logger.warning("a kernel was compiled after start-up, stalling steps: %s", details["repr"])

    triton.knobs.runtime.jit_post_compile_hook = report
