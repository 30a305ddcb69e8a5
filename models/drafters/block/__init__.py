"""DFlash and DFlash2: drafters that fill a block of tokens in one pass, from the target's hidden states."""
