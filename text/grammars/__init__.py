"""Structured output with llguidance. `constraints.py` makes a grammar, and `matchers.py` follows it."""
