"""The kinds of drafter."""
