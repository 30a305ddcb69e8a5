"""The target and drafter actors: thin loops around the core and a model."""
