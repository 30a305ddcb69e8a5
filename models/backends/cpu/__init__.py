"""The back end for CPUs. A program is lowered to tables, and one compiled kernel runs a whole pass over them."""
