"""Seeded fuzzing of the parsers. In tests/, `python -m support.fuzz NAME FIRST COUNT` runs any seeds of one."""
