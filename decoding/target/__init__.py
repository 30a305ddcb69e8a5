"""The target's side of the core: which requests run, and what goes into each pass."""
