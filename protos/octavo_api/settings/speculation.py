"""The settings of speculative decoding."""

from dataclasses import dataclass

from octavo_api.settings.setting import setting
from octavo_api.wire.limits import MAX_DRAFT_TOKENS

_SIZE = (1, MAX_DRAFT_TOKENS)


@dataclass(frozen=True)
class SpeculationSettings:
    """How a worker drafts. It verifies a caller's own drafts whatever these say."""

    speculation: str = setting(
        "auto",
        "How tokens are drafted: auto, off, suffix, mtp, ngram, draft-model, lookahead, medusa or "
        "eagle. auto uses what the model allows, and is off with --random-weights.",
        pattern="auto|off|suffix|mtp|ngram|draft-model|lookahead|medusa|eagle",
    )
    draft_model: str | None = setting(
        None, "Hugging Face id or folder of the draft model, Medusa heads or EAGLE head."
    )
    max_draft_tokens: int | None = setting(
        None,
        "Most drafts for a sequence in a step. Default: 31 from the suffix drafter, 3 from an "
        "MTP layer, 4 in another chain, 31 in a dynamic tree, and all of any other tree.",
        range=_SIZE,
    )
    lookahead_window_size: int | None = setting(
        None, "N-grams that lookahead guesses side by side. Default: 4.", range=_SIZE
    )
    lookahead_ngram_size: int | None = setting(None, "Their length. Default: 3.", range=_SIZE)
    lookahead_verification_set_size: int | None = setting(
        None, "N-grams that it verifies in a step. Default: 4.", range=(0, MAX_DRAFT_TOKENS)
    )
    medusa_choices: str | None = setting(
        None,
        "Medusa's tree, as paths of ranks such as [[0],[0,0],[1]]. Default: 31 likely paths.",
        is_json=True,
    )
    eagle_choices: str | None = setting(None, "EAGLE's static tree, likewise.", is_json=True)
    eagle_dynamic_tree: bool = setting(False, "Grow EAGLE's tree where it is most confident.")
    eagle_dynamic_tree_max_top_k: int | None = setting(
        None,
        "Nodes that a level of that tree extends, and their children. Default: 4.",
        range=_SIZE,
    )
    eagle_dynamic_tree_depth: int | None = setting(
        None, "Most levels of that tree. Default: 5.", range=(1, 16)
    )
