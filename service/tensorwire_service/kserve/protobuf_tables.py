"""Makes protobuf's message classes from short tables, so that no generated code pins protobuf's version.

An enum is the names of its values, from 0 up. A message is its fields, each written `name:type`. `type[]` is repeated,
and `type[key]` is a map. A field's number is one more than that of the field before it, unless `=number` follows.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def message_classes(messages: Mapping[str, str], enums: Mapping[str, str]) -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="tables.proto", syntax="proto3")
    for name, values in enums.items():
        file.enum_type.add(name=name, value=[{"name": own, "number": n} for n, own in enumerate(values.split())])
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field in fields.split():
            _add_field(message, *field.split(":"))
    return dict(message_factory.GetMessages([file]))


def _add_field(message: Any, name: str, spelling: str) -> None:
    spelling, _, stated = spelling.partition("=")
    number = int(stated) if stated else message.field[-1].number + 1 if message.field else 1
    element, bracket, key = spelling.removesuffix("]").partition("[")
    if key:  # protobuf declares a map as a repeated message with a key and a value
        entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry", options={"map_entry": True})
        _add_field(entry, "key", key)
        _add_field(entry, "value", element)
        element = entry.name
    kind = {"type": f"TYPE_{element.upper()}"} if element.islower() else {"type_name": element}
    message.field.add(name=name, number=number, label="LABEL_REPEATED" if bracket else "LABEL_OPTIONAL", **kind)
