from foredraft.decoding.errors import ForedraftError


class PairError(ForedraftError):
    """A pair cannot be measured, or its results cannot be read or saved."""
