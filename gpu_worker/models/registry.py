"""The architectures that can be served."""

from collections.abc import Callable
from functools import partial

from gpu_worker.loading.config import Config
from gpu_worker.models import gemma, gpt2, llama
from gpu_worker.models.base import ModelSpec

# By model type: the class that transformers generates with, and the config's reader.
_FAMILIES: dict[str, tuple[str, Callable[[Config], ModelSpec]]] = {
    "gemma2": ("Gemma2ForCausalLM", partial(gemma.read_spec, version=2)),
    "gemma3_text": ("Gemma3ForCausalLM", partial(gemma.read_spec, version=3)),
    "gpt2": ("GPT2LMHeadModel", gpt2.read_spec),
    "llama": ("LlamaForCausalLM", partial(llama.read_spec, family="llama")),
    "mistral": ("MistralForCausalLM", partial(llama.read_spec, family="mistral")),
    "qwen2": ("Qwen2ForCausalLM", partial(llama.read_spec, family="qwen2")),
    "qwen3": ("Qwen3ForCausalLM", partial(llama.read_spec, family="qwen3")),
}


def read_spec(config: Config) -> tuple[str, ModelSpec]:
    """The architecture's name and its checked config."""
    supported = [architecture for architecture, _ in _FAMILIES.values()]
    declared = config.names("architectures")
    if declared and not any(name in declared for name in supported):
        config.refuse("architectures", f"supported: {', '.join(supported)}")
    config.get("model_type", str)
    architecture, read = _FAMILIES[config.require("model_type", *_FAMILIES)]
    if declared and architecture not in declared:
        config.refuse("architectures", f"its model_type calls for {architecture}")
    config.require("is_causal", True)
    return architecture, read(config)
