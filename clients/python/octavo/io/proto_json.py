"""Converts protobuf messages to the JSON that the commands print and the gateway sends."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import Message


def to_json_value(value: Any, includes_unset: bool = True) -> Any:
    """Converts like protobuf's JSON mapping, but 64-bit counts stay numbers and bytes are hex."""
    if isinstance(value, Message):
        return {
            field.name: _field_value(field.enum_type, getattr(value, field.name), includes_unset)
            for field in value.DESCRIPTOR.fields
            if includes_unset or not field.has_presence or value.HasField(field.name)
        }
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, Mapping):
        return {key: to_json_value(item, includes_unset) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    return [to_json_value(item, includes_unset) for item in value]


def _field_value(enum: Any, value: Any, includes_unset: bool) -> Any:
    """An enum is given by its name, or by its number if it is newer than this client."""
    if enum and isinstance(value, int) and value in enum.values_by_number:
        return enum.values_by_number[value].name
    return to_json_value(value, includes_unset)
