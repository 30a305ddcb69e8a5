from foredraft.decoding.errors import ForedraftError


class BenchError(ForedraftError):
    """A benchmark cannot start, go on or be saved."""
