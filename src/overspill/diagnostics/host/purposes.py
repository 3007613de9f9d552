"""What a machine can be configured for, and why each has its memory mode."""

from enum import StrEnum


class Purpose(StrEnum):
    KUBERNETES = "kubernetes"
    TRAINING = "training"
    OS_MANAGED = "os-managed"


ADVICE = {
    Purpose.KUBERNETES: (
        "CDMM suits Kubernetes. In NUMA mode GPU memory counts as the node's RAM, so the scheduler "
        "overcommits, pod limits cover both memories, and pods can fill each other's GPUs."
    ),
    Purpose.TRAINING: (
        "CDMM suits training. Frameworks allocate GPU memory through CUDA and expect all of it, "
        "and in NUMA mode page cache from reading data can take it. Automatic NUMA balancing goes "
        "off, since it unmaps the pages of running jobs to sample them."
    ),
    Purpose.OS_MANAGED: (
        "NUMA mode suits programs that let Linux manage GPU memory. Only there can memory from "
        "malloc migrate to the GPU, or numactl and mbind place it. Linux must bring that memory "
        "online as movable, and automatic NUMA balancing goes off."
    ),
}
