"""Running a model and choosing its tokens, with no Ray."""
