"""What is asked when the user names no file. The two kinds take turns, so that a run cut short has both."""

from itertools import chain

from foredraft.tools.prompts import Prompt

PYTHON = "python"  # The category whose replies are parsed.


def asks_for_python(prompt: Prompt) -> bool:
    return prompt.category.lower() == PYTHON


# Each fits a few lines, so that the code ends before the reply has to.
_FUNCTIONS = (
    "counts the vowels in a string",
    "swaps the keys and values of a dict",
    "flattens a list of lists",
    "splits a list into chunks of size n",
    "returns the longest word of a sentence",
    "sums the digits of an integer",
    "transposes a matrix",
    "returns the initials of a full name",
    "sorts a list of pairs by their second item",
    "tells whether a year is a leap year",
    "returns the differences between neighbours in a list",
    "counts the lines of a text file",
)
_QUESTIONS = (
    Prompt("Why does bread go stale faster in a refrigerator?", "qa"),
    Prompt("Write the opening of a story about a night-shift baker.", "writing"),
    Prompt("A cyclist rides 45 km in 2.5 hours. How far does she get in 4? Show each step.", "math"),
    Prompt("Write an email that asks a landlord to mend a leaking tap.", "writing"),
    Prompt("How does a canal lock lift a boat?", "qa"),
    Prompt("Two dice are rolled. Explain how likely it is that they sum to 9.", "math"),
)

_CODE = [
    Prompt(f"Write a one-line Python function that {task}. No comments or examples.", PYTHON) for task in _FUNCTIONS
]

DEFAULT_PROMPTS = tuple(chain.from_iterable(zip(_CODE[::2], _QUESTIONS, _CODE[1::2], strict=True)))
