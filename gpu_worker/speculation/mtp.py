"""Drafts a chain with the checkpoint's own layer for multi-token prediction (MTP).

The layer is applied again to its own output for each further draft. It borrows the model's
embedding and head, of which some checkpoints store a second copy.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gpu_worker.distributed.shard import Shard
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.linear import Linear
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.models import deepseek, glm, qwen3_5
from gpu_worker.models.base import Model, ModelSpec
from gpu_worker.models.decoder import CachingAttention
from gpu_worker.models.prediction import PredictionLayer
from gpu_worker.speculation.draft_model import sample_drafts
from gpu_worker.speculation.drafter import DraftContext, Method
from gpu_worker.speculation.layer_drafter import DraftLayer, LayerDrafter
from octavo_api.runtime.process import StartupError
from octavo_api.v1.speculation_pb2 import SpeculationInfo

DEFAULT_MTP_DRAFTS = 3
# These are by model type, so they also serve a model that runs through transformers' module.
_LOADERS: dict[str, Callable[[Config, Weights, Shard], PredictionLayer]] = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32"), deepseek.load_prediction_layer),
    **dict.fromkeys(qwen3_5.FAMILIES, qwen3_5.load_prediction_layer),
    "glm4_moe": glm.load_prediction_layer,
}


class MtpLayer(DraftLayer):
    is_in_blocks = False

    def __init__(self, parts: PredictionLayer, model: Model) -> None:
        spec = parts.spec
        alone = replace(
            spec,
            layer_kv_heads=spec.layer_kv_heads[:1],
            layer_windows=(0,),
            layer_ropes=spec.layer_ropes[:1],
        )
        super().__init__(alone, model)
        self._parts = parts

    def linears(self) -> list[Linear]:
        layer = self._parts.layer
        return [self._parts.mix, *layer.attention.linears(), layer.output, *layer.mlp.linears()]

    def write_kv(self, embeddings: Tensor, features: Tensor, step: ForwardStep) -> None:
        attention = self._parts.layer.attention
        assert isinstance(attention, CachingAttention)
        attention.write_kv(self._mixed(embeddings, features)[0], step)

    def __call__(
        self, embeddings: Tensor, features: Tensor, step: ForwardStep
    ) -> tuple[Tensor, Tensor]:
        layer, (x, residual) = self._parts.layer, self._mixed(embeddings, features)
        x = layer.output(layer.attention(x, step), None)
        x, residual = layer.mlp_norm.add(x, residual, None)
        x, _ = self._parts.output_norm.add(layer.mlp(x, step, False), residual, None)
        return x, x

    def _mixed(self, embeddings: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the attention's input, and the residual."""
        parts = self._parts
        pair = (
            parts.embedding_norm.add(embeddings, None, None)[0],
            parts.hidden_norm.add(features, None, None)[0],
        )
        return parts.layer.attention_norm.add(parts.mix(torch.cat(pair, 1), None), None, None)


class MtpDrafter(LayerDrafter):
    def __init__(self, context: DraftContext, layer: DraftLayer, depth: int) -> None:
        self.stages = range(depth)
        super().__init__(context, layer, [[node] for node in self.stages], has_trees=False)
        self._parents = context.indices([0, *self.stages]).int()
        self._pass.trees.parents[:, : depth + 1] = self._parents

    def stages_for(self, count: int) -> range:
        return range(count)

    def run_stage(self, stage: int, slots: Tensor, counts: Tensor) -> None:
        if not stage:
            self._context.tables.trees.parents[slots, : len(self._parents)] = self._parents
        picks = sample_drafts(self._context, self._extend(stage, slots), slots, stage)
        self._pass.trees.token_ids[slots, stage + 1] = picks


def has_mtp_loader(config: Config) -> bool:
    return config.values.get("model_type") in _LOADERS


def mtp_method(
    spec: ModelSpec,
    model: Model,
    config: Config,
    open_weights: Callable[[], Weights],
    max_drafts: int | None,
) -> Method:
    """Raise StartupError if the checkpoint has no MTP layer that can be loaded."""
    model_type = config.get("model_type", str, "")
    if not has_mtp_loader(config):
        raise StartupError(f"no MTP layer is known for model type {model_type}")
    layer = MtpLayer(_LOADERS[model_type](config, open_weights(), model.shard), model)
    depth = min(max_drafts or DEFAULT_MTP_DRAFTS, spec.max_drafts)
    return Method(
        SpeculationInfo(method="mtp", max_draft_tokens=depth),
        partial(MtpDrafter, layer=layer, depth=depth),
        draft_cost=layer.pass_cost(model),
        kv=layer.kv(model),
    )
