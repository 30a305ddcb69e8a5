"""Parsing a request's bytes, once they are known to hold only known fields, and no more than the limits.

protobuf's parser holds the GIL, and makes up to 100 bytes of memory out of 2 on the wire.
"""

from collections.abc import Iterator
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from foredraft.cluster import limits
from foredraft.decoding.errors import InvalidRequestError

M = TypeVar("M", bound=Message)

_VARINT, _FIXED64, _SIZED = 0, 1, 2  # The wire types that the contract uses.
_WIRE_TYPES = {
    FieldDescriptor.TYPE_DOUBLE: _FIXED64,
    FieldDescriptor.TYPE_STRING: _SIZED,
    FieldDescriptor.TYPE_BYTES: _SIZED,
    FieldDescriptor.TYPE_MESSAGE: _SIZED,
}
_MAX_VARINT_BYTES = 10
_CONTINUATION_BYTES = bytes(range(0x80, 0x100))  # Each varint has exactly one other byte, its last.


def parse(kind: type[M], wire: bytes) -> M:
    """Parse a message that has no lists, and ignore its unknown fields."""
    try:
        return kind.FromString(wire)
    except DecodeError:
        raise _malformed(kind) from None


def parse_request(kind: type[M], wire: bytes) -> M:
    """Parse a request of the decoder service. An unknown field is refused, lest a newer client's wish be ignored."""
    listed_ids = 0
    try:
        for count, packed in enumerate(_fields(kind.DESCRIPTOR, wire, 0, len(wire)), start=1):
            if count > limits.MAX_GRPC_FIELDS:
                raise InvalidRequestError(f"the request has too many fields; the limit is {limits.MAX_GRPC_FIELDS}")
            listed_ids += packed
    except DecodeError:
        raise _malformed(kind) from None
    if listed_ids > limits.MAX_TOKEN_IDS:
        raise InvalidRequestError(
            f"the request has {listed_ids} token ids and origins; the limit is {limits.MAX_TOKEN_IDS}"
        )
    return parse(kind, wire)


def _fields(descriptor: Any, wire: bytes, position: int, end: int) -> Iterator[int]:
    """For each field of the message at `wire[position:end]`, at any depth, yield how many integers it has packed."""
    while position < end:
        tag, position = _read_varint(wire, position, end)
        number, wire_type = divmod(tag, 8)
        field = descriptor.fields_by_number.get(number)
        is_packed = field is not None and field.is_repeated and field.type not in _WIRE_TYPES and wire_type == _SIZED
        if field is None or not (is_packed or wire_type == _WIRE_TYPES.get(field.type, _VARINT)):
            raise InvalidRequestError(f"{descriptor.name} has no field {number} on this server")
        if wire_type == _SIZED:
            size, start = _read_varint(wire, position, end)
            position = start + size
            if position > end:
                raise DecodeError
            yield len(wire[start:position].translate(None, _CONTINUATION_BYTES)) if is_packed else 0
            if field.message_type:
                yield from _fields(field.message_type, wire, start, position)
        else:
            position = position + 8 if wire_type == _FIXED64 else _read_varint(wire, position, end)[1]
            yield 0


def _read_varint(wire: bytes, position: int, end: int) -> tuple[int, int]:
    """Return the integer at `position`, and the position after it."""
    value = 0
    for index in range(position, min(position + _MAX_VARINT_BYTES, end)):
        value |= (wire[index] & 0x7F) << 7 * (index - position)
        if wire[index] < 0x80:
            return value, index + 1
    raise DecodeError


def _malformed(kind: type[Message]) -> InvalidRequestError:
    return InvalidRequestError(f"the request is not a well-formed {kind.DESCRIPTOR.name}")


def optional(message: Message, name: str) -> Any:
    """The field's value, or None if it is unset, which differs from 0."""
    return getattr(message, name) if message.HasField(name) else None
