"""Measuring what a drafter and each acceptance rule do for a target."""
