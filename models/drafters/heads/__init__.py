"""MTP and EAGLE-3: heads that guess one token a step, from the target's hidden states."""
