"""Generates the table of architectures in docs/models.md. `make models-table` rewrites it."""

import re
from pathlib import Path

from transformers import AutoConfig

from gpu_worker.loading.config import Config
from gpu_worker.models.features import Feature
from gpu_worker.models.registry import families

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/models.md"
# Each is a published model, and the test that compares its answers with transformers'.
PUBLISHED = {
    "llama": ("HuggingFaceTB/SmolLM2-135M-Instruct", "integration/models/test_parity.py"),
    "gpt2": ("openai-community/gpt2", "integration/models/test_parity.py"),
    "idefics3": ("HuggingFaceTB/SmolVLM-256M-Instruct", "integration/models/test_multimodal.py"),
    "t5": ("google-t5/t5-small", "integration/models/test_t5.py"),
    "whisper": ("openai/whisper-tiny", "octavo/gateway/test_speech.py"),
    "bert": ("sentence-transformers/all-MiniLM-L6-v2", "gpu_worker/models/test_encoder_only.py"),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "gpu_worker/models/test_pooling.py",
    ),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", "gpu_worker/models/test_pooling.py"),
}
_COLUMNS = {
    "TP": Feature.TENSOR_PARALLELISM,
    "PP": Feature.PIPELINE_PARALLELISM,
    "Quantised KV": Feature.QUANTIZED_KV,
    "Windows": Feature.WINDOWS,
    "Weight streaming": Feature.WEIGHT_STREAMING,
    "KV offloading": Feature.KV_OFFLOADING,
    "Cascade attention": Feature.CASCADE_ATTENTION,
    "Speculative decoding": Feature.SPECULATION,
}
# For these, transformers' defaults make no model.
_MENDS = {
    "idefics3": {"image_token_id": 5, "scale_factor": 1},
    "smolvlm": {"image_token_id": 5, "scale_factor": 1},
    "qwen2_vl": {"vision_config": {"hidden_size": 8192}},
    "qwen2_5_vl": {"vision_config": {"out_hidden_size": 8192}},
    "qwen3_vl": {"vision_config": {"out_hidden_size": 4096}},
    "qwen3_vl_moe": {"vision_config": {"out_hidden_size": 2048}},
    "qwen3_5": {"vision_config": {"out_hidden_size": 4096}},
    "qwen3_5_moe": {"vision_config": {"out_hidden_size": 2048}},
    "gemma3": {"mm_tokens_per_image": 49},
    "gemma4": {"vision_config": {}},
    "deepseek_v2": {"num_experts_per_tok": 6},
}
_TABLE = re.compile(r"^\| `model_type` \|.*?\n(?=\n)", re.MULTILINE | re.DOTALL)


def _row(model_type):
    values = AutoConfig.for_model(model_type, **_MENDS.get(model_type, {})).to_dict()
    spec = families()[model_type].read_spec(Config(values))
    cells = {"Images": spec.describe().HasField("images")}
    cells |= {name: spec.supports(feature) for name, feature in _COLUMNS.items()}
    row = {"`model_type`": f"`{model_type}`"} | {name: "yes" * it for name, it in cells.items()}
    if spec.supports(Feature.SPECULATION) and not spec.supports(Feature.DRAFT_TREES):
        row["Speculative decoding"] = "chains"
    name, test = PUBLISHED.get(model_type, ("", ""))
    row["Published weights"] = name and f"[{name.partition('/')[2]}](../tests/{test})"
    return row


def current_page():
    """Returns docs/models.md with the table that the code gives."""
    rows = [_row(model_type) for model_type in families()]
    header, *lines = (f"| {' | '.join(it)} |\n" for it in (rows[0], *map(dict.values, rows)))
    table = header + "|---" * len(rows[0]) + "|\n" + "".join(lines).replace("|  ", "| ")
    page, count = _TABLE.subn(lambda _: table, PAGE.read_text(), count=1)
    assert count, "docs/models.md has no table of architectures"
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page())
