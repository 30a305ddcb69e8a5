"""Readers of quantised checkpoints. Each gives `QuantizedMatrix` values with the file's own codes and scales."""
