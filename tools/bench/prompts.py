"""What is asked when the user names no file."""

from foredraft.tools.prompts import Prompt

DEFAULT_PROMPTS = (
    Prompt("Write a Python function that merges overlapping intervals, with a docstring.", "coding"),
    Prompt("Write a C function that reverses a singly linked list in place, and explain it.", "coding"),
    Prompt("A tank holds 240 litres and drains 8 litres a minute. When is it a quarter full? Show each step.", "math"),
    Prompt("Solve 3x + 7 = 5x - 9 step by step, then check the answer.", "math"),
    Prompt("Explain why the Moon always shows the same face to the Earth.", "qa"),
    Prompt("How does a refrigerator move heat from its inside to the room?", "qa"),
    Prompt("Write a short story about a ferry pilot's last crossing.", "writing"),
    Prompt("Write a letter that invites the neighbours to plant a shared garden.", "writing"),
)
