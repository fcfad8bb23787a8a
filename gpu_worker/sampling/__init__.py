"""From logits to tokens: logits processors, the sampler and a step's results."""
