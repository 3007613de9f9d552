"""What we use of the kubelet's device plugin API (v1beta1) and pod resources API (v1).

Only the methods' names and the fields' numbers and types go over the wire, so the messages are
described here, and no code is generated. A map is a list of pairs.
"""

from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

VERSION = "v1beta1"
HEALTHY, UNHEALTHY = "Healthy", "Unhealthy"

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {"bool": _Field.TYPE_BOOL, "int32": _Field.TYPE_INT32, "string": _Field.TYPE_STRING}
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "Empty": {},
    "Options": {"states_preferences": (2, "bool")},
    "Registration": {
        "version": (1, "string"),
        "endpoint": (2, "string"),
        "resource": (3, "string"),
        "options": (4, "Options"),
    },
    "Unit": {"id": (1, "string"), "health": (2, "string")},
    "Inventory": {"units": (1, "Unit[]")},
    "Choice": {"available": (1, "string[]"), "required": (2, "string[]"), "size": (3, "int32")},
    "Choices": {"containers": (1, "Choice[]")},
    "Selection": {"units": (1, "string[]")},
    "Selections": {"containers": (1, "Selection[]")},
    "Variable": {"name": (1, "string"), "value": (2, "string")},
    "Mount": {"inside": (1, "string"), "on_host": (2, "string"), "read_only": (3, "bool")},
    "CdiDevice": {"name": (1, "string")},
    "Supply": {
        "variables": (1, "Variable[]"),
        "mounts": (2, "Mount[]"),
        "cdi_devices": (5, "CdiDevice[]"),
    },
    "Supplies": {"containers": (1, "Supply[]")},
    "Holding": {"resource": (1, "string"), "units": (2, "string[]")},
    "Container": {"name": (1, "string"), "holdings": (2, "Holding[]")},
    "Pod": {"name": (1, "string"), "namespace": (2, "string"), "containers": (3, "Container[]")},
    "Pods": {"pods": (1, "Pod[]")},
}


def _define() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="kubelet", package="kubelet", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            item = kind.removesuffix("[]")
            message.field.add(
                name=field_name,
                number=number,
                label=_Field.LABEL_OPTIONAL if item == kind else _Field.LABEL_REPEATED,
                type=_SCALARS.get(item, _Field.TYPE_MESSAGE),
                type_name=None if item in _SCALARS else f".kubelet.{item}",
            )
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    descriptors = {name: pool.FindMessageTypeByName(f"kubelet.{name}") for name in _MESSAGES}
    return {name: message_factory.GetMessageClass(each) for name, each in descriptors.items()}


class Method(NamedTuple):
    service: str
    name: str
    request: Any
    response: Any

    @property
    def path(self) -> str:
        return f"/{self.service}/{self.name}"


_classes = _define()


def _method(service: str, name: str, request: str, response: str) -> Method:
    return Method(service, name, _classes[request], _classes[response])


PLUGIN = f"{VERSION}.DevicePlugin"
GET_OPTIONS = _method(PLUGIN, "GetDevicePluginOptions", "Empty", "Options")
LIST_AND_WATCH = _method(PLUGIN, "ListAndWatch", "Empty", "Inventory")
PREFER = _method(PLUGIN, "GetPreferredAllocation", "Choices", "Selections")
ALLOCATE = _method(PLUGIN, "Allocate", "Selections", "Supplies")
REGISTER = _method(f"{VERSION}.Registration", "Register", "Registration", "Empty")
LIST_PODS = _method("v1.PodResourcesLister", "List", "Empty", "Pods")
