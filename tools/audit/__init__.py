"""Testing whether a provider serves the model that it names."""
