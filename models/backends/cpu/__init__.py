"""The compiled CPU path."""
