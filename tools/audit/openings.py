"""Our prompts: openings that leave a model much to choose from. Each ends with a whole word."""

from itertools import product

_PEOPLE = (
    *("a ferry pilot", "my oldest cousin", "the new librarian", "a retired judge", "the village baker"),
    *("a young chemist", "our landlord", "the night nurse", "a piano tuner", "the harbour master"),
    *("a travelling actor", "her grandfather", "the team's coach", "a beekeeper", "the bus driver"),
    *("a map maker", "the youngest sister", "a nervous tourist", "the museum guard", "an old shepherd"),
)
_STORIES = (
    "On the morning of the storm, {} noticed that",
    "Nobody believed {}, because",
    "The letter from {} said that",
    "Years later, {} admitted that",
    "At the back of the cupboard, {} found",
    "When the lights went out, {} began to",
    "The only thing that {} ever feared was",
    "Halfway across the bridge, {} remembered",
    "It was nearly midnight when {} finally",
    "Every Sunday, {} used to",
    "I once asked {} about",
    "To everyone's surprise, {} bought",
    "After the wedding, {} told us",
)
_SUBJECTS = (
    *("baking bread", "learning a language", "repairing old clocks", "growing tomatoes", "sailing alone"),
    *("teaching children", "writing software", "running a small shop", "studying volcanoes", "keeping chickens"),
    *("building bridges", "moving abroad", "playing chess", "forecasting the weather", "restoring paintings"),
    *("training a dog", "making cheese", "climbing in winter", "designing a garden", "translating poems"),
)
_ESSAYS = (
    "The hardest part of {} is",
    "Most books about {} forget that",
    "A century ago, {} required",
    "People who enjoy {} often",
    "My first attempt at {} ended when",
    "There is an old argument about {}, which",
    "Before you start {}, consider",
    "What surprised me about {} was",
    "A recent survey on {} found that",
    "In some countries, {} involves",
    "The cost of {} depends on",
    "One common mistake in {} comes from",
)

OPENINGS = tuple(frame.format(filler) for frame, filler in (*product(_STORIES, _PEOPLE), *product(_ESSAYS, _SUBJECTS)))


def as_a_question(opening: str) -> str:
    """For an endpoint that only chats."""
    return f"Write a paragraph that is inspired by these words: {opening}"
