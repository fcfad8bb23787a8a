"""Finds an adapter's files in a folder that a trainer saved. The client and the scheduler share it.

Every function raises ValueError, with a message for the user, or OSError.
"""

import tomllib
from pathlib import Path

from octavo_api.settings.text_files import read_text

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
PEFT_PICKLE = "adapter_model.bin"
TRTLLM_CONFIG = "model.lora_config.npy"
TRTLLM_WEIGHTS = "model.lora_weights.npy"
EXPECTED_FILES = (
    f"an adapter is {PEFT_CONFIG} and {PEFT_WEIGHTS}, or {TRTLLM_CONFIG} and {TRTLLM_WEIGHTS}"
)

DEFAULT_TEMPLATE = "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"
TOKENIZER_CONFIG = "tokenizer_config.json"
# Each of these may have a "chat_template" field. The first that does is used.
CONFIGS_WITH_TEMPLATES = ("chat_template.json", "processor_config.json", TOKENIZER_CONFIG)
TOKENIZER = "tokenizer.json"
GENERATION_CONFIG = "generation_config.json"
# Trainers save these beside an adapter's weights.
SIDE_FILES = (DEFAULT_TEMPLATE, *CONFIGS_WITH_TEMPLATES, TOKENIZER, GENERATION_CONFIG)
SIDE_FILE_PATTERNS = (*SIDE_FILES, f"{TEMPLATE_FOLDER}/*.jinja")

OWNERS_FILE = "owners.toml"

MLX_WEIGHTS = ("adapters.safetensors", "adapters.npz")
MLX_CONFIG_FIELD = "lora_parameters"
MLX_PROBLEM = (
    "this is an MLX adapter, whose tensors and scale differ from peft's. "
    "Convert it to peft's format, or fuse it into the model with mlx_lm.fuse"
)

_WEIGHT_FILE_SETS = (
    (PEFT_CONFIG, PEFT_WEIGHTS),
    (PEFT_CONFIG, PEFT_PICKLE),
    (TRTLLM_CONFIG, TRTLLM_WEIGHTS),
)
_MAX_LISTED_SUBFOLDERS = 5


def find_files(folder: Path) -> dict[str, Path]:
    """Returns the weights, their config and any side files, by their paths inside `folder`."""
    for names in _WEIGHT_FILE_SETS:
        paths = [folder / name for name in names]
        if all(path.is_file() for path in paths):
            for pattern in SIDE_FILE_PATTERNS:
                paths += sorted(folder.glob(pattern))
            # macOS leaves a "._NAME" beside each file on a foreign disk or in an archive.
            paths = [path for path in paths if not path.name.startswith("._")]
            for path in paths:
                # An unreadable file is reported now, before it can be blamed on the store's disk.
                path.open("rb").close()
            return {path.relative_to(folder).as_posix(): path for path in paths}
    raise ValueError(_describe_other_contents(folder))


def read_owners(folder: Path) -> tuple[str, ...] | None:
    """Returns the tenants that the folder states: none if it is public, None if it does not say."""
    path = folder / OWNERS_FILE
    return read_owners_file(path, str(path)) if path.exists() or path.is_symlink() else None


def read_owners_file(path: Path, label: str) -> tuple[str, ...]:
    """Returns the tenants that an owners.toml states. Errors call the file `label`."""
    try:
        fields = tomllib.loads(read_text(path))
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{label} is not valid TOML: {error}") from None
    is_public, tenants = fields.pop("public", False), fields.pop("tenants", [])
    tenants = tenants if isinstance(tenants, list) else [tenants]
    is_one_choice = is_public is (not tenants)
    if fields or not is_one_choice or not all(isinstance(tenant, str) for tenant in tenants):
        raise ValueError(
            f'{label} must hold either tenants = ["NAME", ...] or public = true, and nothing else'
        )
    return tuple(tenants)


def _describe_other_contents(folder: Path) -> str:
    config = folder / PEFT_CONFIG
    has_mlx_config = config.is_file() and f'"{MLX_CONFIG_FIELD}"' in read_text(config)
    if has_mlx_config or any((folder / name).exists() for name in MLX_WEIGHTS):
        return f"{folder}: {MLX_PROBLEM}"
    # Sorting by length first puts checkpoint-1000 after checkpoint-500.
    found = (path.parent.name for path in folder.glob(f"*/{PEFT_CONFIG}"))
    if names := sorted(found, key=lambda name: (len(name), name)):
        is_run = all(name.startswith("checkpoint-") for name in names)
        kind = "a training run's checkpoints" if is_run else "adapters in subfolders"
        listed = ["..."] * (len(names) > _MAX_LISTED_SUBFOLDERS) + names[-_MAX_LISTED_SUBFOLDERS:]
        return (
            f"{folder} holds {kind} ({', '.join(listed)}), and no adapter of its own. "
            f"Give one of them, such as {folder / names[-1]}"
        )
    for present, missing in (_WEIGHT_FILE_SETS[0], _WEIGHT_FILE_SETS[-1]):
        if (folder / present).exists():
            return f"{folder} has {present}, but {missing} is missing"
    if (folder / "config.json").exists():
        return f"{folder} holds a whole model, which `octavo serve` takes; {EXPECTED_FILES}"
    return f"{folder} has neither {PEFT_CONFIG} nor {TRTLLM_CONFIG}"
