"""One version of an adapter."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from octavo_api.adapter_format import GenerationSettings


@dataclass(frozen=True, slots=True)
class Adapter:
    """An adapter that fits the served model. Its file is kept until the library releases it."""

    digest: str
    path: Path
    num_bytes: int
    max_rank: int
    num_pages: int
    # The Jinja source of each chat template that was saved with the adapter, by name. "default"
    # is the unnamed one. If there is none, the base model's template applies.
    chat_templates: Mapping[str, str] = field(default_factory=dict, hash=False, repr=False)
    # What the adapter's own tokenizer sets the templates' variables to, such as `eos_token`.
    # These take the place of the base model's values.
    special_tokens: Mapping[str, str] = field(default_factory=dict, hash=False, repr=False)
    generation: GenerationSettings = field(
        default_factory=GenerationSettings, hash=False, repr=False
    )
    vocab_size: int = 0  # The size that its embedding was resized to, or 0 if it was not.
    num_labels: int = 0  # Those of its own classification head, or 0 if it has none.
