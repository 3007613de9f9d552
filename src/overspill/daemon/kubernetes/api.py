"""This module loads the kubelet's device plugin API (v1beta1) and pod resources API (v1).

`kubelet_api.binpb` holds the compiled `api.proto` of each, from k8s.io/kubelet of Kubernetes
1.34.3: Copyright The Kubernetes Authors, under the Apache License, Version 2.0.
`scripts/kubelet_api.py` regenerates it.
"""

from importlib.resources import files
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_definitions = (files("overspill.daemon.kubernetes") / "kubelet_api.binpb").read_bytes()
_pool = descriptor_pool.DescriptorPool()
_classes = message_factory.GetMessages(
    descriptor_pb2.FileDescriptorSet.FromString(_definitions).file, _pool
)


def _package(name: str) -> SimpleNamespace:
    messages = (each for full_name, each in _classes.items() if full_name.startswith(f"{name}."))
    return SimpleNamespace(**{message.__name__: message for message in messages})


v1beta1, v1 = _package("v1beta1"), _package("v1")


def message_types(service: str, method: str) -> tuple[Any, Any]:
    """Return the classes of a gRPC method's request and response."""
    found = _pool.FindServiceByName(service).methods_by_name[method]
    return _classes[found.input_type.full_name], _classes[found.output_type.full_name]
