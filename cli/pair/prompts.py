"""What is asked when the user names no file. The two kinds take turns, so that a run cut short has both."""

from foredraft.cli.bench.prompts import Prompt

PYTHON = "python"  # The category whose replies are parsed.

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
    Prompt("How do bees tell each other where flowers are?", "qa"),
    Prompt("Write an email that asks a landlord to mend a leaking tap.", "writing"),
    Prompt("A coat costs 68 euros after a 15% discount. Work out its old price.", "math"),
    Prompt("What is the difference between a comet and an asteroid?", "qa"),
    Prompt("Describe a harbour town at dawn for a travel guide.", "writing"),
    Prompt("Explain how to find the least common multiple of 12 and 18.", "math"),
    Prompt("How does a canal lock lift a boat?", "qa"),
    Prompt("Write a toast for a friend who is moving abroad.", "writing"),
    Prompt("Two dice are rolled. Explain how likely it is that they sum to 9.", "math"),
)

DEFAULT_PROMPTS = tuple(
    prompt
    for task, question in zip(_FUNCTIONS, _QUESTIONS, strict=True)
    for prompt in (Prompt(f"Write a one-line Python function that {task}. No comments or examples.", PYTHON), question)
)
