"""The rules of a lookahead decoding config, which settings and requests both follow."""

from octavo_api.v1.speculation_pb2 import LookaheadConfig


def num_lookahead_drafts(config: LookaheadConfig) -> int:
    """Counts the tokens of the window and the candidates, except the sequence's newest token."""
    num_columns = config.window_size + config.verification_set_size
    return max(num_columns * (config.ngram_size - 1) - 1, 0)


def lookahead_problem(config: LookaheadConfig, limit: LookaheadConfig) -> str:
    """Returns what is wrong with the config, or an empty string if it is within the limit."""
    for name, least in (("window_size", 1), ("ngram_size", 1), ("verification_set_size", 0)):
        value, most = getattr(config, name), getattr(limit, name)
        if not least <= value <= most:
            return f"{name} must be from {least} to {most}, not {value}"
    if config.ngram_size == 1 and (config.window_size, config.verification_set_size) != (1, 0):
        return "an ngram_size of 1 needs a window_size of 1 and a verification_set_size of 0"
    return ""
