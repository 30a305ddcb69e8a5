"""A model's weights, read lazily from its files."""
