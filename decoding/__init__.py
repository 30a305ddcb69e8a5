"""The decoding core: plain objects with inputs in, effects out and time passed in."""
