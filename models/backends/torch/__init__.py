"""The back end in plain torch: the definition of each operation, and the fall-back on any device.

Stock torch kernels round differently from one batch shape to the next, so it never promises the same tokens.
"""
