"""A service's methods and message types, built from its descriptors."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from semel_server.core.errors import ConfigError

_ANY = "google.protobuf.Any"
_HOW_TO_MAKE = "make it with `protoc --include_imports --descriptor_set_out=FILE` or `buf build`"


@dataclass(frozen=True)
class MethodTypes:
    """A method's request and response types, and whether either side streams."""

    request: type[Message]
    response: type[Message]
    streams: bool
    uploads: bool
    """The caller's side streams."""


class Catalog:
    """A service's methods and message types.

    It has a descriptor pool of its own, since the service's files may share names with the
    gateway's.
    """

    def __init__(self) -> None:
        self.pool = DescriptorPool()
        self.methods: dict[str, MethodTypes] = {}
        self._files: set[str] = set()
        self.unusable: dict[str, str] = {}
        """Why each file that could not be built was left out."""
        self._has_any = False

    def add(self, by_name: dict[str, FileDescriptorProto]) -> None:
        for name in by_name:
            self._add(name, by_name)
        self._has_any = self.knows(_ANY)

    def knows(self, message_type: str) -> bool:
        try:
            self.pool.FindMessageTypeByName(message_type)
        except KeyError:
            return False
        return True

    def missing_types(self, message: Message) -> set[str]:
        """The types that are packed in the message's `Any` fields, and are not known here."""
        return set(self._missing_types(message)) if self._has_any else set()

    def response_from_json(self, path: str, value: Any) -> Message:
        response = self.methods[path].response()
        return json_format.ParseDict(value, response, descriptor_pool=self.pool)

    def _add(self, name: str, by_name: dict[str, FileDescriptorProto]) -> None:
        if name in self._files:
            return
        self._files.add(name)
        # Reflection often lacks a file that is imported only for its options. An empty one will do.
        file = by_name.get(name) or FileDescriptorProto(name=name)
        for dependency in file.dependency:
            self._add(dependency, by_name)
        try:
            self.pool.AddSerializedFile(file.SerializeToString())
        except (TypeError, KeyError) as error:
            self.unusable[name] = str(error)
            return
        for service in self.pool.FindFileByName(name).services_by_name.values():
            for method in service.methods:
                self.methods[f"/{service.full_name}/{method.name}"] = MethodTypes(
                    GetMessageClass(method.input_type),
                    GetMessageClass(method.output_type),
                    method.client_streaming or method.server_streaming,
                    method.client_streaming,
                )

    def _missing_types(self, message: Any) -> Iterator[str]:
        pending = [message]
        while pending:
            message = pending.pop()
            if message.DESCRIPTOR.full_name != _ANY:
                pending += _messages_in(message)
            elif not self.knows(name := message.TypeName()):
                yield name
            else:
                kind = GetMessageClass(self.pool.FindMessageTypeByName(name))
                pending += filter(None, [parsed(kind, message.value)])


def parsed(kind: type[Message], data: bytes) -> Message | None:
    try:
        return kind.FromString(data)
    except DecodeError:
        return None


def has_unknown_fields(message: Message) -> bool:
    known = type(message)()
    known.CopyFrom(message)
    known.DiscardUnknownFields()
    return len(known.SerializePartialToString()) != len(message.SerializePartialToString())


def read_descriptors(path: Path) -> Catalog:
    catalog = Catalog()
    try:
        catalog.add({it.name: it for it in FileDescriptorSet.FromString(path.read_bytes()).file})
    except OSError as error:
        raise ConfigError(f"descriptors: cannot read {path}: {error.strerror}") from None
    except DecodeError:
        raise ConfigError(f"descriptors: {path} is no descriptor set; {_HOW_TO_MAKE}") from None
    for name, cause in catalog.unusable.items():
        raise ConfigError(f"descriptors: cannot use {name} ({cause}); {_HOW_TO_MAKE}")
    if not catalog.methods:
        raise ConfigError(f"descriptors: {path} has no service; {_HOW_TO_MAKE}")
    return catalog


def _messages_in(message: Any) -> Iterator[Message]:
    for field, value in message.ListFields():
        if isinstance(value, Message):
            yield value
        elif field.message_type is not None:
            items = value.values() if field.message_type.GetOptions().map_entry else value
            yield from (item for item in items if isinstance(item, Message))
