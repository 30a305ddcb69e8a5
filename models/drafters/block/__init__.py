"""DFlash, DFlash2 and DSpark: drafters that fill a block of tokens in one pass, from the target's hidden states."""
