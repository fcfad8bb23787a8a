"""The spec and the model of a type that is served through transformers' module."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.adaptable import Adapt
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.embedding import Embedding
from gpu_worker.layers.linear import Linear
from gpu_worker.layers.norm import Norm
from gpu_worker.loading.config import Config
from gpu_worker.loading.pooling_plan import PoolingFolder
from gpu_worker.loading.weights import HEAD, Weights
from gpu_worker.models.base import CacheSpec, Family, Model, ModelSpec
from gpu_worker.models.fallback.check import StandInLoader, check
from gpu_worker.models.fallback.graph import UnsupportedError, ordered
from gpu_worker.models.fallback.names import Renamer
from gpu_worker.models.fallback.operations import Loader, Matmul, Mlp
from gpu_worker.models.fallback.plan import Plan
from gpu_worker.models.fallback.skeleton import Skeleton, build_skeleton
from gpu_worker.models.fallback.text_half import as_text_half
from gpu_worker.models.fallback.tracing import trace
from gpu_worker.models.features import Part
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TracedSpec(ModelSpec):
    """Each call of attention counts as a layer, so a module that loops has more than its config."""

    skeleton: Skeleton
    plan: Plan
    can_pool: bool  # It is false if the model transforms its hidden states before the head.

    @property
    def layer_caches(self) -> tuple[CacheSpec, ...]:
        sizes = (it.head_dim for it in self.plan.layers)
        return tuple(map(CacheSpec, self.layer_windows, self.layer_kv_heads, sizes))

    @property
    def parts(self) -> set[Part]:
        return super().parts | {Part.TRACED_GRAPH}

    def split_sizes(self) -> dict[str, int]:
        return {"attention heads": self.num_heads} | {
            f"inputs of {it.parts[0][0]}": it.num_inputs for it in _row_parallel(self.plan)
        }

    def with_pooling(self, folder: PoolingFolder, settings: WorkerSettings) -> Self:
        if self.can_pool:
            return super().with_pooling(folder, settings)
        if folder.is_headless or settings.pooling != "auto" or settings.label_tokens:
            raise StartupError(
                f"{type(self.skeleton.module).__name__} can only generate: it transforms its "
                "hidden states before its head, so they cannot be pooled"
            )
        return self

    def from_other_files(self) -> bytes:
        # Our own model, or another version's, may lay out the same keys differently.
        return super().from_other_files() + f"transformers {transformers.__version__}".encode()

    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model:
        return TracedModel(self, weights, shard)


def read_traced_spec(
    config: Config, architecture: str, families: Mapping[str, Family]
) -> ModelSpec:
    """Trace and check transformers' class of this name, or raise StartupError with the reason.

    A multimodal model's language model may be served by one of `families` instead.
    """
    logger.info("tracing %s of transformers %s", architecture, transformers.__version__)
    try:
        # The tracer finds in-place calls by their tensors' versions, which inference mode drops.
        with torch.inference_mode(False), torch.no_grad():
            skeleton = build_skeleton(config, architecture)
            if text := _own_language_model(skeleton, families):
                return as_text_half(skeleton, text)
            traced = trace(skeleton)
            plan = Plan.of(traced, StandInLoader(skeleton), skeleton.max_positions)
            spec = _describe(skeleton, plan, check(skeleton, traced, plan))
    except Exception as error:  # transformers' configs and modules raise errors of every kind.
        reason = error if isinstance(error, UnsupportedError) else f"tracing it raised {error!r}"
        raise StartupError(
            f"{architecture} (model_type {config.values['model_type']}) cannot be served through "
            f"transformers: {str(reason)[:500]}"
        ) from error
    return spec


def _own_language_model(skeleton: Skeleton, families: Mapping[str, Family]) -> ModelSpec | None:
    whole = skeleton.module.config
    text = whole.get_text_config(decoder=True)
    if text is not whole and (family := families.get(text.model_type)):
        with suppress(StartupError):  # Tracing may yet serve what our file refuses.
            spec = family.read_spec(Config(text.to_dict()))
            return spec if spec.parts != {Part.PAGED_KV} else None
    return None


def _row_parallel(plan: Plan) -> list[Matmul]:
    forms = (it.down if isinstance(it, Mlp) else it for it in plan.operations)
    return [it for it in forms if isinstance(it, Matmul) and it.split == "inputs"]


def _describe(skeleton: Skeleton, plan: Plan, can_pool: bool) -> TracedSpec:
    layers, tensors = plan.layers, skeleton.stand_ins
    table, head = (tensors[f"{it}.weight"] for it in (plan.trace.embedding_name, plan.head_name))
    if len({it.num_heads for it in layers}) > 1:
        raise UnsupportedError("its layers have different numbers of attention heads")
    if head.shape[1] != table.shape[1] or len(head) > len(table):
        raise UnsupportedError("its head and its embedding have different shapes")
    return TracedSpec(
        vocab_size=len(head),
        hidden_size=table.shape[1],
        num_heads=layers[0].num_heads,
        head_dim=max(it.head_dim for it in layers),
        mlp_size=max((it.num_inputs for it in _row_parallel(plan)), default=table.shape[1]),
        max_positions=skeleton.max_positions,
        is_tied=head is table,
        layer_kv_heads=tuple(it.num_kv_heads for it in layers),
        layer_windows=tuple(it.window for it in layers),
        layer_ropes=tuple(it.rope for it in layers),
        skeleton=skeleton,
        plan=plan,
        can_pool=can_pool,
    )


class TracedModel(Model):
    def __init__(self, spec: TracedSpec, weights: Weights, shard: Shard) -> None:
        super().__init__(spec, shard)
        plan, loader = spec.plan, Loader(weights, shard)
        _prepare(spec, weights)
        name, scale = plan.trace.embedding_name, plan.trace.embedding_scale
        num_ids = len(spec.skeleton.stand_ins[f"{name}.weight"]) + spec.num_spare_ids
        if spec.num_spare_ids and plan.trace.token_ids in ordered([plan.output]):
            raise StartupError(
                "--adapter-extra-vocab-size cannot be used with a model that looks its tokens up "
                "in more than its embedding"
            )
        if num_ids == spec.vocab_size:
            self._load_embedding(weights, name, scale)
        elif spec.num_spare_ids:
            raise StartupError("--adapter-extra-vocab-size needs a head as large as the embedding")
        else:
            # The further ids stand for images or sounds, so they never come.
            shape = num_ids, spec.hidden_size
            self.embedding = Embedding.load(weights, name, shape, shard, scale)
        self._body, self._tail = plan.load_body(loader), plan.load_tail(loader)
        self._linears, self._norms = loader.linears, loader.norms
        self._load_head(weights, name)
        if plan.head_form.has_bias and hasattr(self, "head"):
            stored = weights.read(f"{HEAD}.bias", spec.vocab_size - spec.num_spare_ids)
            bias = F.pad(stored, (0, spec.num_spare_ids))[self.head.cuts[HEAD].rows[0]].clone()
            self.head.bias = bias if self.head.bias is None else bias + self.head.bias
        # transformers knows what else published files hold, such as masks that were once stored.
        for pattern in spec.skeleton.module._keys_to_ignore_on_load_unexpected or ():
            weights.ignore(*filter(re.compile(pattern).search, weights.unused()))

    def linears(self) -> list[Linear]:
        return self._linears

    def norms(self) -> list[Norm]:
        return self._norms

    def forward(self, step: ForwardStep) -> Tensor:
        return self._body(step.embed(self.embedding), step)

    def logits(self, hidden: Tensor, adapt: Adapt, out: Tensor | None = None) -> Tensor:
        plain = self.head(hidden, adapt, out)
        logits = self._tail(plain)
        return plain if logits.data_ptr() == plain.data_ptr() else plain.copy_(logits)


def _prepare(spec: TracedSpec, weights: Weights) -> None:
    """Name the checkpoint's tensors as the module does, and say which of them are not needed."""
    module, tensors = spec.skeleton.module, spec.skeleton.stand_ins
    renamer = Renamer(module, spec.plan.head_name)
    weights.rename(renamer)
    first_names: dict[int, str] = {}
    for name, tensor in tensors.items():
        own = renamer.for_our_head(name)
        if (first := first_names.setdefault(id(tensor), own)) != own:
            weights.tie(own, first)
            weights.tie(first, own)
    # The parts that text never reaches are vision and audio encoders, and cross-attention.
    weights.ignore(*(f"{it}." for it in spec.plan.trace.idle_modules))
    # So are the vectors that mark parts of an image. Other names may go on with a scale's suffix.
    vectors = (name for name, it in tensors.items() if it.ndim <= 1)
    weights.ignore(*(it for it in vectors if not it.endswith((".weight", "bias"))))
    # Layers for multi-token prediction are numbered after the model's own.
    text = vars(module.config.get_text_config(decoder=True))
    extra = range(text.get("num_nextn_predict_layers") or text.get("num_mtp_layers") or 0)
    for name, part in module.named_modules():
        if isinstance(part, torch.nn.ModuleList) and name.endswith(".layers"):
            weights.ignore(*(f"{name}.{len(part) + it}." for it in extra))
