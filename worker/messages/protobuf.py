"""Protobuf values, read by their writer's descriptors into what JSON would have given."""

import base64
import contextlib
import importlib
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from worker.errors import RefusalError
from worker.messages.jsonvalue import UnsetNumber, to_decimal, too_deep, unsupported

# Serializers register no reference for a file under these, since every client has its own copy.
_BUILT_IN = {
    "google/protobuf/": "google.protobuf.",
    "google/type/": "google.type.",
    "confluent/": "confluent_kafka.schema_registry.confluent.",
}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ZERO = UnsetNumber()
_MAX_INDEX_BYTES = 200
# Two bytes can stand for a message of many fields, each with a default.
_MAX_FIELDS = 1 << 20


class ProtobufReader:
    def __init__(self, schema_id: int | UUID, files: Sequence[tuple[str, str]]) -> None:
        """`files` are names and descriptors in base64: those imported, and then the schema."""
        self._schema_id = schema_id
        self._pool = descriptor_pool.DescriptorPool()
        self._files: dict[str, descriptor_pb2.FileDescriptorProto] = {}
        self._classes: dict[tuple[int, ...], Any] = {}
        try:
            for name, written in files:
                serialized = base64.b64decode(written, validate=True)
                file = descriptor_pb2.FileDescriptorProto.FromString(serialized)
                self._add(name or "ticket-worker-value.proto", file)
        except Exception as error:
            problem = f"is not valid Protobuf, or lacks an import ({type(error).__name__})"
            problem += "; produce with another schema"
            if " " in written:
                problem = "came as .proto text; use a registry that serves format=serialized"
            raise unsupported(schema_id, problem) from None
        # A file that only passes on another's messages is numbered as that one is.
        while not file.message_type and len(file.public_dependency) == 1:
            file = self._files[file.dependency[file.public_dependency[0]]]
        self._file = file

    def read(self, body: bytes, max_depth: int) -> Any:
        """`body` starts with the indexes that say which of the schema's messages follows."""
        try:
            indexes, start = _indexes(body)
            message = self._class(indexes).FromString(body[start:])
        except (DecodeError, LookupError):
            detail = (
                f"The value does not fit Protobuf schema {self._schema_id}; check that the "
                "producer uses the same registry."
            )
            raise RefusalError("invalid_protobuf", detail) from None
        return _Conversion(max_depth).of_message(message, 1)

    def _add(self, name: str, file: descriptor_pb2.FileDescriptorProto) -> None:
        if name not in self._files:
            for imported in file.dependency:
                if imported not in self._files:
                    self._add(imported, _built_in(imported))
            file.name = name
            self._pool.AddSerializedFile(file.SerializeToString())
            self._files[name] = file

    def _class(self, indexes: tuple[int, ...]) -> Any:
        if indexes not in self._classes:
            names, messages = [self._file.package], self._file.message_type
            for index in indexes:
                names.append(messages[index].name)
                messages = messages[index].nested_type
            descriptor = self._pool.FindMessageTypeByName(".".join(filter(None, names)))
            self._classes[indexes] = message_factory.GetMessageClass(descriptor)
        return self._classes[indexes]


class _Conversion:
    """Unlike Protobuf's JSON mapping, it keeps the fields' names, and numbers as numbers."""

    def __init__(self, max_depth: int) -> None:
        self._max_depth = max_depth
        self._fields_left = _MAX_FIELDS

    def of_message(self, message: Any, depth: int) -> Any:
        descriptor = message.DESCRIPTOR
        if depth > self._max_depth:
            raise too_deep(self._max_depth)
        self._fields_left -= len(descriptor.fields)
        if self._fields_left < 0:
            raise RefusalError("too_large", f"The value has over {_MAX_FIELDS} fields; cut it.")
        fields = {}
        for field in descriptor.fields:
            if not field.has_presence or message.HasField(field.name):
                value = self._of_field(field, getattr(message, field.name), depth)
                if value is not None:
                    fields[field.name] = value
        return _well_known(descriptor, fields)

    def _of_field(self, field: Any, value: Any, depth: int) -> Any:
        if field.message_type and field.message_type.GetOptions().map_entry:
            of_values = field.message_type.fields_by_name["value"]
            return {str(key): self._of_item(of_values, value[key], depth) for key in value}
        if field.is_repeated:
            return [self._of_item(field, item, depth) for item in value]
        # Without presence a default is never sent, so it may mean that nothing was set.
        if not field.has_presence and not field.enum_type and not value:
            return _ZERO if type(value) is int else None if value in ("", b"") else value
        return self._of_item(field, value, depth)

    def _of_item(self, field: Any, value: Any, depth: int) -> Any:
        if field.message_type:
            return self.of_message(value, depth + 1)
        if field.enum_type and value in field.enum_type.values_by_number:
            return field.enum_type.values_by_number[value].name
        return value


def _well_known(descriptor: Any, fields: dict[str, Any]) -> Any:
    """The one value that a message of Google's or Confluent's stands for, or else its fields."""
    if descriptor.file.name == "google/protobuf/wrappers.proto":
        return 0 if fields.get("value") is _ZERO else fields.get("value", "")
    match descriptor.full_name:
        case "google.protobuf.Struct" | "google.protobuf.ListValue" | "google.protobuf.Value":
            return None if "null_value" in fields else next(iter(fields.values()), None)
        case "google.protobuf.Timestamp":
            with contextlib.suppress(OverflowError):
                return _EPOCH + timedelta(0, fields["seconds"], fields["nanos"] // 1000)
        case "confluent.type.Decimal":
            with contextlib.suppress(ValueError):
                return to_decimal(fields.get("value", b""), fields["scale"])
    return fields


def _built_in(name: str) -> descriptor_pb2.FileDescriptorProto:
    for folder, package in _BUILT_IN.items():
        if name.startswith(folder):
            module = name.removeprefix(folder).removesuffix(".proto").replace("/", ".")
            serialized = importlib.import_module(f"{package}{module}_pb2").DESCRIPTOR.serialized_pb
            return descriptor_pb2.FileDescriptorProto.FromString(serialized)
    raise LookupError(name)


def _indexes(body: bytes) -> tuple[tuple[int, ...], int]:
    """A count and that many indexes, and where they end. A count of 0 stands for [0]."""
    numbers: list[int] = []
    number = shift = 0
    for end, byte in enumerate(body[:_MAX_INDEX_BYTES], start=1):
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            if number & 1:  # as a zigzag number, it is negative
                break
            numbers.append(number >> 1)
            if len(numbers) > numbers[0]:
                return tuple(numbers[1:] or [0]), end
            number = shift = 0
    raise LookupError
