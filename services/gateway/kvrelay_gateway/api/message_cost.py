"""The memory that a gRPC request will take as it becomes JSON, told before it is parsed.

protobuf has no such limit, and two bytes on the wire can become a few hundred.
"""

from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError, Message

from kvrelay.serving_api.limits import MAX_MESSAGE_FIELDS
from kvrelay_gateway.errors import ApiError

# As bytes, in protobuf, as a str of up to 4 bytes a character, and as JSON.
_COST_OF_BYTE = 8
# JSON spells a control character in six bytes.
_COST_OF_CONTROL = 8
_COST_OF_FIELD = 400
_COST_OF_ID = 56
_NOT_CONTROL = bytes(range(32, 256))
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}


def cost_of_message(raw: bytes, kind: type[Message]) -> int:
    """Estimates the bytes of memory that parsing and translating a request will take.

    Raises ApiError if it has too many fields, and DecodeError if it is malformed.
    """
    cost = _COST_OF_BYTE * len(raw) + _COST_OF_CONTROL * len(raw.translate(None, _NOT_CONTROL))
    for count, num_ids in enumerate(_fields(memoryview(raw), kind.DESCRIPTOR), 1):
        if count > MAX_MESSAGE_FIELDS:
            message = f"The request has over {MAX_MESSAGE_FIELDS:,} fields."
            raise ApiError(HTTPStatus.BAD_REQUEST, message)
        cost += _COST_OF_FIELD + _COST_OF_ID * num_ids
    return cost


def _fields(data: memoryview, descriptor: Any) -> Iterator[int]:
    """For each field at any depth, how many token ids are packed in it."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        field = descriptor.fields_by_number.get(tag >> 3)
        wire_type = tag & 7
        num_ids = 0
        if wire_type == _LENGTH_DELIMITED:
            size, at = _varint(data, at)
            value = data[at : at + size]
            at = at + size
            if field and field.message_type:
                yield from _fields(value, field.message_type)
            elif field and field.type == field.TYPE_UINT32:
                num_ids = int(np.count_nonzero(np.frombuffer(value, np.uint8) < 0x80))
        elif wire_type == _VARINT:
            _, at = _varint(data, at)
        else:
            at += _FIXED_SIZES.get(wire_type, 0)
        yield num_ids


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Reads the varint at an offset. Returns its value, and the offset after it."""
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError("a number does not end")
