"""How much to speculate. `controller.py` is the way in, and docs/architecture.md gives the rules with numbers."""
