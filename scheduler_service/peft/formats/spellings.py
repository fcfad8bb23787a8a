"""From a module's name in a peft file to the served module."""

from collections.abc import Mapping

from octavo_api.v1.worker_pb2 import AdapterModule

WRAPPER = "base_model.model."
# An adapter trained on the bare model lacks the name under which the full model holds it.
_PREFIXES = ("", "model.", "transformer.", "bert.", "roberta.")


def find_module(spelling: str, served: Mapping[str, AdapterModule]) -> AdapterModule | None:
    # Mixtral's MLP had a name of its own until transformers 5.
    name = spelling.replace(".block_sparse_moe.", ".mlp.")
    # And Qwen2-VL's language model had none.
    names = [*(p + name for p in _PREFIXES), name.replace("model.", "model.language_model.", 1)]
    return next((served[it] for it in names if it in served), None)
