"""Which GPUs and cores a replica's models get."""
