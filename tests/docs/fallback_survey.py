"""Serves a tiny random checkpoint of every generating type in transformers, for docs/models.md.

`make models-survey` rewrites the page's lists, and fails if any answer is wrong. With types as
arguments, it only prints their results.
"""

import re
import sys
import tempfile
import textwrap
import warnings
from collections import defaultdict

import transformers
from transformers import AutoConfig
from transformers.models.auto import modeling_auto

from gpu_worker.loading.config import Config
from gpu_worker.models.registry import families, read_spec
from octavo_api.runtime.process import StartupError
from tests.docs.models_table import PAGE
from tests.support import causal_types

CAUSAL = [*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
MULTIMODAL = [
    it
    for it in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    if it not in [*CAUSAL, *families()]
]
_LISTS = re.compile(r"^With transformers [\d.]+, .*?(?=^## )", re.MULTILINE | re.DOTALL)


def try_type(model_type):
    """Returns "served", "refused", "unchecked" or "wrong", and the details."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            try:
                model = causal_types.tiny_causal_model(model_type)
                model.save_pretrained(folder)
            except Exception as error:
                # With no tiny model, only a refusal of the default config can be shown.
                read_spec(Config(_default_config(model_type)))
                return "unchecked", repr(error)
            engine = causal_types.start(folder)
    except StartupError as error:
        return "refused", str(error)
    error = causal_types.worst_error(model, engine)
    return "served" if error < 1e-3 else "wrong", f"{error:.0e}"


def _default_config(model_type):
    try:
        return AutoConfig.for_model(model_type).to_dict()
    except Exception:
        return {"model_type": model_type}


def _paragraph(lead, types):
    names = ", ".join(f"`{it}`" for it in sorted(types))
    wrapped = textwrap.fill(f"{lead}: {names}.", 100, break_on_hyphens=False)
    return f"{wrapped}\n\n" if types else ""


def main(chosen):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    causal, multimodal = defaultdict(list), defaultdict(list)
    for model_type in chosen or CAUSAL + MULTIMODAL:
        try:
            outcome, details = try_type(model_type)
        except Exception as error:
            outcome, details = "wrong", repr(error)
        print(model_type, outcome, repr(details[:300]), flush=True)
        (causal if model_type in CAUSAL else multimodal)[outcome].append(model_type)
    if wrong := causal["wrong"] + multimodal["wrong"]:
        sys.exit(f"wrong or failed: {' '.join(wrong)}")
    if chosen:
        return
    version = ".".join(transformers.__version__.split(".")[:2])
    lists = (
        f"With transformers {version}, {len(causal['served'])} of its {len(CAUSAL)} causal types "
        "are served, by a file of ours or the fallback.\n\n"
        + _paragraph("**Served**", causal["served"])
        + _paragraph("**Refused**", causal["refused"])
        + _paragraph("**Accepted, with no tiny checkpoint to compare**", causal["unchecked"])
        + _paragraph("**Other multimodal types whose text is served**", multimodal["served"])
    )
    PAGE.write_text(_LISTS.sub(lambda _: lists, PAGE.read_text(), count=1))


if __name__ == "__main__":
    main(sys.argv[1:])
