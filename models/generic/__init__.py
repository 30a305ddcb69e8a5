"""Decoders with no family of ours: transformers' own layers around a paged KV cache. See docs/other-models.md."""
