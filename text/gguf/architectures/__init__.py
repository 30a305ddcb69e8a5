"""For each GGUF architecture, a function from its keys to the settings of the family that computes it."""
