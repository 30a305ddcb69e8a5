"""The header of one GGUF file: its metadata, and where each tensor lies.

The `gguf` package makes two arrays for every string, which takes it many seconds for a large vocabulary.
"""

import io
import math
import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from foredraft.decoding.errors import StartupError


class TensorType(NamedTuple):
    name: str
    block_weights: int
    block_bytes: int


# By the number that a file stores.
TENSOR_TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    30: TensorType("BF16", 1, 2),
    8: TensorType("Q8_0", 32, 34),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    20: TensorType("IQ4_NL", 32, 18),
    23: TensorType("IQ4_XS", 256, 136),
    39: TensorType("MXFP4", 32, 17),
}
SUPPORTED_TYPES = ", ".join(kind.name for kind in TENSOR_TYPES.values())
_REFUSED_TYPES = {
    **{9: "Q8_1", 10: "Q2_K", 11: "Q3_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S"},
    **{21: "IQ3_S", 22: "IQ2_S", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M"},
    **{31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 34: "TQ1_0", 35: "TQ2_0", 40: "NVFP4"},
    **{41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3"},
}

# The types of metadata. Those of numbers are given in the notation of `struct`.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_LENGTH = struct.Struct("<Q")
_READ_AHEAD = 2**21
_LONGEST_HEADER = 2**28  # Twenty times the largest vocabulary. A damaged length must not read the weights into memory.
_LONGEST_LIST = 2**22  # Eight times the most merges. Python takes 40 bytes for each number of a list.
# How other files begin that are saved under a model's name by mistake.
_MISTAKEN_FILES = {
    b"version https://git-lfs": "a Git LFS pointer, so run git lfs pull",
    b"<": "a web page, so download it again (on the hub, with /resolve/ in place of /blob/ in the link)",
}


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # In torch's order, which is the reverse of the file's.
    type: TensorType
    file: str
    start: int  # In bytes from the start of the file.

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) // self.type.block_weights * self.type.block_bytes


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(file: str, stream: BinaryIO) -> Header:
    """Reads the header of `file`, and checks that the file holds all the tensors that it lists."""
    reader = _Reader(file, stream)
    if reader.file_size < 4 or reader.take(4) != b"GGUF":
        stream.seek(0)
        raise StartupError(f"{file} is not a GGUF file: {_what_it_is(stream.read(64))}")
    if (version := reader.number("I")) not in (2, 3):
        found = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
        raise StartupError(f"{file} is a GGUF file {found}; supported are the little-endian versions 2 and 3")
    tensor_count, key_count = reader.number("Q"), reader.number("Q")
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := reader.string()) in metadata:
            raise reader.damaged(f"it has the key {key[:80]!r} twice")
        metadata[key] = reader.value(reader.number("I"))
    tensors: dict[str, TensorInfo] = {}
    for _ in range(tensor_count):
        if (name := reader.string()) in tensors or not name.isprintable():
            raise reader.damaged(f"the tensor name {name[:80]!r} is repeated or unreadable")
        tensors[name] = reader.tensor(name)
    return Header(metadata, _placed(reader, tensors, metadata.get("general.alignment", 32)))


def _what_it_is(beginning: bytes) -> str:
    for mark, kind in _MISTAKEN_FILES.items():
        if beginning.lstrip().startswith(mark):
            return f"it is {kind}"
    return "it does not begin with those four letters" if beginning else "it is empty"


def _placed(reader: "_Reader", tensors: dict[str, TensorInfo], alignment: object) -> dict[str, TensorInfo]:
    """The tensors with their starts counted from that of the file, where the header counts from its own end."""
    if not isinstance(alignment, int) or alignment <= 0 or alignment % 8:
        raise reader.damaged("its alignment is not a multiple of 8")
    data_start = reader.position + -reader.position % alignment
    placed = {name: tensor._replace(start=data_start + tensor.start) for name, tensor in tensors.items()}
    end = reader.position
    for name, tensor in sorted(placed.items(), key=lambda item: item[1].start):
        if not end <= tensor.start < end + alignment or tensor.start % alignment:
            raise reader.damaged(f"{name} does not begin where the tensor before it ends")
        end = tensor.end
    if end > reader.file_size:
        raise StartupError(f"{reader.file} is truncated: it has {reader.file_size:,} of its {end:,} bytes")
    return placed


class _Reader:
    """Reads a stream in large pieces, since each read of a remote one is a request."""

    def __init__(self, file: str, stream: BinaryIO) -> None:
        self.file, self._stream = file, stream
        self.file_size = stream.seek(0, io.SEEK_END)
        self.position = stream.seek(0)
        self._data = b""

    def damaged(self, sign: str) -> StartupError:
        return StartupError(f"{self.file} is damaged: {sign}")

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > len(self._data):
            if self.position <= min(self.file_size, _LONGEST_HEADER):
                self._data += self._stream.read(max(self.position, _READ_AHEAD))
            if self.position > len(self._data):
                raise StartupError(f"{self.file} is truncated or damaged: its header has no end")
        return self._data[start : self.position]

    def numbers(self, code: str, count: int) -> list[Any]:
        data = self.take(count * struct.calcsize(f"<{code}"))
        return list(struct.unpack(f"<{count}{code}", data))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def string(self) -> str:
        try:
            return self.take(*_LENGTH.unpack(self.take(_LENGTH.size))).decode()
        except UnicodeDecodeError:
            raise self.damaged(f"the text before byte {self.position:,} is not UTF-8") from None

    def value(self, kind: int) -> Any:
        if kind == _ARRAY:
            return self._array(self.number("I"), self.number("Q"))
        (value,) = self._array(kind, 1)
        # The shortest decimal that rounds to it is what its author wrote: 0.6, and not 0.6000000238.
        return float(str(np.float32(value))) if kind == _FLOAT32 else value

    def tensor(self, name: str) -> TensorInfo:
        if not 1 <= (dimensions := self.number("I")) <= 4:
            raise self.damaged(f"{name} has {dimensions} dimensions")
        shape, number, start = tuple(reversed(self.numbers("Q", dimensions))), self.number("I"), self.number("Q")
        if not (kind := TENSOR_TYPES.get(number)):
            refused = _REFUSED_TYPES.get(number, f"the unknown type {number}")
            raise StartupError(f"{self.file} stores {name} as {refused}; supported are {SUPPORTED_TYPES}")
        if 0 in shape or shape[-1] % kind.block_weights:
            raise self.damaged(f"{name} is {list(shape)}, which is not whole blocks of {kind.name}")
        return TensorInfo(shape, kind, self.file, start)

    def _array(self, kind: int, count: int) -> list[Any]:
        if count > _LONGEST_LIST:
            raise self.damaged(f"the list at byte {self.position:,} has {count:,} items")
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise self.damaged(f"the value at byte {self.position:,} has the unknown type {kind}")
        return self.numbers(_NUMBERS[kind], count)
