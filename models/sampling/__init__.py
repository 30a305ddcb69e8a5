"""From logits to tokens: the keyed noise, the sampler, and how the target judges a drafter's proposals."""
