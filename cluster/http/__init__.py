"""The HTTP front. Each of its three dialects is a package: `completions`, `responses` and `anthropic`.

A dialect has `bodies` for the shape of its requests, `queries` to translate them, and `routes`. What two dialects share
is beside this file.
"""
