"""The part of ttrpc's and NRI's messages that vsysfs reads or writes. Protobuf skips the fields left out."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any  # the classes are made at run time, so a type checker cannot know their fields
Schema = Mapping[str, Mapping[str, tuple[int, str]]]  # message: {field: (number, type)}; "[]" repeats a type

CREATE_CONTAINER, START_CONTAINER, POST_START_CONTAINER, STOP_CONTAINER, REMOVE_CONTAINER = 4, 6, 7, 10, 11
STATE_RUNNING, STATE_STOPPED = 3, 4

# What a workload writes is declared as bytes: one value that is not UTF-8 must not void a whole message.
SCHEMA: Schema = {
    "Request": {"service": (1, "string"), "method": (2, "string"), "payload": (3, "bytes"),
                "timeout_nano": (4, "int64")},
    "Response": {"status": (1, "Status"), "payload": (2, "bytes")},
    "Status": {"code": (1, "int32"), "message": (2, "string")},
    "Empty": {},
    "Pair": {"key": (1, "bytes"), "value": (2, "bytes")},  # on the wire a map is a list of these
    "Number": {"value": (1, "int64")},
    "Register": {"name": (1, "string"), "index": (2, "string")},
    "Configure": {"runtime": (2, "string"), "version": (3, "string")},
    "Configured": {"events": (2, "int32")},
    "Synchronize": {"pods": (1, "[]Pod"), "containers": (2, "[]Container"), "more": (3, "bool")},
    "Synchronized": {"more": (2, "bool")},
    "Event": {"pod": (1, "Pod"), "container": (2, "Container")},
    "StateChange": {"event": (1, "int32"), "pod": (2, "Pod"), "container": (3, "Container")},
    "Created": {"adjust": (1, "Adjustment")},
    "Adjustment": {"env": (4, "[]Pair"), "linux": (6, "LinuxAdjustment")},
    "LinuxAdjustment": {"devices": (1, "[]Device")},
    "Pod": {"id": (1, "string"), "name": (2, "string"), "namespace": (4, "string"), "labels": (5, "[]Pair"),
            "annotations": (6, "[]Pair")},
    "Container": {"id": (1, "string"), "pod_id": (2, "string"), "name": (3, "string"), "state": (4, "int32"),
                  "annotations": (6, "[]Pair"), "env": (8, "[]bytes"), "mounts": (9, "[]Mount"),
                  "hooks": (10, "Hooks"), "linux": (11, "Linux"), "pid": (12, "uint32")},
    "Mount": {"destination": (1, "bytes"), "type": (2, "string"), "source": (3, "bytes"),
              "options": (4, "[]string")},
    "Hooks": {"create_runtime": (2, "[]Hook")},
    "Hook": {"path": (1, "string"), "args": (2, "[]string")},
    "Linux": {"devices": (2, "[]Device"), "resources": (3, "Resources"), "cgroups_path": (5, "string")},
    "Device": {"path": (1, "bytes"), "type": (2, "string"), "major": (3, "int64"), "minor": (4, "int64")},
    "Resources": {"devices": (7, "[]DeviceRule")},
    "DeviceRule": {"allow": (1, "bool"), "type": (2, "string"), "major": (3, "Number"),
                   "minor": (4, "Number"), "access": (5, "string")},
}  # fmt: skip


def _declare(schema: Schema) -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="nri", syntax="proto3")
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            label = kinds.LABEL_REPEATED if kind.startswith("[]") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if (element := kind.removeprefix("[]")) in schema:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{element}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{element.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in schema}


_CLASSES = _declare(SCHEMA)


def encode(kind: str, /, **fields: object) -> bytes:
    """A nested message is given as a dict."""
    return bytes(_CLASSES[kind](**fields).SerializeToString())


def decode(kind: str, data: bytes) -> Message:
    """Raises protobuf's DecodeError."""
    return _CLASSES[kind].FromString(data)
