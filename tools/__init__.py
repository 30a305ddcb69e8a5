"""The libraries behind the commands that measure and audit. None of them parses a command line."""
