"""Reads how a model's hidden states become an embedding or scores.

The rules are those of transformers for a classification head, and those of sentence-transformers
for a folder's modules, prompts and limits.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from gpu_worker.loading.config import Config
from gpu_worker.loading.files import ModelFiles, content_digest
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings
from octavo_api.v1 import pooling_pb2 as pb
from octavo_api.wire.scoring import default_activation, numbered_labels

TANH, IDENTITY = "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"
# The keys are the flags of older config files, in the order in which their vectors are joined.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_SCORE_ACTIVATIONS = {
    "Identity": pb.SCORE_ACTIVATION_UNSPECIFIED,
    "Sigmoid": pb.SCORE_ACTIVATION_SIGMOID,
    "Softmax": pb.SCORE_ACTIVATION_SOFTMAX,
    "Tanh": pb.SCORE_ACTIVATION_TANH,
}
_CLASSIFIER = "ForSequenceClassification"
# A class's name is its family's, followed by this.
_TASK = re.compile(r"(Text)?(For[A-Z]\w*|(LMHead)?Model)$")


class Dense(NamedTuple):
    path: Path
    shape: tuple[int, int]
    has_bias: bool
    activation: str


class HeadLayer(NamedTuple):
    """A linear layer or a LayerNorm of a classification head."""

    name: str
    has_bias: bool = True
    activation: str = ""  # This follows the layer. It is "tanh" or one of ACTIVATIONS.
    norm_eps: float = 0.0  # Only a LayerNorm has one.


class HeadLayout(NamedTuple):
    """A family's classification head. The last layer has an output for each label."""

    mode: str
    layers: tuple[HeadLayer, ...]


CAUSAL_HEAD = HeadLayout("lasttoken", (HeadLayer("score", has_bias=False),))


@dataclass(frozen=True)
class PoolingPlan:
    config: pb.PoolingConfig
    modes: tuple[str, ...]  # An embedding joins a vector for each of these.
    stages: tuple[Dense | None, ...]  # They follow the pooling, and None normalises.
    # The score is the first one's logit, less the second's if there is one.
    label_token_ids: tuple[int, ...]
    lowercases: bool

    @property
    def has_head(self) -> bool:
        """Whether the checkpoint has a classification head of its own."""
        return bool(self.config.labels) and not self.label_token_ids

    def digest(self) -> bytes:
        """Covers the layers that come from files other than the model's own."""
        if not self.modes:
            return repr(self.label_token_ids).encode() if self.label_token_ids else b""
        steps = [self.modes, *(it and it.activation for it in self.stages)]
        return repr(steps).encode() + content_digest([it.path for it in self.stages if it])


class PoolingFolder:
    """The files of a model that say how it pools."""

    def __init__(self, files: ModelFiles, config: Config) -> None:
        self._files, self._config = files, config
        listed = [Config(it, file="modules.json") for it in files.read_json_list("modules.json")]
        self._modules = [(it.get("type", str).rpartition(".")[2], it) for it in listed]
        self._kinds = [kind for kind, _ in self._modules]
        if listed and (self._kinds[0] != "Transformer" or listed[0].values.get("path")):
            raise StartupError(f"modules.json must start with the model itself, not {self._kinds}")
        self.declared = next(iter(config.names("architectures") or ()), "")

    @property
    def is_headless(self) -> bool:
        """Whether the checkpoint was saved to embed or classify, and may lack a language head."""
        name, code = self.declared, self._config.section("auto_map").values.values()
        # An encoder-decoder such as BartModel generates, with its embedding as its head.
        has_head = "For" in name or "Head" in name or self._config.values.get("is_encoder_decoder")
        is_bare = name.endswith("Model") and not has_head
        is_embedder = "Pooling" in self._kinds and name.endswith(("ForCausalLM", "LMHeadModel"))
        is_custom = name in {str(path).rpartition(".")[2] for path in code}
        return is_embedder or (not is_custom and (is_bare or name.endswith(_CLASSIFIER)))

    def backbone_config(self) -> Config:
        """Returns the config as the registry of models needs it.

        A model that generates nothing is loaded as its family's plain class. Its language head is
        tied to the embedding, so that it needs no weights and takes no memory.
        """
        config, tied = self._config, {"tie_word_embeddings": True}
        if not self.is_headless:
            return config
        if text := config.section("text_config").values:
            config = config.with_values({"text_config": {**text, **tied}})
        return config.with_values({"architectures": None, **tied})

    def check_backbone(self, architecture: str) -> None:
        """Refuses a headless model that may not compute what its family's plain class does.

        Many embedders are a decoder whose own class makes it attend in both directions.
        """
        declared, family = (_TASK.sub("", it).lower() for it in (self.declared, architecture))
        if not declared.endswith(family):
            self._config.refuse("architectures", "transformers has no such class of this type")
        code = self._config.section("auto_map")
        is_encoder = architecture.lower() == f"{family}model"
        if "AutoModel" in code.values and not is_encoder:
            code.refuse("AutoModel", "its layers are code of its own, which is never run")

    def plan(self, hidden_size: int, is_causal: bool, settings: WorkerSettings) -> PoolingPlan:
        config = pb.PoolingConfig(is_pooling_only=self.is_headless or not is_causal)
        lowercases = self._read_inputs(config)
        if lowercases and is_causal:
            self._read("sentence_bert_config.json").forbid("do_lower_case")
        modes, stages = self._read_embedding(config, hidden_size, settings.pooling)
        label_ids = self._read_label_tokens(settings.label_tokens)
        if label_ids and config.is_pooling_only:
            raise StartupError(f"label tokens need a language head, and {self.declared} has none")
        if label_ids:
            config.has_label_tokens = True
            config.labels.extend(numbered_labels(1))
        elif self.declared.endswith(_CLASSIFIER) and "Pooling" not in self._kinds:
            config.labels.extend(_read_labels(self._config))
        if config.labels:
            config.activation = self._read_activation(len(config.labels))
        if is_causal:
            config.reads_every_token = modes not in ((), ("lasttoken",))
            text = self._config.section("text_config").values or self._config.values
            if type(pad_id := text.get("pad_token_id")) is int and pad_id >= 0:
                config.pad_token_id = pad_id
        return PoolingPlan(config, modes, stages, label_ids, lowercases)

    def _read(self, name: str) -> Config:
        """Reads a module's config, which must exist, or an optional file of the folder."""
        is_required = name.endswith("/config.json")
        if not (self._modules or name == "tokenizer_config.json"):
            return Config({}, file=name)
        return Config(self._files.read_json(name, is_required=is_required), file=name)

    def _read_inputs(self, config: pb.PoolingConfig) -> bool:
        """Adds the folder's prompts and limit. Returns whether it puts text in lower case."""
        shared = self._read("config_sentence_transformers.json")
        prompts = shared.section("prompts")
        config.prompts.update({name: prompts.optional(name, str) or "" for name in prompts.values})
        config.default_prompt_name = (
            shared.require("default_prompt_name", None, *prompts.values) or ""
        )
        own = self._read("sentence_bert_config.json")
        own.forbid("query_length", "document_length", "query_expansion")
        config.uses_chat_template = "message" in own.section("modality_config").values
        processing = own.section("processing_kwargs")
        processing.forbid("text", "common")
        variables = dict(processing.section("chat_template").values)
        config.adds_generation_prompt = bool(variables.pop("add_generation_prompt", False))
        config.template_variables = json.dumps(variables) if variables else ""
        config.max_tokens = own.optional("max_seq_length", int) or 0
        if not config.max_tokens and (self._modules or self.declared.endswith(_CLASSIFIER)):
            # Newer folders keep the limit with the tokenizer, where a huge number stands for none.
            kept = self._read("tokenizer_config.json").values.get("model_max_length")
            config.max_tokens = kept if type(kept) is int and 0 < kept < 1 << 31 else 0
        return own.get("do_lower_case", bool, False)

    def _read_embedding(
        self, config: pb.PoolingConfig, hidden_size: int, asked_mode: str
    ) -> tuple[tuple[str, ...], tuple[Dense | None, ...]]:
        """Sets the size of an embedding, and returns the modes and the stages that make it."""
        if self._kinds[1:] in ([], ["LogitScore"]):
            # sentence-transformers takes the mean of a model that has no modules and no head.
            is_plain = config.is_pooling_only and not self.declared.endswith(_CLASSIFIER)
            mode = ("mean" if is_plain else "") if asked_mode == "auto" else asked_mode
            config.embedding_size = hidden_size if mode else 0
            return (mode,) if mode else (), ()
        if self._kinds[1] != "Pooling":
            self._modules[1][1].refuse("type", "after the model, supported: Pooling, LogitScore")
        if asked_mode != "auto":
            raise StartupError("--pooling is for a model whose modules.json lists no Pooling")
        pooling = self._read(f"{self._modules[1][1].get('path', str)}/config.json")
        modes = _read_modes(pooling)
        # The last token is the same with the prompt or without it.
        includes_prompt = pooling.get("include_prompt", bool, True) or modes == ("lasttoken",)
        config.excludes_prompt = not includes_prompt
        size, stages = len(modes) * hidden_size, list[Dense | None]()
        for kind, module in self._modules[2:]:
            if kind == "Normalize":
                stages.append(None)
            elif kind == "Dense":
                stages.append(dense := self._read_dense(module.get("path", str), size))
                size = dense.shape[0]
            else:
                module.refuse("type", "after Pooling, supported: Dense, Normalize")
        shared = self._read("config_sentence_transformers.json")
        shared.require("model_type", "SentenceTransformer")
        config.embedding_size = min(size, shared.get("truncate_dim", int, size))
        return modes, tuple(stages)

    def _read_dense(self, folder: str, num_inputs: int) -> Dense:
        config = self._read(f"{folder}/config.json")
        config.require("in_features", num_inputs)
        config.forbid("use_residual")
        for key in ("module_input_name", "module_output_name"):
            config.require(key, "sentence_embedding")
        names = [f"{folder}/{name}" for name in ("model.safetensors", "pytorch_model.bin")]
        if not (path := self._files.first_of(names)):
            raise StartupError(f"modules.json lists {folder}, which has no model.safetensors")
        activation = config.require("activation_function", TANH, IDENTITY)
        shape = (config.get("out_features", int), num_inputs)
        return Dense(path, shape, config.get("bias", bool, True), activation)

    def _read_label_tokens(self, asked: tuple[str, ...]) -> tuple[int, ...]:
        if asked:
            if len(asked) > 2 or not (path := self._files.first_of(["tokenizer.json"])):
                raise StartupError("--label-tokens takes one or two tokens of a tokenizer.json")
            vocabulary = Tokenizer.from_file(str(path)).get_vocab()
            if missing := [token for token in asked if token not in vocabulary]:
                raise StartupError(f"--label-tokens: the vocabulary has no token {missing[0]!r}")
            return tuple(vocabulary[token] for token in asked)
        if "LogitScore" not in self._kinds:
            return ()
        own = self._read(f"{self._modules[1][1].get('path', str)}/config.json")
        has_false = own.values.get("false_token_id") is not None
        keys = ("true_token_id", "false_token_id")[: 1 + has_false]
        for key in keys:
            if type(own.values.get(key)) is not int or own.values[key] < 0:
                own.refuse(key, "expected a token id")
        return tuple(own.values[key] for key in keys)

    def _read_activation(self, num_labels: int) -> pb.ScoreActivation.ValueType:
        """A cross-encoder names its activation, in a place that depends on its release."""
        for config, key in (
            (self._read("config_sentence_transformers.json"), "activation_fn"),
            (self._config.section("sentence_transformers"), "activation_fn"),
            (self._config, "sbert_ce_default_activation_function"),
        ):
            if path := config.optional(key, str):
                name = path.rpartition(".")[2]
                if not path.startswith("torch.") or name not in _SCORE_ACTIVATIONS:
                    config.refuse(key, f"supported: torch's {', '.join(_SCORE_ACTIVATIONS)}")
                return _SCORE_ACTIVATIONS[name]
        by_problem = {
            "regression": pb.SCORE_ACTIVATION_UNSPECIFIED,
            "multi_label_classification": pb.SCORE_ACTIVATION_SIGMOID,
        }
        problem = self._config.optional("problem_type", str) or ""
        return by_problem.get(problem, default_activation(num_labels))


def _read_labels(config: Config) -> list[str]:
    names = config.section("id2label").values
    if not names:
        return numbered_labels(config.get("num_labels", int, 2))
    if set(names) != set(map(str, range(len(names)))):
        config.refuse("id2label", "its keys must count up from 0")
    return [str(names[str(index)]) for index in range(len(names))]


def _read_modes(config: Config) -> tuple[str, ...]:
    named = config.values.get("pooling_mode")
    flagged = [mode for flag, mode in _MODES.items() if config.values.get(f"pooling_mode_{flag}")]
    modes = [named] if isinstance(named, str) else config.names("pooling_mode") or flagged
    if not modes or not set(modes) <= set(_MODES.values()):
        config.refuse("pooling_mode", f"supported: {', '.join(_MODES.values())}")
    return tuple(modes)
