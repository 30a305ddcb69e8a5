"""The code that computes a pass, for each kind of hardware."""
