"""How a kernel is handed a table of settings: as a NumPy record array, whose layout a NamedTuple declares.

A record cannot hold an array or a function, so it holds an address. Whoever makes the table keeps that memory alive.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_type_hints

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from foredraft.models.jit import inlined, kernel

_SCALARS = {int: np.int64, float: np.float32, bool: np.bool_}


class Floats(NamedTuple):
    """A vector of float32. The default is an empty one."""

    address: int = 0
    length: int = 0

    @classmethod
    def of(cls, array: np.ndarray) -> "Floats":
        return cls(array.ctypes.data, array.size)


def record_array(kind: type, records: Sequence[tuple]) -> np.ndarray:
    return np.array(list(records), _record_type(kind))


def _record_type(kind: type) -> np.dtype:
    fields = [(name, _SCALARS.get(hint) or _record_type(hint)) for name, hint in get_type_hints(kind).items()]
    return np.dtype(fields, align=True)


@intrinsic
def float_rows(_typing: Any, address: Any, rows: Any, width: Any) -> Any:
    """float32 [rows, width] at an address. `numba.carray` needs reference counting, which kernels do without."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, four = context.make_array(signature.return_type)(context, builder), arguments[0].type(4)
        data, strides = builder.inttoptr(arguments[0], array.data.type), [builder.mul(arguments[2], four), four]
        context.populate_array(array, data=data, shape=arguments[1:], strides=strides, itemsize=four, meminfo=None)
        return array._getvalue()

    return types.float32[:, ::1](types.int64, types.int64, types.int64), generate


@intrinsic
def call(_typing: Any, function: Any, arguments: Any) -> Any:
    """Calls the machine code at an address with a tuple of integers."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        fields = zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)
        integers = [context.cast(builder, value, kind, types.int64) for value, kind in fields]
        kind = ir.FunctionType(ir.VoidType(), [integer.type for integer in integers])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), integers)

    return types.void(types.int64, arguments), generate


@inlined
def floats(vector: Floats) -> np.ndarray:
    return float_rows(vector.address, 1, vector.length)[0]


@kernel
def address(array: np.ndarray) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]
