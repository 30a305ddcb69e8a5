"""What a model's config says, and whether that can be served. Nothing here needs the weights."""
