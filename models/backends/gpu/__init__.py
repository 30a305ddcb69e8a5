"""The Triton kernels, and the runner that replays them as CUDA graphs.

A row's bits must not depend on the batch. So whatever orders a sum follows from the model's shape and the row's own
position, never from the number of rows. Triton compiles a kernel anew for an integer that is 1 or divisible by 16, so
a number of rows is always exempt from that. Offsets into weights, the cache and the logits are 64 bits wide.
"""
