"""How many replicas there are, and which of them gets a call."""
