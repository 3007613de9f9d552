"""Regenerate the device plugin's copy of Kubernetes' protocol definitions from a kubelet.

Usage: python scripts/kubelet_api.py PATH/TO/kubelet

Kubernetes compiles its `.proto` files into the kubelet, as serialized descriptors. This script
copies two of them, unchanged, into one descriptor set. Unlike code that `protoc` generates, a
descriptor set loads with every release of protobuf. `make test-cluster` installs a kubelet in
`.venv/cluster/bin`. It must be of Kubernetes 1.34 or newer, since older ones compress descriptors.
"""

import sys
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

FILES = [
    "staging/src/k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1/api.proto",
    "staging/src/k8s.io/kubelet/pkg/apis/podresources/v1/api.proto",
]
OUTPUT = Path(__file__).parents[1] / "src/overspill/daemon/kubernetes/kubelet_api.binpb"


def descriptor_in(binary: bytes, name: str) -> FileDescriptorProto:
    """Return the descriptor of one file, which starts with its name and ends with its syntax."""
    first = FileDescriptorProto(name=name).SerializeToString()
    last = FileDescriptorProto(syntax="proto3").SerializeToString()
    if (start := binary.find(first)) < 0:
        sys.exit(f"This kubelet has no descriptor of {name}. Use Kubernetes 1.34 or newer.")
    return FileDescriptorProto.FromString(binary[start : binary.index(last, start) + len(last)])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    kubelet = Path(sys.argv[1]).read_bytes()
    files = [descriptor_in(kubelet, name) for name in FILES]
    OUTPUT.write_bytes(FileDescriptorSet(file=files).SerializeToString())
