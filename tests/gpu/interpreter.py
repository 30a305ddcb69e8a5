"""Triton's interpreter, with a matrix product that behaves like a card's, and without its two slowest habits."""

from dataclasses import replace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def _dot(_builder, a, b, total, *_):
    """The stock one is a float32 BLAS call, which rounds a row by its place, and reads bfloat16 as integers."""

    def widen(x):
        return ((x.data.astype(np.uint32) << 16).view(np.float32) if x.dtype == tl.bfloat16 else x.data).astype(float)

    left, right, sums = widen(a), widen(b), total.data
    for first in range(0, len(right), 16):  # A tensor core rounds after every 16 inputs, however deep the tile.
        sums = (left[:, first : first + 16] @ right[first : first + 16] + sums).astype(np.float32)
    return interpreter.TensorHandle(sums, total.dtype.scalar)


def _splat(_builder, tile, scalar):
    """The stock one gives a comparison of two scalars their type, and then no load takes it as a mask."""
    return interpreter.TensorHandle(np.full(tile.shape, scalar.data.item(), scalar.data.dtype), scalar.dtype.scalar)


def adjust():
    interpreter.InterpreterBuilder.create_splat = _splat
    interpreter.InterpreterBuilder.create_dot = _dot
    # It computes each integer operation twice, for an assertion that is off.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    # It also rewrites triton.language for every call of a function. This process never compiles, so once will do.
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
            tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())  # Triton 3.6's fails under NumPy 2.4.
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
