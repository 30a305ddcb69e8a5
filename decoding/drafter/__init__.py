"""The drafter's side of the core: its trees of guesses, and which of their nodes to expand."""
