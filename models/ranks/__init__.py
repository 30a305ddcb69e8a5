"""Tensor parallelism: one target, divided among several processes that run every pass together."""
